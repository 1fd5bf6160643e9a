"""The settings of a config that change what the same weights compute, each in one spelling."""

from __future__ import annotations

import copy
import json
import math
import re
from functools import cache
from pathlib import Path
from typing import Any

from weightsmith.weights.io.formats.side_files import Json, section

_DEFAULTS_FILE = Path(__file__).with_name("config_defaults.json")
_KINDS = {
    "positions": r"(\w+_)?rope(_\w+)?|\w*rotary_\w+|\w*alibi\w*|position_embeddings?_type"
    r"|positional_encoding_\w+|relative_attention(_max_distance)?|pos_att_type"
    r"|max_relative_positions|position_biased_input|use_(dynamic_ntk|logn_attn)",
    "activations": r"(\w+_)?(act|activation)(_(fn|func|function))?|swiglu_\w+|leaky_relu_slope",
    "norms": r"\w*norm_eps\w*|norm(alization)?_type|feat_extract_norm|(pre|post)_?norm|norm_after"
    r"|\w*normalize_before|do_(stable_)?layer_norm(_before)?|use_qk_norm|qk_layer_?norm"
    r"|apply_residual_connection_post_layernorm|use_parallel_residual|parallel_attn|num_groups",
    "attention": r"(use_)?sliding_window(_pattern)?|max_window_layers|layer_types|window_size"
    r"|attention_(window|chunk_size|type)|local_attention|global_attn_every_n_layers"
    r"|use_bidirectional_attention|is_(causal|decoder)|clip_qkv|\w*soft_?cap(ping)?",
    "multipliers": r"\w*_multipliers?|logit_scale|logits_scaling|query_pre_attn_scalar"
    r"|scale_(emb|embedding|depth|attn_weights|attn_by_inverse_layer_idx)|dim_model_base",
    "experts": r"num_experts_per_tok(en)?|num_selected_experts|moe_(top_?)?k|top_k_experts"
    r"|norm_topk_prob|\w*route[dr]_scaling_factor|scoring_func|topk_(group|method)|n_group",
    "pooling": r"pool(ing|er)_type|pooling|global_pool|use_mean_pooling"
    r"|vision_feature_(layer|select_strategy)",
}
_BEHAVIOUR = re.compile("|".join(_KINDS.values()))
_DERIVED = ("dense_act_fn", "is_gated_act", "qk_rope_head_dim")  # from keys that are compared
_LENGTH = "max_position_embeddings"
_OF_HEADS = re.compile(r"classifier_(pooling|activation)|summary_(type|activation)")
OLD_KEYS = {
    "global_rope_theta": "rope_theta",
    "local_rope_theta": "rope_local_base_freq",
    "rotary_emb_base": "rope_theta",
    "rotary_pct": "partial_rotary_factor",
    "_sliding_window_pattern": "sliding_window_pattern",
}
_SYNONYMS = {
    "swish": "silu",
    "gelu_python": "gelu",
    "su": "longrope",
    # These four are one formula, the approximation of GELU by tanh.
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_accurate"], "gelu_pytorch_tanh"),
}
_UNSCALED = (None, "default", "mrope", "axial")  # values of rope_type that the architecture implies
# For these, null turns the feature off. For any other key it asks for the default.
_SWITCHES = re.compile(r"sliding_window|attention_chunk_size|clip_qkv|\w*soft_?cap(ping)?")
# What an absent key means in any architecture that has no default of its own.
_USUAL: Json = {
    "rope_theta": 10_000,
    "rope_type": "default",
    "partial_rotary_factor": 1,
    "position_embedding_type": "absolute",
    "beta_fast": 32,
    "beta_slow": 1,
    "is_causal": True,
    "is_decoder": False,
}


def is_behaviour(key: str) -> bool:
    if key in _DERIVED or is_of_head(key):
        return False
    return bool(_BEHAVIOUR.fullmatch(OLD_KEYS.get(key, key)))


def is_of_head(key: str) -> bool:
    return bool(_OF_HEADS.fullmatch(key))


def is_language_part(config: Json, whole: Json) -> bool:
    """Whether it describes just the language model of a multimodal model's config."""
    kind = section(whole, "text_config").get("model_type")
    if not kind or kind == whole.get("model_type") or kind != config.get("model_type"):
        return False
    return not section(config, "text_config") and not section(config, "vision_config")


def comparable(a: Json, b: Json) -> tuple[Json, Json]:
    """Two configs, of which only the language models count if one of them is no more than that."""
    if is_language_part(a, b):
        return a, section(b, "text_config")
    if is_language_part(b, a):
        return section(a, "text_config"), b
    return a, b


def behaviour_of(config: Json) -> Json:
    """Those that it states, and the defaults of the rest. Nested keys are joined by dots."""
    return _completed(config, {})


