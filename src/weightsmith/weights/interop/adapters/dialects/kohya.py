"""kohya's and LyCORIS's single files, which ComfyUI and the web UIs read."""

from __future__ import annotations

import re
from collections.abc import Collection

import numpy as np

from weightsmith.diagnostics.errors import InputError
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.interop.adapter_names import DIFFUSERS_WEIGHTS
from weightsmith.weights.interop.adapters.adapter import Adapter
from weightsmith.weights.interop.adapters.changes import (
    Change,
    Hadamard,
    Kronecker,
    LoraChange,
    stored_b,
)
from weightsmith.weights.interop.adapters.dialects import limits
from weightsmith.weights.interop.adapters.dialects.kohya_names import with_dots
from weightsmith.weights.interop.adapters.dialects.parts import (
    Parts,
    by_module,
    change_from,
    rank_for_alpha,
)
from weightsmith.weights.interop.adapters.diffusion_names import (
    DENOISERS,
    has_original_name,
    split_component,
)
from weightsmith.weights.interop.adapters.factors import reshaped, scaled
from weightsmith.weights.tensor.arrays import ArrayTensor

_COMPONENTS = {
    "lora_unet": "unet",
    "lora_transformer": "transformer",
    "lora_te": "text_encoder",
    "lora_te1": "text_encoder",
    "lora_te2": "text_encoder_2",
    "lora_te3": "text_encoder_3",
    "lycoris": "unet",
}
_MODULE = re.compile(rf"({'|'.join(_COMPONENTS)})_(.+)")
_PREFIXES = {component: prefix for prefix, component in reversed(_COMPONENTS.items())}
_PREFIXES |= {"": "lora_unet", "diffusion_model": "lora_unet"}


def recognises(names: Collection[str]) -> bool:
    return any(map(_MODULE.fullmatch, names))


def is_of_wrapper(adapter: Adapter) -> bool:
    """Whether LyCORIS wrote it without kohya's scripts. It then looks for its own names only."""
    return bool(adapter.stored) and all(key.startswith("lycoris_") for key in adapter.stored)


def read(stored: Checkpoint) -> Adapter:
    changes: dict[str, Change] = {}
    for key, parts in by_module(stored).items():
        if not (match := _MODULE.fullmatch(key)):
            raise InputError(f"{key} belongs to no component that is known, such as lora_unet.")
        module = f"{_COMPONENTS[match[1]]}/{with_dots(match[2]) or match[2]}"
        if module in changes:
            raise InputError(f"It changes {module} twice, under two names.")
        changes[module] = change_from(key, parts)
        if changes[module].scale == 0:
            raise InputError(
                f"The alpha of {key} is 0, which kohya and LyCORIS take for the rank, and ComfyUI "
                "for no change. Set it to the rank, or remove that layer."
            )
    return Adapter(changes, stored, dialect="kohya")


def write(adapter: Adapter) -> Checkpoint:
    limits.only_changes(adapter)
    limits.no_implied_head(adapter)
    prefixes = dict(_PREFIXES)
    if _numbers_text_encoder(adapter):
        prefixes["text_encoder"] = "lora_te1"
    if is_of_wrapper(adapter):
        prefixes |= dict.fromkeys(DENOISERS, "lycoris")
    tensors, keys = Parts(), dict[str, str]()
    for module, change in adapter.changes.items():
        component, inner = split_component(module)
        if not component and inner.startswith("text_model."):
            component = "text_encoder"
        if component not in prefixes:
            raise InputError(f"It changes the {component}, for which kohya has no name.")
        if component.startswith("text_encoder") and inner.startswith("encoder.layers."):
            inner = f"text_model.{inner}"
        key = f"{prefixes[component]}_{inner.replace('.', '_')}"
        if keys.setdefault(key, module) != module:
            raise InputError(f"{keys[key]} and {module} would have the same name, {key}.")
        tensors |= {f"{key}.{ending}": x for ending, x in _parts(change).items()}
    # diffusers reads kohya's names too, and looks for this file in a folder.
    return Checkpoint(tensors, weights_file=DIFFUSERS_WEIGHTS)


def _numbers_text_encoder(adapter: Adapter) -> bool:
    """The first text encoder has a number in all models since Stable Diffusion 2."""
    if any(module.startswith("text_encoder_") for module in adapter.changes):
        return True
    if own := {key[:8] for key in adapter.stored} & {"lora_te_", "lora_te1"}:
        return "lora_te1" in own
    return any(map(has_original_name, adapter.changes))


def _parts(change: Change) -> Parts:
    if isinstance(change, LoraChange):
        change = change.as_embedding(False)
    parts, rank = _factors(change), rank_for_alpha(change)
    if rank is not None and change.scale:  # kohya takes an alpha of 0 for the rank
        parts["alpha"] = ArrayTensor(np.array(change.scale * rank, np.float32))
    else:
        first = next(iter(parts))
        parts[first] = scaled(parts[first], change.scale)
    if change.bias is not None:
        parts["diff_b"] = scaled(change.bias, change.scale)
    if change.magnitude is not None:
        shape = [1] * len(change.shape)
        shape[change.magnitude_by_input] = change.magnitude.size
        parts["dora_scale"] = reshaped(change.magnitude, tuple(shape))
    return parts


def _factors(change: Change) -> Parts:
    if isinstance(change, LoraChange):
        return {"lora_down.weight": change.a, "lora_up.weight": stored_b(change)}
    if isinstance(change, Hadamard | Kronecker):
        return dict(change.parts)
    return {"diff": change.delta()}
