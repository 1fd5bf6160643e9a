"""Where the inputs' configs differ, and how much that matters."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from weightsmith.errors import listing
from weightsmith.merging.architecture.layers import section
from weightsmith.merging.architecture.model import Model
from weightsmith.merging.findings import Findings
from weightsmith.weights.formats.side_files import Json

_BOOKKEEPING = re.compile(r"_.*|transformers_version|(torch_)?dtype|label2id|use_cache")
# Tensors of equal shape mean other things if one of these differs.
_MEANING = re.compile(
    r"model_type|(num|n)_(attention_|key_value_|kv_)?heads?|(en|de)coder_attention_heads"
    r"|head_dim|d_kv|feed_forward_proj"
)
_SIZES = re.compile(
    r"(hidden|intermediate)_size|d_model|d_ff|n_embd|dim|num_(local_)?experts"
    r"|(num|n)_(hidden_|decoder_)?layers?"
)
# The weights were trained to work with these, and the result gets only one value.
_BEHAVIOUR = re.compile(
    r"rope_\w+|hidden_act\w*|activation(_function)?|\w*norm_eps\w*|sliding_window|\w*softcapping"
    r"|num_experts_per_tok|position_embedding_type|partial_rotary_factor|factor|layer_types"
)
_DEFAULTS: dict[str, Json] = {"t5": {"feed_forward_proj": "relu"}}  # older configs leave it out
# transformers 5 gathers in `rope_parameters` what 4 kept under these keys and in `rope_scaling`.
_OLD_KEYS = {"global_rope_theta": "rope_theta", "local_rope_theta": "rope_local_base_freq"}
_UNSCALED = ("default", "mrope", "axial")  # values of rope_type that the architecture implies


def flattened(config: Json, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each setting, under one key whichever version of transformers wrote it."""
    for key, value in config.items():
        if _BOOKKEEPING.fullmatch(key):
            continue
        if isinstance(value, dict) and key in ("rope_parameters", "rope_scaling"):
            yield from flattened(_rope_settings(value), prefix)
        elif isinstance(value, dict) and key != "id2label":
            yield from flattened(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + _OLD_KEYS.get(key, key), value


def _rope_settings(rope: Json) -> Json:
    if full := section(rope, "full_attention"):
        local = section(rope, "sliding_attention").get("rope_theta")
        rope = {**full, "rope_local_base_freq": local}
    kind = rope.get("rope_type", rope.get("type"))
    return {**rope, "type": None, "rope_type": None if kind in _UNSCALED else kind}


def differences(models: Sequence[Model]) -> dict[str, dict[Model, Any]]:
    """The keys on which the models that have a config disagree. An absent key is None."""
    return _differing({model: model.config for model in models if model.config})


def _differing(configs: Mapping[Model, Json]) -> dict[str, dict[Model, Any]]:
    flat = {
        model: _DEFAULTS.get(str(config.get("model_type")), {}) | dict(flattened(config))
        for model, config in configs.items()
    }
    keys = dict.fromkeys(key for values in flat.values() for key in values)
    table = {key: {model: values.get(key) for model, values in flat.items()} for key in keys}
    return {key: row for key, row in table.items() if len({*map(shown, row.values())}) > 1}


def shown(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "unset" if value is None else json.dumps(value, ensure_ascii=False, sort_keys=True)


def _matters_if_unset(key: str, value: object, *models: Model) -> bool:
    if key == "sliding_window":
        return all(key in m.config and m.config.get("use_sliding_window", True) for m in models)
    return key in ("rope_type", "factor") or (key == "rope_theta" and value != 10_000)


class Clashes(NamedTuple):
    """Descriptions of the settings in which two configs differ, by how much that matters."""

    meaning: list[str]
    sizes: list[str]
    behaviour: list[str]


def clashes(a: Model, b: Model) -> Clashes:
    found, configs = Clashes([], [], []), {model: model.config for model in (a, b) if model.config}
    if not all(section(config, "text_config") for config in configs.values()):
        # transformers 4 kept the language model's settings of Qwen-VL at the top.
        configs = {
            model: section(config, "text_config") | config | {"text_config": None}
            for model, config in configs.items()
        }
    for key, row in _differing(configs).items():
        ours, theirs, leaf = row[a], row[b], key.rpartition(".")[2]
        text = f"{key} is {shown(ours):.40} and {shown(theirs):.40}"
        if ours is None or theirs is None:
            if _matters_if_unset(leaf, ours or theirs, a, b):
                found.behaviour.append(text)
        elif leaf == "model_type" != key and _tower(ours) == _tower(theirs):
            continue  # transformers 5 renamed those of vision towers
        elif _MEANING.fullmatch(leaf):
            found.meaning.append(text)
        elif _SIZES.fullmatch(leaf):
            found.sizes.append(text)
        elif _BEHAVIOUR.fullmatch(leaf) and not _are_of_other_depths(ours, theirs):
            found.behaviour.append(text)
    return found


def _tower(model_type: object) -> str:
    return shown(model_type).replace("_vision", "")


def _are_of_other_depths(ours: object, theirs: object) -> bool:
    return isinstance(ours, list) and isinstance(theirs, list) and len(ours) != len(theirs)


def check_configs(
    models: Sequence[Model], donor: Model, allow_crimes: bool, findings: Findings
) -> bool:
    """Say whether the models are of one architecture, as far as their configs tell."""
    alike = True
    for model in (model for model in models if model.config != donor.config):
        meaning, sizes, behaviour = clashes(donor, model)
        both = f"{donor.name} and {model.name}"
        if meaning and not allow_crimes:
            alike = False
            advice = "" if sizes else " To merge them all the same, pass --allow-crimes."
            findings.fault(
                f"{both} have different architectures: {listing(meaning + sizes, 8)}. Only models "
                f"fine-tuned from one base can be merged.{advice}"
            )
        elif meaning or behaviour:
            findings.doubt(
                f"The configs of {both} differ: {listing(meaning + behaviour)}. The result has "
                f"those of {donor.name}."
            )
    return alike
