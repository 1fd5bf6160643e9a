"""A LoRA adapter as a GGUF adapter, which llama.cpp applies with `--lora`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from weightsmith.diagnostics.errors import InputError, listing, warn, with_place
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.comparing import equal
from weightsmith.weights.gguf.adapters import ALPHA, A, B, matrix_slots, modules_of
from weightsmith.weights.gguf.arranging import ExpertStack, arranged
from weightsmith.weights.gguf.configs import CONFIG_KEY, config_text
from weightsmith.weights.gguf.layout import file_layout
from weightsmith.weights.gguf.lineage import lineage_metadata
from weightsmith.weights.gguf.mixes import parse_mix
from weightsmith.weights.gguf.modelfile import modelfile
from weightsmith.weights.gguf.settings import Settings, settings_of
from weightsmith.weights.gguf.slots import EMBEDDING, HEAD, TensorSlot
from weightsmith.weights.gguf.tensors import Tensors, text_name
from weightsmith.weights.interop.adapters.adapter import Adapter
from weightsmith.weights.interop.adapters.changes import LoraChange
from weightsmith.weights.interop.adapters.dialects import parsed
from weightsmith.weights.interop.adapters.factors import Transposed
from weightsmith.weights.io.formats.format import Layout, OutputOptions
from weightsmith.weights.io.formats.seals import sealed
from weightsmith.weights.io.stored import open_side_files, open_stored
from weightsmith.weights.tensor.lazy import LazyTensor
from weightsmith.weights.vocabulary.chat_templates import templates_in

_MERGE_IT = "Write the whole model, BASE+ADAPTER, as GGUF instead."


def adapter_layout(
    checkpoint: Checkpoint, out: Path, modelfile_name: str, options: OutputOptions
) -> Layout:
    """`checkpoint` is in peft's dialect. Its base is `checkpoint.under`, or the one it names."""
    mix = parse_mix(options.quantize, checkpoint.dtype)
    if mix.is_quantised or options.imatrix is not None:
        raise InputError(
            f"{out.name} is an adapter, whose factors are too narrow to quantise. Write it as "
            "F32, F16 or BF16, and without --imatrix."
        )
    adapter = parsed(checkpoint)
    try:
        base = checkpoint.under if checkpoint.under is not None else _own_base(adapter)
        if base.config is None:
            raise InputError(f"Its base, {base.name}, has no config.json.")
        settings = settings_of(base.config)
        alpha, tensors = _factors(settings, _plain_loras(adapter, base))
    except InputError as error:
        raise with_place(error, f"Cannot write the adapter {checkpoint.name} as GGUF") from None
    if templates_in(checkpoint.files) not in ({}, templates_in(base.files)):
        warn(
            f"{checkpoint.name} has another chat template than its base, and a GGUF adapter holds "
            "none. Give it to llama.cpp with --chat-template-file, or write the whole model, "
            "BASE+ADAPTER, as GGUF."
        )
    metadata = {
        "general.architecture": settings.architecture,
        "general.type": "adapter",
        "general.name": out.stem,
        "general.file_type": np.uint32(mix.file_type),
        **lineage_metadata(place.name for place in base.locations if place.revision),
        "adapter.type": "lora",
        ALPHA: np.float32(alpha),
        CONFIG_KEY: config_text(base.config),
    }
    layout = file_layout(out.name, metadata, tensors, dict.fromkeys(tensors, mix.usual), {})
    beside = {modelfile_name: sealed(modelfile({}, out.name, base.name.partition("@")[0]))}
    return Layout({**layout.files, **beside}, layout.places)


def _own_base(adapter: Adapter) -> Checkpoint:
    try:
        place = adapter.base()
        if place.name.lower().endswith(".gguf"):
            return open_stored(place)
        return open_side_files(place)
    except InputError as error:
        raise InputError(
            f"GGUF needs the config of its base. {error} Name the base with `convert --base`."
        ) from error


