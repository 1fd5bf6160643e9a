"""A base with an adapter, as one lazy checkpoint that computes what peft's wrapped model does."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

from weightsmith.diagnostics.errors import InputError, Problems, WeightsmithNote, listing, warn
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.comparing import equal
from weightsmith.weights.engine.expressions import Deferred
from weightsmith.weights.engine.steps import typed
from weightsmith.weights.interop.adapters.adapter import Adapter
from weightsmith.weights.interop.adapters.lora import (
    Slot,
    adapted_bias,
    adapted_in_parts,
    adapted_weight,
    with_token_rows,
)
from weightsmith.weights.interop.adapters.names import conv1d_weights, find_names
from weightsmith.weights.interop.adapters.placing import placed_on
from weightsmith.weights.interop.adapters.reshaping import with_task_head, with_vocabulary
from weightsmith.weights.interop.adapters.side_files import with_side_files
from weightsmith.weights.io.formats.side_files import with_setting
from weightsmith.weights.roles import (
    is_head_weight,
    is_token_embedding,
    ties_embeddings,
    token_embedding,
)
from weightsmith.weights.tensor.dtypes import DType
from weightsmith.weights.tensor.lazy import LazyTensor

Tensors = dict[str, LazyTensor]


def apply_adapter(base: Checkpoint, adapter: Adapter) -> Checkpoint:
    try:
        placed, slots = placed_on(base, adapter)
        model = _adapted(with_task_head(base, placed), placed, slots, base.dtype)
        model = with_side_files(with_vocabulary(model, base, adapter), adapter)
    except InputError as error:
        applied = adapter.name
        if adapter.extra_files:
            applied += f" with its {listing(adapter.extra_files)}"
        where = f"Cannot apply {applied} to {base.name}"
        raise InputError(*(f"{where}: {problem}" for problem in error.problems[:5])) from error
    locations = base.locations + adapter.stored.locations
    if len(base.locations) != 1:
        locations = ()  # a recipe can name one base with one adapter, and nothing deeper
    return replace(
        model,
        name=f"{base.name}+{adapter.name}",
        locations=locations,
        record=None,
        under=base,
        head=adapter.stored.head or base.head,
        inputs=base.inputs | adapter.stored.inputs,
    )


def _adapted(
    base: Checkpoint, adapter: Adapter, slots: Mapping[str, Slot], dtype: DType | None
) -> Checkpoint:
    """`slots` has the modules that are only a part of one of the base's tensors."""
    in_parts = {f"{module}.weight" for module in slots}
    names = [name for name in adapter.tensor_names if name not in in_parts]
    start = _with_implied_ties(base, names)
    found = _placed(names, start)
    tensors, problems = dict(start), Problems()
    for saved in adapter.overwritten, adapter.copies:
        for name, tensor in saved.items():
            with problems.collecting():
                tensors[found[name]] = _replacement(found[name], start[found[name]], tensor, dtype)
        if saved is adapter.overwritten or adapter.settings.get("ensure_weight_tying"):
            _follow_ties(tensors, start, {found[name] for name in saved})
    _tie_again(tensors, start)
    _replace_token_rows(tensors, adapter, found)
    before, transposed = dict(tensors), conv1d_weights(start)
    # peft overrules the flag by the layer's class, which is known only for transformers' own.
    config = base.config or {}
    unknown = "model_type" not in config or "auto_map" in config
    flagged = unknown and not transposed and bool(adapter.settings.get("fan_in_fan_out"))
    by_tensor: dict[str, dict[str, Slot]] = {}
    for module, change in adapter.changes.items():
        if module in slots:
            by_tensor.setdefault(slots[module].name, {})[module] = slots[module]
            continue
        name = found[f"{module}.weight"]
        with problems.collecting():
            conv1d = name in transposed or (flagged and not is_head_weight(name))
            tensors[name] = adapted_weight(before[name], change, module, conv1d)
            if change.bias is not None:
                bias = f"{name[:-6]}bias"
                tensors[bias] = adapted_bias(before.get(bias), change.bias, change.scale)
    for name, own in by_tensor.items():
        with problems.collecting():
            tensors[name] = adapted_in_parts(tensors[name], own, adapter.changes)
    problems.raise_any()
    _tie_shared_factors(tensors, before, adapter, found)
    return _settled(base, start, tensors, adapter)


def _replace_token_rows(tensors: Tensors, adapter: Adapter, found: dict[str, str]) -> None:
    """A tied head follows its embedding, unless it has rows of its own."""
    before = dict(tensors)
    names = {found[f"{module}.weight"]: rows for module, rows in adapter.token_rows.items()}
    for name, rows in names.items():
        tensors[name] = with_token_rows(before[name], rows, name)
    _follow_ties(tensors, before, set(filter(is_token_embedding, names)), kept=names)


def _with_implied_ties(base: Checkpoint, names: list[str]) -> Tensors:
    """The base's tensors, with the names that its files leave out because they are tied."""
    tensors, embedding = dict(base), token_embedding(base)
    if embedding is None:
        return tensors
    found, tied = find_names(names, base), ties_embeddings(base.config)
    for name in names:
        if name in found:
            continue
        if tied and is_head_weight(name):
            if embedding.startswith("language_model.") and name.startswith("lm_head."):
                name = f"language_model.{name}"
            tensors[name] = base[embedding]
        elif embedding.endswith("shared.weight") and is_token_embedding(name):
            tensors[name] = base[embedding]
        elif name.endswith(".decoder.bias") and (owner := name.replace(".decoder.", ".")) in base:
            tensors[name] = base[owner]
    architectures = str((base.config or {}).get("architectures"))
    predicts = any(kind in architectures for kind in ("LM", "ConditionalGeneration"))
    if tied and predicts and not any(map(is_head_weight, tensors)):
        tensors[_head_name(base, embedding)] = base[embedding]
    return tensors


