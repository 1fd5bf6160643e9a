"""Keeping a config true when layers are repeated, dropped or moved."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from weightsmith.errors import InputError
from weightsmith.merging.architecture.layers import Stack, in_layer, section
from weightsmith.merging.architecture.model import Model
from weightsmith.merging.architecture.roles import is_derived
from weightsmith.weights.formats.side_files import Json

Origins = Sequence[tuple[Model, int]]  # for each output layer, a layer that it was made from

_LAYER_NUMBERS = re.compile(
    r"(mlp_only|cross_attention|moe|dense|full_attention)_layers|\w*layer_(ids|idx|indices)"
    r"|\w*_(idxs|indexes)"
)
_LIKELY_PER_LAYER = re.compile(r"layer|type|pattern|block|heads|intermediate|window|experts")
# Keys that make every n-th layer special, and the list that overrides each.
_PERIODS = {
    "attn_layer_period": "",
    "expert_layer_period": "",
    "decoder_sparse_step": "",
    "encoder_sparse_step": "",
    "moe_layer_freq": "",
    "interleave_moe_layer_step": "moe_layers",
    "no_rope_layer_interval": "no_rope_layers",
    "global_attn_every_n_layers": "layer_types",
}


def belongs_to_first_layer(rest: str) -> bool:
    """T5 keeps the position bias of a whole stack in its first block."""
    return "relative_attention_bias" in rest


def restack(config: Json, donor: Model, stack: Stack, origins: Origins) -> None:
    """Update the layer count, and all that the config says layer by layer."""
    if len(origins) != stack.depth and not stack.counts:
        raise InputError(
            f"The depth of {stack.prefix}* changes from {stack.depth} to {len(origins)}, but no "
            f"key in the config of {donor.name} gives that depth, so the result would not load. "
            "Keep the number of layers."
        )
    moved = [number for _, number in origins] != list(range(stack.depth))
    if config.get("is_encoder_decoder") and "num_layers" in config and moved:
        config["num_decoder_layers"] = config.get("num_decoder_layers") or config["num_layers"]
    described = False
    for name in dict.fromkeys(name for name, _ in stack.counts):
        described |= _relist(section(config, name), name, stack, origins, moved)
    for name, key in stack.counts:
        section(config, name)[key] = len(origins)
    if not described:
        _check_kinds(donor, stack, origins)


def _relist(values: Json, name: str, stack: Stack, origins: Origins, moved: bool) -> bool:
    """Rewrite one config's per-layer entries. Say if they describe the kinds of the layers."""
    own = {model: _explicit(section(model.config, name), model, stack) for model, _ in origins}
    described = False
    for key, value in (_explicit(values, None, stack) if moved else dict(values)).items():
        theirs = [(own[model].get(key), number) for model, number in origins]
        if _LAYER_NUMBERS.fullmatch(key) and isinstance(value, list):
            lists: list[tuple[Any, int]] = [
                (x if isinstance(x, list) else value, n) for x, n in theirs
            ]
            values[key] = [i for i, (numbers, number) in enumerate(lists) if number in numbers]
        elif _is_per_layer(key, value, stack.depth):
            lists = [(x if type(x) is type(value) else value, number) for x, number in theirs]
            entries = [each[min(number, len(each) - 1)] for each, number in lists if each]
            values[key] = "".join(entries) if isinstance(value, str) else entries
        elif key == "first_k_dense_replace" and type(value) is int:
            dense = [number < value for _, number in origins]
            if dense != sorted(dense, reverse=True):
                raise InputError(
                    f"The config can only put dense layers first ({key} is {value}), but these "
                    "slices put one after a mixture-of-experts layer. Change the ranges."
                )
            values[key] = sum(dense)
        elif key in _PERIODS and type(value) is int and value > 1 and not values.get(_PERIODS[key]):
            if any(number % value != i % value for i, (_, number) in enumerate(origins)):
                raise InputError(
                    f"The kinds of the layers repeat every {value} ({key}), and these slices break "
                    f"that pattern. Cut at multiples of {value}."
                )
        else:
            continue
        described = True
    if "attention_types" in values and isinstance(values.get("attention_layers"), list) and moved:
        values["attention_types"] = [[values["attention_layers"], 1]]
    return described


def _is_per_layer(key: str, value: Any, depth: int) -> bool:
    if isinstance(value, str):
        return len(value) == depth and key.endswith("pattern")
    if not isinstance(value, list) or len(value) != depth or re.search("token|architectures", key):
        return False
    # In a shallow model, any list may have that length by chance.
    return key != "attention_types" and (depth >= 6 or _LIKELY_PER_LAYER.search(key) is not None)


def _explicit(values: Json, model: Model | None, stack: Stack) -> Json:
    """The config with the `layer_types` that older ones only imply."""
    depth = model.stacks.get(stack.prefix, stack).depth if model else stack.depth
    period = values.get("sliding_window_pattern") or values.get("full_attention_interval")
    period = period or {"gemma2": 2, "gemma3_text": 6}.get(str(values.get("model_type")))
    if values.get("layer_types"):
        return dict(values)
    if type(period) is int:
        other = "linear_attention" if "full_attention_interval" in values else "sliding_attention"
        types = [other if (i + 1) % period else "full_attention" for i in range(depth)]
    elif values.get("use_sliding_window") and type(full := values.get("max_window_layers")) is int:
        types = ["full_attention" if i < full else "sliding_attention" for i in range(depth)]
    else:
        return dict(values)
    return {**values, "layer_types": types}


def _check_kinds(donor: Model, stack: Stack, origins: Origins) -> None:
    """With nothing in the config to say otherwise, a layer's kind follows from its place."""
    kinds = {model: _kinds(model, stack) for model in {donor, *(model for model, _ in origins)}}
    for place, (model, number) in enumerate(origins):
        expected = kinds[donor].get(min(place, stack.depth - 1), set())
        if odd := kinds[model].get(number, set()) ^ expected:
            raise InputError(
                f"Layer {number} of {model.name} would become layer {place}, but the config of "
                f"{donor.name} describes another kind of layer there: they differ in "
                f"{min(odd)[0]}. Choose ranges that keep each kind of layer in its place."
            )


def _kinds(model: Model, stack: Stack) -> dict[int, set[tuple[str, tuple[int, ...]]]]:
    kinds: dict[int, set[tuple[str, tuple[int, ...]]]] = {}
    for name, tensor in model.tensors.items():
        place = in_layer(name)
        if place and place.stack == stack.prefix and not is_derived(name):
            shared = belongs_to_first_layer(place.rest)
            kinds.setdefault(place.number, set()).update(
                [] if shared else [(place.rest, tensor.shape)]
            )
    return kinds
