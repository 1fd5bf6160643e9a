"""Make a small text data set from the docstrings of this Python's standard library."""

import ast
import json
import random
import sysconfig
from pathlib import Path

MODULES = "asyncio email logging multiprocessing tkinter unittest xml http importlib".split()  # noqa: SIM905
MOST_PER_MODULE = 160


def rows_of(module):
    for file in sorted(Path(sysconfig.get_path("stdlib"), module).rglob("*.py")):
        if "test" in file.parent.parts[-2:]:
            continue
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and (
                text := ast.get_docstring(node)
            ):
                summary = " ".join(text.split("\n\n")[0].split())
                if 20 < len(summary) < 200:
                    question = f"What does {node.name} in {module} do?\n"
                    kind = "class" if isinstance(node, ast.ClassDef) else "function"
                    yield {"module": module, "kind": kind, "question": question, "summary": summary}


def main():
    shuffle, rows = random.Random(0).shuffle, {}
    for module in MODULES:
        shuffle(own := list(rows_of(module)))
        rows |= {
            row["summary"]: row for row in own[:MOST_PER_MODULE]
        }  # so no split repeats another
    shuffle(rows := list(rows.values()))
    folder = Path("out/docstrings")
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in {"valid": rows[:150], "test": rows[150:300], "train": rows[300:]}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
        print(f"Wrote {len(part)} rows to {folder / name}.jsonl")


if __name__ == "__main__":
    main()
