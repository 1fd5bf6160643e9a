"""A whole model's tensors under GGUF's names, and back. None may be missing or left over."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from weightsmith.diagnostics.errors import InputError, Problems, listing
from weightsmith.diagnostics.text import harmless
from weightsmith.weights.comparing import equal
from weightsmith.weights.gguf.arranging import arranged, restored
from weightsmith.weights.gguf.families import HeadRule
from weightsmith.weights.gguf.settings import Settings
from weightsmith.weights.gguf.slots import EMBEDDING_SOURCE, HEAD, HEAD_SOURCE, slots_of
from weightsmith.weights.tensor.arrays import ArrayTensor
from weightsmith.weights.tensor.lazy import LazyTensor, Shape
from weightsmith.weights.tensor.structure import View

Tensors = dict[str, LazyTensor]

_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
_RECOMPUTED = ".rotary_emb.inv_freq"  # old checkpoints store what RoPE's settings imply


def is_of_vision(name: str) -> bool:
    return bool(_VISION.match(name))


def text_name(name: str) -> str:
    """A name within Gemma 3's multimodal model, as the text model alone has it."""
    return re.sub(r"^model\.language_model\.", "model.", name).removeprefix("language_model.")


def gguf_tensors(settings: Settings, tensors: Mapping[str, LazyTensor]) -> Tensors:
    sources = {name: x for name, x in tensors.items() if not name.endswith(_RECOMPUTED)}
    has_head = _settle_head(settings, sources)
    is_fused = any(name.endswith(".experts.gate_up_proj") for name in sources)
    slots = slots_of(settings, has_head, is_fused)
    shapes = {name: slot.source_shape for slot in slots for name in slot.sources}
    _check(settings, {name: x.shape for name, x in sources.items()}, shapes)
    if others := [name for name, x in sources.items() if not x.dtype.is_float]:
        raise InputError(f"It does not hold floating-point numbers in {_names(others)}.")

    result: Tensors = {name: ArrayTensor(x) for name, x in settings.rope.factors.items()}
    for slot in slots:
        tensor = arranged(slot, [sources[name] for name in slot.sources])
        result[slot.name] = _shaped(tensor, slot.shape)
    return result


def _settle_head(settings: Settings, sources: Tensors) -> bool:
    """Whether the file gets an output layer. `sources` is left with one only if so."""
    head, embedding = sources.get(HEAD_SOURCE), sources.get(EMBEDDING_SOURCE)
    if embedding is None or (head is None and not settings.is_tied):
        return True  # they will be reported as missing
    if settings.family.head is HeadRule.REQUIRED:
        sources.setdefault(HEAD_SOURCE, embedding)
        return True
    if head is None:
        return False
    may_be_left_out = settings.is_tied or settings.family.head is HeadRule.NEVER
    if may_be_left_out and (head is embedding or equal(head, embedding)):
        del sources[HEAD_SOURCE]
        return False
    if settings.family.head is HeadRule.NEVER:
        raise InputError(
            f"Its {HEAD_SOURCE} differs from its embedding, but llama.cpp always uses the "
            f"embedding as the output layer of {settings.family.model_type}."
        )
    return True


def transformers_tensors(settings: Settings, tensors: Mapping[str, LazyTensor]) -> Tensors:
    """From all of a file's tensors but RoPE's factors. Experts get their published names."""
    slots = slots_of(settings, HEAD in tensors)
    found = {name: _squeezed(tensor.shape) for name, tensor in tensors.items()}
    _check(settings, found, {slot.name: _squeezed(slot.shape) for slot in slots})
    result = restored(slots, {slot.name: _shaped(tensors[slot.name], slot.shape) for slot in slots})
    shapes = {name: slot.source_shape for slot in slots for name in slot.sources}
    return {name: _shaped(tensor, shapes[name]) for name, tensor in result.items()}


def _squeezed(shape: Shape) -> Shape:
    """llama.cpp's programs leave out leading axes of length one."""
    while shape[:1] == (1,):
        shape = shape[1:]
    return shape


def _shaped(tensor: LazyTensor, shape: Shape) -> LazyTensor:
    return tensor if tensor.shape == shape else View(tensor, shape)


def _check(settings: Settings, found: Mapping[str, Shape], wanted: Mapping[str, Shape]) -> None:
    problems, kind = Problems(), settings.family.model_type
    if missing := [name for name in wanted if name not in found]:
        problems.add(f"It lacks {_names(missing)}, which a {kind} with its settings needs.")
    if extra := [name for name in found if name not in wanted]:
        problems.add(f"A {kind} with its settings has no place in GGUF for {_names(extra)}.")
    if wrong := [name for name in wanted if found.get(name, wanted[name]) != wanted[name]]:
        problems.add(
            f"Its settings do not fit {_names(wrong)}: the shape is {list(found[wrong[0]])} where "
            f"they call for {list(wanted[wrong[0]])}."
        )
    problems.raise_any()


def _names(names: Collection[str]) -> str:
    return listing((harmless(name[:120]) for name in names), 3)
