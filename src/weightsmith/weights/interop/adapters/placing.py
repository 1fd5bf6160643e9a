"""Giving an adapter's modules the names that they have in a base."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

from weightsmith.diagnostics.errors import InputError
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.interop.adapters.adapter import Adapter
from weightsmith.weights.interop.adapters.changes import Change
from weightsmith.weights.interop.adapters.diffusion_names import (
    DENOISERS,
    blocks_per_level,
    diffusers_layers,
    spelling,
    split_change,
    split_component,
)
from weightsmith.weights.interop.adapters.experts import placed_experts
from weightsmith.weights.interop.adapters.lora import Slot
from weightsmith.weights.interop.adapters.names import find_names, live_names
from weightsmith.weights.interop.conversions import conversions_of, rules_for
from weightsmith.weights.interop.layouts import in_layout_of
from weightsmith.weights.naming import core_name
from weightsmith.weights.roles import is_head_weight, ties_embeddings
from weightsmith.weights.tensor.lazy import LazyTensor

Value = TypeVar("Value")

_WEIGHT = re.compile(r"(.+)[._]weight")  # OpenCLIP has `in_proj_weight`
_OF_AN_EXPERT = re.compile(r"\.experts\.\d")


def placed_on(base: Checkpoint, adapter: Adapter) -> tuple[Adapter, dict[str, Slot]]:
    """The renamed adapter, and the slots of the modules that are parts of a fused tensor.

    A module that is not found here keeps its name, for `find_names` to try.
    """
    adapter = replace(
        adapter,
        overwritten=_as_stored(adapter.overwritten, base),
        copies=_as_stored(adapter.copies, base),
    )
    changes, slots = placed_experts(base, adapter)
    found = find_names([f"{module}.weight" for module in changes if "/" not in module], base)
    lost = [
        module
        for module in changes
        if module not in slots and not any(f"{module}.weight" in x for x in (base, found))
    ]
    if not lost:
        return replace(adapter, changes=changes), slots
    slots = {**slots, **_split_while_loading(base, {module: changes[module] for module in lost})}
    lost = [module for module in lost if module not in slots]
    layers = _Layers(base)
    components = {split_component(module)[0] for module in changes}
    for module in lost:
        change = changes.pop(module)
        component, inner = split_component(module)
        # A lone model, such as a language model or a text encoder, has no component in its names.
        if not layers.has_components and (component in DENOISERS or len(components) == 1):
            module = inner
        for name, part, slot in layers.find(module, change) or [(module, change, None)]:
            if name in changes:
                raise InputError(f"It changes {name} twice, under two names.")
            changes[name] = part
            if slot:
                slots[name] = slot
    return replace(adapter, changes=changes), slots


def _split_while_loading(base: Checkpoint, changes: Mapping[str, Change]) -> dict[str, Slot]:
    """The slots of the layers that transformers cuts out of one stored weight."""
    if not base.config:
        return {}
    rules, slots = rules_for([base.config]), dict[str, Slot]()
    modules = _unambiguous((core_name(f"{module}.weight"), module) for module in changes)
    for name, weight in base.items():
        if weight.ndim != 2 or _OF_AN_EXPERT.search(name):
            continue
        for conversion in conversions_of(name, rules):
            parts = [modules.get(core_name(part), "") for part in conversion.names]
            if len(parts) > 1:
                heights = [changes[part].shape[0] if part else None for part in parts]
                for at, rows in _rows_of_parts(heights, weight.shape[0]).items():
                    width = weight.shape[1]
                    slots[parts[at]] = Slot(name, rows.start * width, (len(rows), width))
    return slots


def _rows_of_parts(heights: Sequence[int | None], total: int) -> dict[int, range]:
    """Only the adapter tells the heights, so a part needs those of all before it or after it."""
    known = [height or 0 for height in heights]
    if sum(known) > total or (sum(known) == total) != all(heights):
        return {}
    rows = {}
    for at, height in enumerate(known):
        if height and all(known[:at]):
            rows[at] = range(sum(known[:at]), sum(known[: at + 1]))
        elif all(known[at:]):
            rows[at] = range(total - sum(known[at:]), total - sum(known[at + 1 :]))
    return rows


def _is_tied_head(name: str, base: Checkpoint) -> bool:
    """Such a head is not stored, under this name or another."""
    return is_head_weight(name) and ties_embeddings(base.config)


def _as_stored(tensors: Mapping[str, LazyTensor], base: Checkpoint) -> Mapping[str, LazyTensor]:
    """Whole tensors that transformers renamed or fused while loading, as the base stores them."""
    found = find_names(tensors, base)
    lost = {
        name: x
        for name, x in tensors.items()
        if name not in found and not _is_tied_head(name, base)
    }
    if not lost:
        return tensors
    kept = {name: tensor for name, tensor in tensors.items() if name not in lost}
    for component in DENOISERS:  # the adapter of a pipeline's denoiser does not name that
        if all(f"{component}/{name}" in base for name in lost):
            return kept | {f"{component}/{name}": tensor for name, tensor in lost.items()}
    shapes = {name: tensor.shape for name, tensor in base.items()}
    return kept | in_layout_of(lost, shapes, [base.config or {}])


class _Layers:
    """The base's weights, by the spelling of their own names and of diffusers'."""

    def __init__(self, base: Checkpoint) -> None:
        self._base, self._per_level = base, blocks_per_level(base)
        modules = {
            name: match[1]
            for name in base
            if base[name].ndim and (match := _WEIGHT.fullmatch(name))
        }
        self.has_components = any(split_component(module)[0] for module in modules.values())
        live = live_names(modules, base.config or {})
        self._whole = _unambiguous(
            (spelling(spelt[:-7]), name) for name in modules for spelt in (name, live[name])
        )
        self._parts = _unambiguous(
            (spelling(layer), (name, rows))
            for name, module in modules.items()
            for layer, rows in diffusers_layers(module, base[name].shape, self._per_level).items()
        )

    @cached_property
    def _renamed(self) -> dict[str, str]:
        """The stored weights, by the names that transformers gives them while loading."""
        rules = rules_for([self._base.config or {}])
        return _unambiguous(
            (core_name(conversion.names[0]), name)
            for name in self._base
            if name.endswith(".weight") and not _OF_AN_EXPERT.search(name)
            for conversion in conversions_of(name, rules)
            if len(conversion.names) == 1 and not conversion.place
        )

    def find(self, module: str, change: Change) -> list[tuple[str, Change, Slot | None]]:
        name = self._whole.get(spelling(module), "")
        if not name and self._base.config and not _is_tied_head(f"{module}.weight", self._base):
            name = self._renamed.get(core_name(f"{module}.weight"), "")
        if name.endswith(".weight"):
            return [(name[:-7], change, None)]
        found: list[tuple[str, Change, Slot | None]] = []
        for layer, part in split_change(module, change, self._per_level).items():
            if spelling(layer) not in self._parts:
                return []
            name, rows = self._parts[spelling(layer)]
            count, *row = self._base[name].shape
            if len(rows) == count and name.endswith(".weight"):
                found.append((name[:-7], part, None))
            else:
                slot = Slot(name, rows.start * math.prod(row), (len(rows), *row))
                found.append((layer.removeprefix("/"), part, slot))
        return found


def _unambiguous(pairs: Iterable[tuple[str, Value]]) -> dict[str, Value]:
    found: dict[str, Value] = {}
    ambiguous = {key for key, value in pairs if found.setdefault(key, value) != value}
    return {key: value for key, value in found.items() if key not in ambiguous}
