"""Keeping a config true when layers are repeated, dropped or moved."""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from weightsmith.diagnostics.errors import InputError
from weightsmith.merging.architecture.layers import Stack, in_layer
from weightsmith.merging.architecture.model import Model
from weightsmith.weights.io.formats.side_files import Json, section
from weightsmith.weights.roles import belongs_to_first_layer, is_derived
from weightsmith.weights.tensor.lazy import Shape

Origins = Sequence[tuple[Model, int]]  # for each output layer, a layer that it was made from
_Kind = frozenset[tuple[str, Shape]]

_LAYER_NUMBERS = re.compile(
    r"(mlp_only|cross_attention|moe|dense|full_attention)_layers|\w*layer_(ids|idx|indices)"
    r"|\w*_(idxs|indexes)"
)
_LIKELY_PER_LAYER = re.compile(
    r"layer|type|pattern|block|heads|intermediate|window|experts|limit|theta|rotary"
)
_LEADING_DENSE = ("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
_BOUND_TO_PLACES = (
    "hidden_size_per_layer_input",
    "num_kv_shared_layers",
    "kv_source_layers",
    "ple_layer_ids",
    "n_layers_per_attn_res_block",
    "n_recurrent_layers",
)
# Keys that make every n-th layer special, and the list that overrides each.
_PERIODS = {
    "attn_layer_period": "",
    "expert_layer_period": "",
    "decoder_sparse_step": "",
    "encoder_sparse_step": "",
    "moe_layer_freq": "",
    "moe_layer_interval": "",
    "interleave_moe_layer_step": "moe_layers",
    "no_rope_layer_interval": "no_rope_layers",
    "global_attn_every_n_layers": "layer_types",
}


def restack(config: Json, reference: Model, stack: Stack, origins: Origins) -> None:
    """Update the layer count, and all that the config says layer by layer."""
    moved = [number for _, number in origins] != list(range(stack.depth))
    if moved:
        _check_unbound(stack.settings_in(config))
    if len(origins) != stack.depth and not stack.counts:
        raise InputError(
            f"The depth of {stack.prefix}* changes from {stack.depth} to {len(origins)}, but no "
            f"key in the config of {reference.name} gives that depth, so the result would not "
            "load. Keep the number of layers."
        )
    if config.get("is_encoder_decoder") and "num_layers" in config and moved:
        config["num_decoder_layers"] = config.get("num_decoder_layers") or config["num_layers"]
    said: list[list[object]] = [[] for _ in range(stack.depth)]
    if moved:
        for name in dict.fromkeys(name for name, _ in stack.counts):
            for by_layer in _relist(section(config, name), name, stack, origins):
                for entries, entry in zip(said, by_layer, strict=True):
                    entries.append(entry)
    for name, key in stack.counts:
        values = section(config, name)
        if not isinstance(values.get(key), list | str):  # which is rewritten above
            values[key] = len(origins)
    _check_layers(reference, stack, origins, said)


def _check_unbound(values: Json) -> None:
    for key in _BOUND_TO_PLACES:
        if value := values.get(key):
            raise InputError(
                f"Other parts of this model depend on each layer's place ({key} is {value}), so "
                "its layers cannot be moved. Keep every layer at its own number."
            )


def _relist(values: Json, name: str, stack: Stack, origins: Origins) -> Iterator[Sequence[object]]:
    """Rewrite one config's per-layer entries, and yield what each said of the old layers."""
    own = {model: _explicit(section(model.config, name), model, stack) for model, _ in origins}
    old = range(stack.depth)
    for key, value in _explicit(values, None, stack).items():
        # For each new layer: this setting in the model that it comes from, and its old number.
        theirs: list[tuple[Any, int]] = []
        for model, number in origins:
            setting = own[model].get(key)
            if type(setting) is not type(value):
                setting = value
            theirs.append((setting, number))
        if _LAYER_NUMBERS.fullmatch(key) and isinstance(value, list):
            values[key] = [i for i, (numbers, number) in enumerate(theirs) if number in numbers]
            yield [number in value for number in old]
        elif _is_per_layer(key, value, stack.depth):
            entries = [each[min(number, len(each) - 1)] for each, number in theirs if each]
            values[key] = "".join(entries) if isinstance(value, str) else entries
            yield value
        elif key == "per_layer_config" and isinstance(value, dict):
            entries = [_override(overrides, number) for overrides, number in theirs]
            values[key] = {str(i): entry for i, entry in enumerate(entries) if entry}
            yield [_override(value, number) for number in old]
        elif key == "scale_depth" and isinstance(value, int | float):
            # MiniCPM divides this by the root of its depth, and each layer needs the old quotient.
            values[key] = value * math.sqrt(len(origins) / stack.depth)
        elif type(value) is not int or value < 1:
            continue
        elif key in _LEADING_DENSE:
            dense = [number < count for count, number in theirs]
            if dense != sorted(dense, reverse=True):
                raise InputError(
                    f"The config can only put dense layers first ({key} is {value}), but these "
                    "slices put one after a mixture-of-experts layer. Change the ranges."
                )
            values[key] = sum(dense)
            yield [number < value for number in old]
        elif key in _PERIODS and not values.get(_PERIODS[key]):
            if any(number % value != i % value for i, (_, number) in enumerate(origins)):
                raise InputError(
                    f"The kinds of the layers repeat every {value} ({key}), and these slices break "
                    f"that pattern. Cut at multiples of {value}."
                )
            yield [number % value for number in old]
        elif key.endswith("layer_end_index") and value == stack.depth - 1:
            values[key] = len(origins) - 1
    if "attention_types" in values and isinstance(values.get("attention_layers"), list):
        values["attention_types"] = [[values["attention_layers"], 1]]
    kinds = values.get("layer_types") or ["full_attention"]
    if str(values.get("model_type")).startswith("gemma4") and kinds[-1] != "full_attention":
        raise InputError(
            "transformers gives the last layer of Gemma 4 full attention, whatever the config "
            "says. End the last slice with such a layer."
        )


def _override(per_layer_config: Json, number: int) -> object:
    """Its keys are layer numbers, which may be padded with zeros."""
    for key, settings in per_layer_config.items():
        if key.isdecimal() and int(key) == number:
            return copy.copy(settings)
    return None


def _is_per_layer(key: str, value: Any, depth: int) -> bool:
    if isinstance(value, str):
        return len(value) == depth and key.endswith("pattern")
    if (
        not isinstance(value, list)
        or len(value) != depth
        or re.search("token|architectures|^mtp_", key)
    ):
        return False
    # In a shallow model, any list may have that length by chance.
    return key != "attention_types" and (depth >= 6 or _LIKELY_PER_LAYER.search(key) is not None)


def _explicit(values: Json, model: Model | None, stack: Stack) -> Json:
    """The config with the kind of each layer, which some only imply."""
    depth = stack.depth
    if model and stack.prefix in model.stacks:
        depth = model.stacks[stack.prefix].depth
    if values.get("model_type") == "recurrent_gemma" and values.get("block_types"):
        return {**values, "block_types": (values["block_types"] * depth)[:depth]}  # it repeats
    period = values.get("sliding_window_pattern") or values.get("full_attention_interval")
    period = period or {"gemma2": 2, "gemma3_text": 6}.get(str(values.get("model_type")))
    if values.get("layer_types"):
        return dict(values)
    other = "sliding_attention"
    if type(period) is int:
        are_full = [(i + 1) % period == 0 for i in range(depth)]
        if "full_attention_interval" in values:
            other = "linear_attention"
    elif values.get("use_sliding_window") and type(full := values.get("max_window_layers")) is int:
        are_full = [i < full for i in range(depth)]
    else:
        return dict(values)
    return {**values, "layer_types": ["full_attention" if x else other for x in are_full]}


def _check_layers(reference: Model, stack: Stack, origins: Origins, said: Sequence[object]) -> None:
    """Check that each layer is of the kind that the config will expect in its new place.

    `said` is what the reference's config says of each of its layers, which moves with them. Where
    that does not tell the kinds apart, a layer's kind can only follow from its place.
    """
    kinds = {model: _kinds(model, stack) for model in {reference, *(model for model, _ in origins)}}
    own = [kinds[reference].get(number, frozenset()) for number in range(stack.depth)]
    explained = len(set(zip(map(repr, said), own, strict=True))) == len(set(map(repr, said)))
    for place, (model, number) in enumerate(origins):
        kind = kinds[model].get(number, frozenset())
        expected = own[min(number if explained else place, stack.depth - 1)]
        if kind != expected and not (explained and number >= stack.depth and kind in own):
            rest, shape = min(kind - expected or expected - kind)
            raise InputError(
                f"Layer {number} of {model.name} would become layer {place}, but the config of "
                f"{reference.name} describes another layer there: only one of them has {rest} of "
                f"shape {list(shape)}. Stack models of one size, and keep each kind of layer in "
                "its place."
            )


def _kinds(model: Model, stack: Stack) -> dict[int, _Kind]:
    found: dict[int, set[tuple[str, Shape]]] = {}
    for name, tensor in model.tensors.items():
        place = in_layer(name)
        counts = not is_derived(name, tensor) and not belongs_to_first_layer(name)
        if place and place.stack == stack.prefix and counts:
            found.setdefault(place.number, set()).add((place.rest, tensor.shape))
    return {number: frozenset(kind) for number, kind in found.items()}
