"""Print how the installed transformers converts stored tensors as it loads them.

python docs/generate_conversions.py > src/weightsmith/weights/interop/conversions.json

Renaming, joining and splitting keep the elements in their order. Any other rule is marked as
`other`, so that the tensors which it touches are left alone.
"""

import json
import re

import transformers
from transformers import conversion_mapping
from transformers.models.auto.configuration_auto import (
    CONFIG_MAPPING_NAMES,
    model_type_to_module_name,
)

KINDS = {
    ("MergeModulelist", 0): "join",
    ("MergeModulelist", 0, "Concatenate", 1): "join",
    ("Concatenate", 0): "join",
    ("Chunk", 0): "split",
    ("Split", 0): "split",
}


def kind_of(transform) -> str:
    if type(transform).__name__ in ("WeightRenaming", "PrefixChange"):
        return "rename"
    steps = []
    for operation in getattr(transform, "operations", ()):
        steps += [type(operation).__name__, getattr(operation, "dim", None)]
    return KINDS.get(tuple(steps), "other")


def expression(pattern: str) -> str:
    """In transformers' patterns, a lone `*` is an expert's number, and a word must be whole."""
    pattern = pattern.replace("*.", r"(?P<number>\d+)\.")
    if re.search(r"[a-zA-Z0-9]$", pattern):
        pattern += r"(?!\w)"
    return pattern


def rules_of(transforms) -> list:
    return [
        [kind_of(rule), [expression(x) for x in rule.source_patterns], rule.target_patterns]
        for rule in transforms
    ]


def table() -> dict:
    """`rules` go by a model type or a class. `model_types` lists those that each type may use."""
    mapping = conversion_mapping._build_checkpoint_conversion_mapping()
    rules = {key: found for key in sorted(mapping) if (found := rules_of(mapping[key]))}
    classes: dict[str, list[str]] = {}
    for key in rules:
        if module := transformers._class_to_module.get(key):
            classes.setdefault(module.removeprefix("models.").partition(".")[0], []).append(key)
    model_types = {}
    for kind in sorted(CONFIG_MAPPING_NAMES):
        keys = [kind] if kind in rules else []
        keys += [key for key in classes.get(model_type_to_module_name(kind), []) if key != kind]
        if keys:
            model_types[kind] = keys
    return {"model_types": model_types, "rules": rules}


def main() -> None:
    sections = []
    for name, entries in table().items():
        lines = [f'"{key}":{json.dumps(x, separators=(",", ":"))}' for key, x in entries.items()]
        sections.append(f'"{name}":{{\n' + ",\n".join(lines) + "\n}")
    print("{" + ",\n".join(sections) + "}")


if __name__ == "__main__":
    main()
