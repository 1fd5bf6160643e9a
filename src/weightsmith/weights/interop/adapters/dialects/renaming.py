"""Giving an adapter's modules the names that a dialect's own programs look for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from weightsmith.diagnostics.errors import InputError, WeightsmithNote, listing, warn
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.interop.adapters.adapter import Adapter
from weightsmith.weights.interop.adapters.changes import Change
from weightsmith.weights.interop.adapters.dialects.kohya import is_of_wrapper
from weightsmith.weights.interop.adapters.dialects.kohya_names import with_dots
from weightsmith.weights.interop.adapters.diffusion_names import (
    blocks_per_level,
    has_diffusers_unet_name,
    has_original_name,
    in_diffusers_names,
    in_original_unet_names,
    is_of_sdxl,
    split_component,
)
from weightsmith.weights.interop.adapters.experts import placed_experts
from weightsmith.weights.interop.adapters.names import find_names, live_names
from weightsmith.weights.interop.adapters.placing import placed_on


def renamed_for(dialect: str, adapter: Adapter, base: Checkpoint | None) -> Adapter:
    if dialect == "kohya":
        return replace(adapter, changes=_in_kohya_names(adapter, base))
    is_of_peft = adapter.dialect == "peft" and not any("/" in module for module in adapter.changes)
    if dialect == "peft" and is_of_peft and (base is None or base.config is not None):
        return adapter
    changes = _in_base_names(adapter, base)
    if dialect == "diffusers" or any(
        split_component(x)[0] or has_original_name(x) for x in changes
    ):
        changes = _in_pipeline_names(changes, base)
        if dialect != "diffusers":
            changes = _of_one_component(changes)
    elif dialect == "peft" and base is not None:
        live = live_names([f"{module}.weight" for module in changes], base.config or {})
        changes = {live[f"{module}.weight"][:-7]: change for module, change in changes.items()}
    return replace(adapter, changes=changes)


def _in_kohya_names(adapter: Adapter, base: Checkpoint | None) -> Mapping[str, Change]:
    """kohya's scripts have diffusers' names for Stable Diffusion, and the original ones for SDXL.

    That does not depend on the layout of the base's files.
    """
    changes = adapter.changes
    if base is not None:
        changes = _as_found(placed_experts(base, adapter)[0], base)
    needs_renaming = any(map(has_diffusers_unet_name, changes)) and not is_of_wrapper(adapter)
    if not needs_renaming or not is_of_sdxl([*changes, *(base or ())]):
        return changes
    if renamed := in_original_unet_names(changes, base or ()):
        return renamed
    if base is None:
        warn(
            f"{adapter.name} keeps diffusers' names for its blocks, as it does not show the layout "
            "of its UNet. To get the original names, which kohya's scripts use for SDXL, convert "
            "it with --base.",
            WeightsmithNote,
        )
    return changes


def _in_base_names(adapter: Adapter, base: Checkpoint | None) -> dict[str, Change]:
    if base is not None:
        return _as_found(placed_on(base, adapter)[0].changes, base)
    for module in adapter.changes:
        component, inner = split_component(module)
        is_unknown = adapter.dialect == "kohya" and "." not in inner and not with_dots(inner)
        if is_unknown:
            raise InputError(
                f"Only the base tells which underscores in {inner} stand for dots. Name it with "
                "--base."
            )
        if component == "diffusion_model" and not with_dots(inner.replace(".", "_")):
            raise InputError(f"Only the base tells what it calls {inner}. Name it with --base.")
    return dict(adapter.changes)


def _as_found(changes: Mapping[str, Change], base: Checkpoint) -> dict[str, Change]:
    found = find_names([f"{module}.weight" for module in changes if "/" not in module], base)
    return {found.get(f"{x}.weight", f"{x}.weight")[:-7]: changes[x] for x in changes}


def _in_pipeline_names(changes: dict[str, Change], base: Checkpoint | None) -> dict[str, Change]:
    renamed = in_diffusers_names(changes, blocks_per_level(base or ()))
    if unknown := list(filter(has_original_name, renamed)):
        raise InputError(
            f"diffusers' names for layers like {listing(unknown, 2)} are not known. Keep the "
            "kohya dialect."
        )
    return renamed


def _of_one_component(changes: dict[str, Change]) -> dict[str, Change]:
    components = sorted({module.partition("/")[0] for module in changes})
    if len(components) > 1:
        raise InputError(
            f"It changes {listing(components)}, and this dialect holds one model's adapter. Use "
            "the diffusers or kohya dialect."
        )
    return {module.partition("/")[2]: change for module, change in changes.items()}
