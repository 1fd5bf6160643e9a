"""Giving an adapter's modules the names that they have in a base."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import replace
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

Value = TypeVar("Value")

_WEIGHT = re.compile(r"(.+)[._]weight")  # OpenCLIP has `in_proj_weight`


def placed_on(base: Checkpoint, adapter: Adapter) -> tuple[Adapter, dict[str, Slot]]:
    """The renamed adapter, and the slots of the modules that are parts of a fused tensor.

    A module that is not found here keeps its name, for `find_names` to try.
    """
    changes, slots = placed_experts(base, adapter)
    found = find_names([f"{module}.weight" for module in changes if "/" not in module], base)
    lost = [
        module
        for module in changes
        if module not in slots and not any(f"{module}.weight" in x for x in (base, found))
    ]
    if not lost:
        return replace(adapter, changes=changes), slots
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

    def find(self, module: str, change: Change) -> list[tuple[str, Change, Slot | None]]:
        name = self._whole.get(spelling(module), "")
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
