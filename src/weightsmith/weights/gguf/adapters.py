"""Reading a GGUF adapter, and the names that its writer shares.

Each changed tensor has two factors, named after it. llama.cpp scales their product by the file's
one alpha over their rank.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from weightsmith.diagnostics.errors import InputError, listing, with_place
from weightsmith.diagnostics.text import harmless
from weightsmith.runtime.fs.files import File, LocalFile
from weightsmith.runtime.fs.json_files import refuse_lfs_pointer
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.comparing import equal
from weightsmith.weights.gguf.arranging import matrices, restored
from weightsmith.weights.gguf.configs import kept_config
from weightsmith.weights.gguf.container import Metadata
from weightsmith.weights.gguf.lineage import first_base
from weightsmith.weights.gguf.parts import GgufSource, holds_adapter, read_stored
from weightsmith.weights.gguf.settings import Settings, settings_of
from weightsmith.weights.gguf.slots import EMBEDDING, TensorSlot, slots_of
from weightsmith.weights.gguf.tensors import Tensors
from weightsmith.weights.interop.adapters.adapter import BASE_KEY, Adapter
from weightsmith.weights.interop.adapters.changes import LoraChange
from weightsmith.weights.interop.adapters.factors import Transposed
from weightsmith.weights.io.formats.side_files import Json
from weightsmith.weights.io.locations import Location
from weightsmith.weights.io.stored import open_side_files
from weightsmith.weights.tensor.lazy import LazyTensor

A, B = ".lora_a", ".lora_b"
ALPHA = "adapter.lora.alpha"


def modules_of(slot: TensorSlot) -> list[str]:
    """An adapter's names for what the slot holds: one, or one for each expert."""
    modules = [source.removesuffix(".weight") for source in slot.sources]
    if len(slot.source_shape) == 3:
        return [f"{modules[0]}[{number}]" for number in range(slot.shape[0])]
    return modules


def matrix_slots(settings: Settings, fused_experts: bool) -> list[TensorSlot]:
    return [slot for slot in slots_of(settings, True, fused_experts) if len(slot.source_shape) > 1]


def read_adapter(file: File, stored: GgufSource, base: Checkpoint | None = None) -> Adapter:
    """Without a `base`, the file itself must tell the base's config."""
    try:
        settings = settings_of(_base_config(stored.metadata, base))
        changes = _changes(settings, stored)
    except InputError as error:
        raise with_place(error, f"Cannot read the adapter {file.label}") from None
    config = {BASE_KEY: first_base(stored.metadata), "task_type": "CAUSAL_LM"}
    return Adapter(changes, Checkpoint({}, name=file.label), config)


def open_for_base(path: Path, base: Checkpoint) -> Adapter:
    """Other converters leave out the size of a head, so their files are read by the base's."""
    file = LocalFile(path)
    refuse_lfs_pointer(file)
    adapter = read_adapter(file, read_stored(file), base)
    place, inputs = Location(str(path.absolute())), frozenset([path.absolute()])
    return replace(adapter, stored=replace(adapter.stored, locations=(place,), inputs=inputs))


def _base_config(metadata: Metadata, base: Checkpoint | None) -> Json:
    config = kept_config(metadata) if base is None else base.config
    if config is None and base is None and (name := first_base(metadata)):
        config = open_side_files(Location(name)).config
    if config is None:
        raise InputError(
            "It does not say what its base's config is, and the order of its rows depends on "
            "that. Name a local copy of it as BASE+ADAPTER, or give `convert` a --base."
        )
    return config


def _changes(settings: Settings, stored: GgufSource) -> dict[str, LoraChange]:
    alpha = _alpha(settings, stored.metadata)
    tensors = stored.tensors
    # peft can adapt Granite's experts only under their fused names.
    slots = matrix_slots(settings, fused_experts=settings.family.is_granite)
    slots = [slot for slot in slots if {slot.name + A, slot.name + B} <= tensors.keys()]
    known = {slot.name + ending for slot in slots for ending in (A, B)}
    if unknown := [harmless(name[:120]) for name in tensors if name not in known]:
        raise InputError(f"It holds {listing(unknown, 3)}, which no pair of factors accounts for.")
    if not slots:
        raise InputError("It holds no factors.")

    by_source: dict[str, list[TensorSlot]] = {}
    for slot in slots:
        _check_stored(slot, tensors[slot.name + A], tensors[slot.name + B])
        by_source.setdefault(slot.source, []).append(slot)
    changes = {}
    for sharing in by_source.values():
        for module, lora in zip(modules_of(sharing[0]), _loras(sharing, tensors), strict=True):
            changes[module] = replace(lora, scale=alpha / lora.rank if alpha else 1.0)
    return changes


def _alpha(settings: Settings, metadata: Metadata) -> float:
    """Zero stands for no scaling."""
    if not holds_adapter(metadata):
        raise InputError("It is a whole model.")
    if (found := str(metadata.get("general.architecture"))) != settings.architecture:
        raise InputError(f"It is for a {found!r:.60}, and its base is a {settings.architecture}.")
    for key in metadata:
        if key.startswith(("adapter.alora.", "adapter.lora.")) and key != ALPHA:
            raise InputError(f"Its setting {key!r:.60} is not implemented.")
    alpha = metadata.get(ALPHA, np.float32(0))
    if str(metadata.get("adapter.type")) != "lora" or not isinstance(alpha, np.floating):
        raise InputError(f"Its adapter.type should be lora, with a number as {ALPHA}.")
    if not abs(alpha) < 1e30:
        raise InputError(f"Its {ALPHA} is {alpha}.")
    return float(alpha)


def _check_stored(slot: TensorSlot, a: LazyTensor, b: LazyTensor) -> None:
    *experts, rows, columns = slot.shape if len(slot.shape) > 1 else slot.source_shape
    rank = b.shape[-1] if b.shape else 0
    wanted = (*experts, rank, columns), (*experts, rows, rank)
    if slot.name == EMBEDDING:
        wanted = (rows, rank), (columns, rank)
    if not rank or (a.shape, b.shape) != wanted:
        raise InputError(
            f"The factors of {slot.name} have the shapes {list(a.shape)} and {list(b.shape)}, "
            f"which do not fit the base's {list(slot.shape)}. Use the base that it was trained on."
        )


def _loras(slots: Sequence[TensorSlot], tensors: Tensors) -> list[LoraChange]:
    """For one slot, or for the gate and up of a matrix that transformers keeps as one."""
    first = slots[0]
    a = tensors[first.name + A]
    if first.name == EMBEDDING:
        return [LoraChange(Transposed(a), tensors[first.name + B], is_embedding=True)]
    if first.half is not None:
        other = tensors[slots[-1].name + A]
        if len(slots) != 2 or other.shape != a.shape or not equal(a, other):
            raise InputError(
                f"{first.name} is half of {first.source}, so both halves need the same factor A."
            )
    restored_b = restored(slots, {slot.name: tensors[slot.name + B] for slot in slots})
    each_b = [matrix for b in restored_b.values() for matrix in matrices(b)]
    return [LoraChange(*pair) for pair in zip(matrices(a), each_b, strict=True)]
