"""A stand-in for a base that is not at hand, on which adapters are merged as any models are.

It has zeros wherever an adapter changes a weight. A method that only adds to the base then gives
the same change as it would on the true weights.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations

from weightsmith.diagnostics.errors import InputError
from weightsmith.merging.architecture.layers import find_stacks
from weightsmith.merging.methods import METHODS
from weightsmith.merging.methods.method import Base
from weightsmith.merging.recipe.blocks import block_of
from weightsmith.merging.recipe.reading import parts
from weightsmith.merging.recipe.schema import Recipe
from weightsmith.merging.recipe.settings import FilteredValue
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.interop.adapters.adapter import BASE_KEY, Adapter, model_name
from weightsmith.weights.interop.adapters.changes import Change
from weightsmith.weights.interop.adapters.diffusion_names import (
    has_original_name,
    in_diffusers_names,
    module_key,
)
from weightsmith.weights.interop.adapters.factors import Zeros
from weightsmith.weights.interop.adapters.lora import adapted_weight
from weightsmith.weights.io.formats.side_files import Json, SideFiles, vocabulary_files
from weightsmith.weights.io.locations import Location
from weightsmith.weights.roles import is_head_weight
from weightsmith.weights.tensor.dtypes import DType
from weightsmith.weights.tensor.lazy import LazyTensor, Shape

OTHERS = "the base's other tensors"  # the name of the tensor that stands for them all


class AbsentBase:
    """`modules` gives the adapters' module for each of the weights that they change."""

    def __init__(
        self, adapters: Sequence[Adapter], recipes: Sequence[Recipe], location: Location | None
    ) -> None:
        self.modules: dict[str, str] = {}
        self._names: dict[str, str] = {}  # of the weights, by the key of their module
        self._are_mixed = have_mixed_names(adapters)
        shapes: dict[str, Shape] = {}
        for adapter in adapters:
            for module, change in self._changes(adapter).items():
                name = self._names.setdefault(module_key(module), f"{module}.weight")
                self.modules.setdefault(name, module)
                shape = change.shape
                if _is_transposed(adapter, name, change):
                    shape = shape[::-1]
                # Some dialects flatten a convolution's kernel.
                shapes[name] = max(shapes.get(name, ()), shape, key=len)
            shapes |= {name: tensor.shape for name, tensor in adapter.whole.items()}
        tensors: dict[str, LazyTensor] = {n: Zeros(x, DType.float32) for n, x in shapes.items()}
        config = _config(tensors)
        tensors |= {name: Zeros((1,), DType.float32) for name in _other_names(recipes, tensors)}
        self.checkpoint = Checkpoint(tensors, config, _files(adapters), name="the adapters' base")
        if location is not None:
            self.checkpoint = replace(self.checkpoint, name=location.name, locations=(location,))

    def with_adapter(self, adapter: Adapter) -> Checkpoint:
        base, stored = self.checkpoint, adapter.stored
        tensors = dict(base) | adapter.whole
        for module, change in self._changes(adapter).items():
            name = self._names[module_key(module)]
            is_transposed = _is_transposed(adapter, name, change)
            try:
                tensors[name] = adapted_weight(tensors[name], change, module, is_transposed)
            except InputError as error:
                raise InputError(
                    f"{adapter.name} and another adapter give {name} different shapes. Merge "
                    "adapters of one base."
                ) from error
        return replace(
            base,
            tensors=tensors,
            files=stored.files or base.files,
            name=adapter.name,
            locations=base.locations + stored.locations,
            inputs=stored.inputs,
            under=base,
        )

    def _changes(self, adapter: Adapter) -> Mapping[str, Change]:
        if self._are_mixed:
            return in_diffusers_names(adapter.changes)
        return adapter.changes


def have_mixed_names(adapters: Sequence[Adapter]) -> bool:
    """Whether they are of a diffusion model, and name its layers in different ways."""
    styles = {
        (any("/" in module for module in x.changes), any(map(has_original_name, x.changes)))
        for x in adapters
    }
    return len(styles) > 1 and any(map(is_of_diffusion, adapters))


def is_of_diffusion(adapter: Adapter) -> bool:
    blocks = (block_of(f"{module}.weight") for module in adapter.changes)
    return any(block and (block.stack or block.labels) for block in blocks)


def check_one_base(adapters: Sequence[Adapter]) -> None:
    """With no weights to compare, what the adapters have recorded of their bases must agree."""
    for ours, theirs in combinations(adapters, 2):
        if evidence := _of_other_bases(ours, theirs):
            raise InputError(
                f"{ours.name} and {theirs.name} were trained on different bases ({evidence}). "
                "Merge adapters of one base. To merge them all the same, set `allow_crimes`."
            )


def _of_other_bases(ours: Adapter, theirs: Adapter) -> str | None:
    if ours.signature and theirs.signature:
        if ours.signature.is_of_same_base(theirs.signature):
            return None
        return "their signatures of the base differ"
    names = [adapter.settings.get(BASE_KEY) for adapter in (ours, theirs)]
    if all(names) and model_name(str(names[0])) != model_name(str(names[1])):
        return f"{ours.base_name} and {theirs.base_name}"
    for key in "ss_base_model_version", "modelspec.architecture":
        kinds = [adapter.stored.metadata.get(key) for adapter in (ours, theirs)]
        if all(kinds) and kinds[0] != kinds[1]:
            return f"{key} is {kinds[0]!r:.60} and {kinds[1]!r:.60}"
    return None


def _is_transposed(adapter: Adapter, name: str, change: Change) -> bool:
    """Whether the base stores the weight as [inputs, outputs]."""
    is_conv1d = bool(adapter.settings.get("fan_in_fan_out")) and not is_head_weight(name)
    return len(change.shape) == 2 and (change.is_embedding or is_conv1d)


def _config(tensors: dict[str, LazyTensor]) -> Json:
    """Just enough for gradients and slices."""
    config: Json = {"tie_word_embeddings": False}
    depths = {stack.depth for stack in find_stacks(tensors, {}).values()}
    if len(depths) == 1:
        config["num_hidden_layers"] = depths.pop()
    return config


def _files(adapters: Sequence[Adapter]) -> SideFiles:
    """An adapter that has a tokenizer was trained with it, so it serves as the base's too."""
    for adapter in adapters:
        if vocabulary_files(adapter.stored.files):
            return adapter.stored.files
    return {}


def entries_of(recipe: Recipe) -> Iterator[FilteredValue]:
    for part, _ in parts(recipe):
        for setting in getattr(part, "parameters", {}).values():
            yield from setting.entries


def _other_names(recipes: Sequence[Recipe], changed: dict[str, LazyTensor]) -> list[str]:
    """Tensors that no adapter changes. A recipe's weights must leave those as they are, too."""
    names = [OTHERS]
    for recipe in recipes:
        for rule in recipe.tensors:
            if not any(map(rule.matches, changed)):
                names.append(f"{OTHERS} like {rule.filter}")
        if _may_scale(recipe):
            filters = [entry.filter for entry in entries_of(recipe) if entry.filter]
            names += [f"{OTHERS} like {text}" for text in filters]
    return names


def _may_scale(recipe: Recipe) -> bool:
    """Weights that are normalised, or that are put on deltas, cannot scale the base."""
    keys = {key for part, _ in parts(recipe) for key in getattr(part, "parameters", {})}
    is_ordinary = METHODS[recipe.merge_method].base is Base.ORDINARY
    return is_ordinary and not keys.isdisjoint({"normalize", "scale"})