def _completed(config: Json, inherited: Json) -> Json:
    defaults = _defaults().get(str(config.get("model_type")), inherited)
    if not section(config, "text_config"):  # its settings are at the top, then
        defaults = {key.removeprefix("text_config."): value for key, value in defaults.items()}
    # A nested config that is present gets its defaults below, by its own `model_type`.
    values = {k: x for k, x in defaults.items() if not section(config, k.partition(".")[0])}
    values |= stated(config)
    values[_LENGTH] = config.get(_LENGTH)
    if config.get("model_type") == "gemma" and values.get("hidden_act") == "gelu":
        values["hidden_act"] = "gelu_pytorch_tanh"  # as transformers reads Gemma's first configs
    if values.pop("use_sliding_window", True) is False:
        values["sliding_window"] = None
    elif config.get("use_sliding_window") and "sliding_window" not in config:
        values.pop("sliding_window", None)  # the stored default is that of a window that is off
    if values.get("sliding_window", True) is None:
        values.pop("max_window_layers", None)
    for key, nested in config.items():
        if isinstance(nested, dict) and not is_behaviour(key) and not _is_bookkeeping(key):
            own = {
                name.removeprefix(f"{key}."): value
                for name, value in defaults.items()
                if name.startswith(f"{key}.")
            }
            values |= {f"{key}.{name}": x for name, x in _completed(nested, own).items()}
    return values


def _is_bookkeeping(key: str) -> bool:
    return key in ("id2label", "label2id", "task_specific_params", "quantization_config")


def stated(config: Json) -> Json:
    """The settings that this level of a config gives itself."""
    values = {}
    for key, value in config.items():
        if isinstance(value, dict) or not (is_behaviour(key) or is_of_head(key)):
            continue
        if value is not None or _SWITCHES.fullmatch(key):
            values[OLD_KEYS.get(key, key)] = value
    # transformers 5 gathers in `rope_parameters` what 4 kept at the top and in `rope_scaling`.
    for key in "rope_parameters", "rope_scaling":
        if rope := section(config, key):
            values |= rope_settings(rope)
    return values


def rope_settings(rope: Json) -> Json:
    """A block of RoPE settings, as keys that stand beside the others."""
    if full := section(rope, "full_attention"):
        local = section(rope, "sliding_attention").get("rope_theta")
        rope = {**full, "rope_local_base_freq": local}
    values = {key: value for key, value in rope.items() if value is not None}
    kind = values.pop("type", None)
    kind = values.get("rope_type", kind)
    if kind in _UNSCALED or (kind == "linear" and values.get("factor") == 1):
        kind = "default"
        values.pop("factor", None)
    return values | {"rope_type": kind}


@cache
def _defaults() -> dict[str, Json]:
    """By `model_type`. They are stored, as importing transformers takes longer than many merges."""
    table: dict[str, Json] = json.loads(_DEFAULTS_FILE.read_bytes())
    return table


def differing(ours: Json, theirs: Json) -> dict[str, tuple[Any, Any]]:
    """Of two results of `behaviour_of`. A key whose default is not known cannot be compared."""
    found = {}
    for key in {**ours, **theirs}:
        leaf = key.rpartition(".")[2]
        is_known = (key in ours and key in theirs) or leaf in _USUAL
        if leaf == _LENGTH or not is_known:
            continue
        if leaf == "sliding_window" and _sees_all(ours, key) and _sees_all(theirs, key):
            continue
        pair = ours.get(key, _USUAL.get(leaf)), theirs.get(key, _USUAL.get(leaf))
        if not _agree(*pair):
            found[key] = pair
    return found


def _sees_all(values: Json, key: str) -> bool:
    """A window as long as the context is no window."""
    window, length = values[key], values.get(key.replace("sliding_window", _LENGTH))
    if isinstance(window, int) and isinstance(length, int):
        return window >= length
    return window is None


def _agree(ours: Any, theirs: Any) -> bool:
    if isinstance(theirs, list) and not isinstance(ours, list):
        ours, theirs = theirs, ours
    # Configs are rewritten so: DeBERTa's "p2c|c2p" as a list, and one window as one for each layer.
    if isinstance(ours, list) and isinstance(theirs, str):
        return sorted(map(str, ours)) == sorted(theirs.split("|"))
    if isinstance(ours, list) and isinstance(theirs, int):
        return all(entry == theirs for entry in ours)
    if isinstance(ours, list) and isinstance(theirs, list):
        # Lists of other lengths belong to models of other depths, and move with their layers.
        return len(ours) != len(theirs) or all(map(_agree, ours, theirs))
    if isinstance(ours, str) and isinstance(theirs, str):
        return _SYNONYMS.get(ours, ours) == _SYNONYMS.get(theirs, theirs)
    if isinstance(ours, int | float) and isinstance(theirs, int | float):
        return math.isclose(ours, theirs, rel_tol=1e-6)  # some writers round to float32
    return bool(ours == theirs)


def take_behaviour(config: Json, source: Json) -> None:
    """Give a config the source's settings, with the context length that its RoPE is meant for."""
    config, source = comparable(config, source)
    for key in {**config, **source}:
        ours, theirs = config.get(key), source.get(key)
        if isinstance(ours, list) and isinstance(theirs, list) and len(ours) != len(theirs):
            continue
        if is_behaviour(key) or is_of_head(key) or key.endswith(_LENGTH):
            config.pop(key, None)
            if key in source:
                config[key] = copy.deepcopy(theirs)
        elif isinstance(ours, dict) and isinstance(theirs, dict) and not _is_bookkeeping(key):
            take_behaviour(ours, theirs)
        elif isinstance(ours, dict) and key == "text_config":
            # transformers 4 kept the language model's settings of Qwen-VL at the top.
            take_behaviour(ours, source)
    if "text_config" not in config and (text := section(source, "text_config")):
        take_behaviour(config, text)
