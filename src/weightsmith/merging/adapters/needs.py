"""When a merge of adapters needs more than the adapters. Each function gives the reason."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from weightsmith.merging.adapters.absent_base import entries_of
from weightsmith.merging.adapters.inputs import RecipeInputs
from weightsmith.merging.adapters.linearity import adds_to_base, is_linear
from weightsmith.merging.methods import METHODS
from weightsmith.merging.methods.method import Base
from weightsmith.merging.recipe.blocks import block_of
from weightsmith.merging.recipe.schema import Recipe
from weightsmith.weights.interop.adapters.adapter import Adapter
from weightsmith.weights.interop.adapters.names import TASK_HEAD
from weightsmith.weights.io.formats.side_files import vocabulary_files
from weightsmith.weights.vocabulary.files import same_bytes


def needs_of_weights(inputs: RecipeInputs, recipes: Sequence[Recipe]) -> Iterator[str]:
    """Why the result is not the base and a change that follows from the adapters alone."""
    for source in inputs.others.values():
        yield f"{source.name} is merged as a whole model"
    if not inputs.adapters:
        yield "the recipe names no adapter"
    for recipe in recipes:
        if not adds_to_base(recipe):
            yield f"{recipe.merge_method} depends on the base's weights"
        if recipe.tokenizer and (recipe.tokenizer.tokens or recipe.tokenizer.pad_to_multiple_of):
            yield "`tokenizer` changes the embeddings"
    for adapter in inputs.distinct_adapters:
        for module, change in adapter.changes.items():
            if change.magnitude is not None:
                yield f"{adapter.name} is a DoRA, which rescales the base's weights"
            elif change.bias is not None or len(change.shape) < 2:
                yield f"{adapter.name} changes a bias or a norm, in {module}"
        if adapter.token_rows:
            yield f"{adapter.name} replaces rows of the base's embedding"
        if adapter.settings.get("ensure_weight_tying"):
            yield f"{adapter.name} follows the ties of the base's weights"


def needs_of_layout(adapters: Sequence[Adapter], recipes: Sequence[Recipe]) -> Iterator[str]:
    """Why the adapters do not tell enough of the base, or of what it would give the result."""
    modules = [module for adapter in adapters for module in adapter.changes]
    unclear = [x for x in modules if re.search(r"_\d+_", x) and "." not in x and not _in_block(x)]
    experts = [module for module in modules if module.endswith("]")]
    for recipe in recipes:
        entries = list(entries_of(recipe))
        if any("model" in entry.values for entry in entries):
            yield "`trim: model` counts all the base's weights"
        is_by_layer = recipe.slices or any(len(entry.values) > 1 for entry in entries)
        if is_by_layer and not any(map(_shows_depth, adapters)):
            yield "the adapters leave out layers, so they do not show how many the base has"
        if unclear and (is_by_layer or any("." in (entry.filter or "") for entry in entries)):
            yield f"only the base tells where the name {unclear[0]} has its dots"
        if experts and not is_linear(recipe):
            yield f"{recipe.merge_method} depends on how the base stores its experts"
    first, *others = adapters
    for other in others:
        if _whole_shapes(first) != _whole_shapes(other):
            yield f"{first.name} and {other.name} do not hold the same tensors in full"
        versions = {adapter.settings.get("peft_version") for adapter in (first, other)}
        if len(versions) > 1 and _has_square_experts(other):
            yield "versions of peft differ in how they store the factors of square experts"
        if _labels(first) != _labels(other):
            yield f"{first.name} and {other.name} have different labels"
    if first.whole and not all(map(is_linear, recipes)):
        yield f"{first.name} holds {next(iter(first.whole))} in full, and not as a change"
    takes_base = any(METHODS[recipe.merge_method].base is not Base.ORDINARY for recipe in recipes)
    if takes_base and any(map(TASK_HEAD.fullmatch, first.whole)):
        yield f"the head of {first.name} may or may not replace one of the base's"
    if not _share_a_tokenizer(adapters):
        yield "the adapters have different tokenizers"


def _has_square_experts(adapter: Adapter) -> bool:
    shapes = [change.shape for module, change in adapter.changes.items() if module.endswith("]")]
    return bool(shapes) and all(shape[0] == shape[1] for shape in shapes)


def _in_block(module: str) -> bool:
    block = block_of(f"{module}.weight")
    return block is not None and bool(block.stack)


def _shows_depth(adapter: Adapter) -> bool:
    """Whether its last layer is the base's last."""
    numbers: dict[str, set[int]] = {}
    for module in adapter.changes:
        if (block := block_of(f"{module}.weight")) and block.stack in ("double", "single"):
            numbers.setdefault(block.stack, set()).add(block.number)
    if any(len(found) <= max(found) for found in numbers.values()):
        return False
    if adapter.dialect != "peft":  # MLX trains the last layers, and the others train all
        return True
    targets = str(adapter.settings.get("target_modules"))
    return not is_limited(adapter) and not re.search(r"\b\d+\\*\.|\[\d|\(\d", targets)


def is_limited(adapter: Adapter) -> bool:
    """Whether its config takes back some of the modules that it targets."""
    settings = adapter.settings
    return settings.get("layers_to_transform") is not None or bool(settings.get("exclude_modules"))


def _whole_shapes(adapter: Adapter) -> list[dict[str, tuple[int, ...]]]:
    groups = adapter.overwritten, adapter.copies
    return [{name: x.shape for name, x in group.items()} for group in groups]


def _labels(adapter: Adapter) -> object:
    return (adapter.stored.config or {}).get("id2label")


def _share_a_tokenizer(adapters: Sequence[Adapter]) -> bool:
    """Those that have none use the base's, and could not have added tokens to it."""
    own = [x.stored.files for x in adapters if vocabulary_files(x.stored.files)]
    return all(
        same_bytes(files[name], own[0].get(name))
        for files in own[1:]
        for name in vocabulary_files(files)
    )