def _head_name(base: Checkpoint, embedding: str) -> str:
    for bias, head in [
        ("cls.predictions.bias", "cls.predictions.decoder"),
        ("lm_head.dense.bias", "lm_head.decoder"),
        ("predictions.bias", "predictions.decoder"),
        ("vocab_projector.bias", "vocab_projector"),
    ]:
        if bias in base:
            return f"{head}.weight"
    if embedding.endswith("embed_in.weight"):
        return "embed_out.weight"
    if embedding.startswith("language_model."):
        return "language_model.lm_head.weight"
    return "lm_head.weight"


def _placed(names: list[str], tensors: Tensors) -> dict[str, str]:
    found = find_names(names, tensors)
    uses = Counter(found.values())
    if lost := [name for name in names if name not in found or uses[found[name]] > 1]:
        raise InputError(
            f"The base has no place for {listing(lost, 3)}. Use the base that the adapter was "
            "trained on. If this is it, merge the two in the program that trained the adapter."
        )
    return found


def _replacement(name: str, old: LazyTensor, new: LazyTensor, dtype: DType | None) -> LazyTensor:
    matrix = re.sub(r"\.bias$", ".weight", name)
    per_token = is_token_embedding(matrix) or is_head_weight(matrix)
    resized = (per_token or name.endswith("predictions.bias")) and new.ndim == old.ndim
    if new.shape != old.shape and not (resized and new.shape[1:] == old.shape[1:]):
        raise InputError(
            f"It holds {name} with shape {list(new.shape)}, but the base's is {list(old.shape)}. "
            "Use the base that the adapter was trained on."
        )
    if new.dtype.is_float != old.dtype.is_float or new.dtype.is_fp8:
        raise InputError(
            f"It holds {name} as {new.dtype}, but the base's is {old.dtype}. Quantised tensors in "
            "an adapter are not implemented."
        )
    if not new.dtype.is_float:
        return new
    if old is new and dtype:  # a new head takes the type of the model that it joins
        return typed(new, dtype)
    return typed(new, old.dtype)


def _follow_ties(
    tensors: Tensors, start: Tensors, written: set[str], kept: Collection[str] = ()
) -> None:
    latest = {start[name]: tensors[name] for name in sorted(written)}
    for name, old in start.items():
        if old in latest and name not in written and name not in kept:
            tensors[name] = latest[old]


def _tie_again(tensors: Tensors, start: Tensors) -> None:
    """An adapter's file holds a tied tensor once under each of its names."""
    for name, owner in Checkpoint(start).ties.items():
        if tensors[name] is not tensors[owner] and equal(tensors[name], tensors[owner]):
            tensors[name] = tensors[owner]


def _tie_shared_factors(
    tensors: Tensors, before: Tensors, adapter: Adapter, found: dict[str, str]
) -> None:
    """With ensure_weight_tying, the head's factors are the embedding's, transposed."""
    if not adapter.settings.get("ensure_weight_tying") or adapter.settings.get("use_dora"):
        return
    scales = {
        found[name]: change.scale
        for module, change in adapter.changes.items()
        if (name := f"{module}.weight") in found
    }
    embedding = token_embedding(scales)
    for name in filter(is_head_weight, before):
        tied = embedding is not None and before[name] is before[embedding]
        if embedding and tied and scales.get(name, scales[embedding]) == scales[embedding]:
            tensors[name] = tensors[embedding]


def _settled(base: Checkpoint, start: Tensors, tensors: Tensors, adapter: Adapter) -> Checkpoint:
    """Leave out the names that are still tied, or make the config say that they no longer are."""
    ties, config = Checkpoint(start).ties, base.config
    embedding = token_embedding(start)
    twins = [name for name in start if embedding and start[name] is start[embedding]]
    parted = [name for name in twins if embedding and tensors[name] is not tensors[embedding]]
    if config and parted:
        if config.get("is_encoder_decoder"):  # there the setting changes more than the head
            raise InputError(
                f"It changes {embedding} and {parted[0]} in different ways, but an encoder-decoder "
                "keeps them tied, so no checkpoint computes the same. Keep it as an adapter."
            )
        config = with_setting(config, "tie_word_embeddings", False)
        warn(
            f"{adapter.name} changes {embedding} and {parted[0]} in different ways, so they are "
            "no longer tied, and the config says so.",
            WeightsmithNote,
        )
        for name in [name for name in parted if name.endswith(".decoder.weight")]:
            if (bias := tensors.get(name.replace(".decoder.weight", ".bias"))) is not None:
                tensors[f"{name[:-6]}bias"] = _twin(tensors.get(f"{name[:-6]}bias", bias))
    for name, owner in ties.items():
        if name not in base and tensors[name] is tensors[owner]:
            del tensors[name]
    return replace(base, tensors=tensors, config=config)


def _twin(tensor: LazyTensor) -> LazyTensor:
    return Deferred(tensor.shape, tensor.dtype, [tensor], lambda: tensor)