def _plain_loras(adapter: Adapter, base: Checkpoint) -> dict[str, LoraChange]:
    # peft saves an adapted embedding or head whole too, even if it is still the base's own.
    whole = [name for name, x in adapter.whole.items() if not _is_in(base, name, x)]
    if whole := [*whole, *adapter.token_rows]:
        raise InputError(
            f"It replaces {listing(whole, 3)}, and a GGUF adapter holds only factors. {_MERGE_IT}"
        )
    if adapter.stored.head is not None:
        raise InputError("It has a task's own head, for which GGUF has no place.")
    loras = {}
    for module, change in adapter.changes.items():
        if not isinstance(change, LoraChange):
            raise InputError(f"{module} is {change.kind}, which llama.cpp lacks. {_MERGE_IT}")
        if change.magnitude is not None or change.bias is not None:
            raise InputError(f"{module} has DoRA or lora_bias, which llama.cpp lacks. {_MERGE_IT}")
        loras[text_name(module)] = change
    if not loras:
        raise InputError("It holds no factors.")
    return loras


def _is_in(base: Checkpoint, name: str, tensor: LazyTensor) -> bool:
    if name not in base or base[name].shape != tensor.shape:
        return False
    return equal(base[name], tensor)


def _factors(settings: Settings, loras: Mapping[str, LoraChange]) -> tuple[float, Tensors]:
    """The file's alpha, and its tensors. A module with another alpha makes up for it in B."""
    first = next(iter(loras.values()))
    alpha = float(np.float32(abs(first.scale) * first.rank or first.rank))
    tensors: Tensors = {}
    used: set[str] = set()
    for slot in *matrix_slots(settings, False), *matrix_slots(settings, True):
        modules = modules_of(slot)
        if slot.name + A in tensors or not any(module in loras for module in modules):
            continue
        own = [loras[module] for module in modules if module in loras]
        _check_fit(settings, slot, modules, own)
        own = [lora.with_scale(alpha / lora.rank) for lora in own]
        tensors[slot.name + A], tensors[slot.name + B] = _pair(slot, own)
        used.update(modules)
    if unplaced := [module for module in loras if module not in used]:
        raise InputError(
            f"A {settings.family.model_type} with its base's settings has no place in GGUF for "
            f"{listing(unplaced, 3)}."
        )
    return alpha, tensors


def _check_fit(
    settings: Settings, slot: TensorSlot, modules: list[str], loras: list[LoraChange]
) -> None:
    if slot.name in (EMBEDDING, HEAD) and settings.is_tied:
        raise InputError(
            f"It changes {modules[0]}, and llama.cpp cannot adapt an embedding that is tied to "
            f"the output layer. {_MERGE_IT}"
        )
    if len(loras) < len(modules) or len({lora.rank for lora in loras}) > 1:
        raise InputError(
            f"GGUF needs factors of one rank for every expert, as for {modules[0]}. {_MERGE_IT}"
        )
    for module, lora in zip(modules, loras, strict=True):
        shape = lora.shape[::-1] if lora.is_embedding else lora.shape
        if shape != slot.source_shape[-2:]:
            raise InputError(
                f"The factors of {module} make a weight of shape {list(shape)}, but the base's "
                f"is {list(slot.source_shape[-2:])}. Use the base that it was trained on."
            )


def _pair(slot: TensorSlot, loras: Sequence[LoraChange]) -> tuple[LazyTensor, LazyTensor]:
    if slot.name == EMBEDDING:  # llama.cpp looks a token up among the rows of A
        lora = loras[0].as_embedding(True)
        return Transposed(lora.a), lora.b
    if len(slot.shape) < 3:
        return loras[0].a, arranged(slot, [loras[0].b])
    b = [lora.b for lora in loras]
    return ExpertStack([lora.a for lora in loras]), arranged(
        slot, b if slot.is_stack else [ExpertStack(b)]
    )
