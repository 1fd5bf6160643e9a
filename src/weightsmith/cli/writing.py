"""What a command says of a model that it has written."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from weightsmith.config.sizes import format_size
from weightsmith.diagnostics.errors import counted

if TYPE_CHECKING:
    from weightsmith.weights.checkpoint import Checkpoint


def written(model: Checkpoint, out: Path, seconds: float) -> list[str]:
    stored = set(model.values())
    size = sum(tensor.nbytes for tensor in stored)
    if out.is_file():  # it may be quantised
        size = out.stat().st_size
    what = f"{counted(len(stored), 'tensor')}, {format_size(size)}"
    lines = [f"Wrote {what}, to {out} in {seconds:.1f} s."]
    if out.suffix.lower() == ".gguf" and (modelfile := out.with_suffix(".Modelfile")).exists():
        lines.append(f"Its Modelfile for Ollama is {modelfile}.")
    return lines
