"""Placing changes to a mixture's experts, which are fused in memory and often apart in files."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping

from weightsmith.diagnostics.errors import InputError
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.interop.adapters.adapter import MERGE_IN_PEFT, Adapter
from weightsmith.weights.interop.adapters.changes import Change, LoraChange
from weightsmith.weights.interop.adapters.lora import Slot
from weightsmith.weights.naming import core_name
from weightsmith.weights.tensor.lazy import Shape

FUSED_EXPERT = re.compile(r"(?P<owner>.+)\.(?P<parameter>\w+)\[(?P<number>\d+)\]")

_STORED_SPELLINGS = [
    (r"^language_model\.", ""),
    (r"\.(block_sparse_moe|feed_forward)\.", ".mlp."),
    (r"\.w1\.weight$", ".gate_proj.weight"),
    (r"\.w2\.weight$", ".down_proj.weight"),
    (r"\.w3\.weight$", ".up_proj.weight"),
    (r"\.mlp\.input_linear\.weight$", ".mlp.experts.gate_up_proj"),  # Granite
    (r"\.mlp\.output_linear\.weight$", ".mlp.experts.down_proj"),
]


def placed_experts(base: Checkpoint, adapter: Adapter) -> tuple[dict[str, Change], dict[str, Slot]]:
    """The changes, renamed where the base stores experts apart, and the slots where it does not."""
    changes = dict(adapter.changes)
    if not any(".experts." in module or module.endswith("]") for module in changes):
        return changes, {}
    known = {_spelling(name): name for name in base}
    fused = {module: match for module in changes if (match := FUSED_EXPERT.fullmatch(module))}
    homes = {module: names for module in fused if (names := _home(fused[module], known))}
    _check_counts(base, known, [fused[module] for module in homes])
    shapes = {module: _matrix_shape(base, names) for module, names in homes.items()}
    slots = {}
    is_transposed = bool(homes) and _is_transposed(base, adapter, shapes, homes)
    for module, names in homes.items():
        rows, columns = shapes[module]
        if base[names[0]].ndim == 3:
            start = int(fused[module]["number"]) * rows * columns
            slots[module] = Slot(names[0], start, shapes[module], is_transposed)
            continue
        change = changes.pop(module)
        if is_transposed and isinstance(change, LoraChange):
            change = change.transposed()
        if change.shape != shapes[module]:
            raise InputError(
                f"The factors of {module} make a weight of shape {list(change.shape)}, but the "
                f"base's is {[rows, columns]}. Use the base that the adapter was trained on."
            )
        height = rows // len(names)
        for at, name in enumerate(names):
            changes[name[:-7]] = change.outputs(range(at * height, (at + 1) * height))
    for module in [x for x in changes if ".experts." in x and f"{x}.weight" not in base]:
        name = known.get(_spelling(f"{module}.weight"), "")
        if name.endswith(".weight") and name[:-7] not in changes:
            changes[name[:-7]] = changes.pop(module)
    return changes, slots


def _spelling(name: str) -> str:
    name = core_name(name)
    for old, new in _STORED_SPELLINGS:
        name = re.sub(old, new, name)
    return name


def _home(expert: re.Match[str], known: Mapping[str, str]) -> list[str]:
    """The base's fused tensor, or the matrices whose rows make up this expert's."""
    owner, parameter, number = expert.groups()
    if name := known.get(_spelling(f"{owner}.{parameter}")):
        return [name]
    layers = ["gate_proj", "up_proj"] if parameter == "gate_up_proj" else [parameter]
    names = [known.get(_spelling(f"{owner}.{number}.{layer}.weight"), "") for layer in layers]
    return names if all(names) else []


def _matrix_shape(base: Checkpoint, names: list[str]) -> Shape:
    shape = base[names[0]].shape
    if len(shape) == 3:
        return shape[1:]
    if len(shape) != 2 or not names[0].endswith(".weight"):
        raise InputError(f"A target parameter like {names[0]} is not implemented. {MERGE_IN_PEFT}")
    return (len(names) * shape[0], shape[1])


def _check_counts(base: Checkpoint, known: Mapping[str, str], experts: list[re.Match[str]]) -> None:
    """A wrong rank in the config would show as another number of experts."""
    counts = Counter((expert["owner"], expert["parameter"]) for expert in experts)
    for (owner, parameter), count in counts.items():
        if name := known.get(_spelling(f"{owner}.{parameter}")):
            fits = base[name].ndim != 3 or base[name].shape[0] == count
        else:
            fits = _spelling(f"{owner}.{count}.down_proj.weight") not in known
        if not fits:
            raise InputError(
                f"It has factors for {count} experts in {owner}.{parameter}, and the base has "
                "another number. Use the base that the adapter was trained on."
            )


def _is_transposed(
    base: Checkpoint, adapter: Adapter, shapes: Mapping[str, Shape], homes: Mapping[str, list[str]]
) -> bool:
    """Whether `b @ a` is the transpose of what the base stores.

    That depends on the model's class and on peft's version, but is the same for all its experts.
    """
    for module, shape in shapes.items():
        if shape[0] != shape[1]:
            return adapter.changes[module].shape != shape
    if (base.config or {}).get("model_type") == "gpt_oss":
        return True
    version = re.match(r"(\d{1,9})\.(\d{1,9})", str(adapter.settings.get("peft_version")))
    is_recent = version is not None and (int(version[1]), int(version[2])) >= (0, 20)
    if is_recent and all(names[0].endswith(".weight") for names in homes.values()):
        return False
    raise InputError(
        f"Its experts are square, as {next(iter(shapes))} is, so nothing tells their inputs from "
        f"their outputs. {MERGE_IN_PEFT}"
    )
