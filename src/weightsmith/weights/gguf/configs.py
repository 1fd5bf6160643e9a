"""The config of a model that is read from GGUF."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from weightsmith.diagnostics.errors import InputError
from weightsmith.weights.gguf.container import Metadata, Value
from weightsmith.weights.gguf.families import FAMILIES, GgufFamily
from weightsmith.weights.gguf.rope import rope_config
from weightsmith.weights.gguf.settings import (
    GRANITE_MULTIPLIERS,
    LARGEST_HEAD,
    MOST_LAYERS,
    SOFT_CAPS,
    layer_types,
    settings_of,
    text_config,
)
from weightsmith.weights.gguf.values import Values
from weightsmith.weights.io.formats.side_files import Json
from weightsmith.weights.tensor.dtypes import Array
from weightsmith.weights.tensor.lazy import Shape

# GGUF's own keys do not tell Mistral from Llama, say. So the config is kept too, under this key.
CONFIG_KEY = "weightsmith.config.v1"
_MOST_CONFIG_BYTES = 1 << 20
_LEFT_OUT = re.compile(r"_name_or_path|name_or_path|auto_map|quantization_config|(torch_)?dtype")
_TOKEN_IDS = {"bos_token_id": "bos", "eos_token_id": "eos", "pad_token_id": "padding"}
_BIASES = {"attention_bias": "attn_output", "mlp_bias": "ffn_up", "qkv_bias": "attn_q"}


def config_text(config: Json) -> str:
    """To be kept in a file that may be published. So it has no text that could be a path."""
    kept = {
        key: value
        for key, value in text_config(config).items()
        if not _LEFT_OUT.fullmatch(key) and not re.search(r"[/\\]", json.dumps(value))
    }
    return json.dumps(kept, sort_keys=True, separators=(",", ":"))


def kept_config(metadata: Metadata) -> Json | None:
    """What `config_text` wrote, if it is there and is a config that GGUF can hold."""
    text = metadata.get(CONFIG_KEY)
    if not isinstance(text, str) or len(text) > _MOST_CONFIG_BYTES:
        return None
    with suppress(ValueError, RecursionError):
        config = json.loads(text)
        if isinstance(config, dict):
            settings_of(config)
            return {
                key: x for key, x in text_config(config).items() if not _LEFT_OUT.fullmatch(key)
            }
    return None


def config_of(
    metadata: Metadata, shapes: Mapping[str, Shape], rope_factors: Mapping[str, Array]
) -> Json:
    config = kept_config(metadata)
    if config is None or not _describes(config, metadata, rope_factors):
        config = _derived(metadata, shapes, rope_factors)
    return config | {"tie_word_embeddings": "output.weight" not in shapes}


def _describes(config: Json, metadata: Metadata, rope_factors: Mapping[str, Array]) -> bool:
    """Another tool may have edited the file's settings, and those are what llama.cpp follows."""
    settings = settings_of(config)
    prefix = f"{architecture_of(metadata)}."
    found = {key: value for key, value in metadata.items() if key.startswith(prefix)}
    found |= rope_factors
    expected = settings.metadata | settings.rope.factors
    if found.keys() != expected.keys():
        return False
    return all(_plain(found[key]) == _plain(expected[key]) for key in expected)


def _plain(value: Value) -> Any:
    """As JSON would have it. A float32 gets its shortest digits, so that 1e-05 stays that."""
    if isinstance(value, np.ndarray):
        if value.size > LARGEST_HEAD:
            raise InputError(f"One of its settings has {value.size:,} values.")
        return [_plain(element) for element in value]
    if isinstance(value, np.floating):
        return float(str(value))
    if isinstance(value, np.generic):
        return value.item()
    return value


def architecture_of(metadata: Metadata) -> str:
    known = dict.fromkeys(family.architecture for family in FAMILIES.values())
    architecture = metadata.get("general.architecture")
    if not isinstance(architecture, str) or architecture not in known:
        raise InputError(
            f"Its general.architecture is {architecture!r:.60}, and only {', '.join(known)} can "
            "be read from GGUF. Use the model's safetensors."
        )
    return architecture


def _family(metadata: Metadata, stored: Values, names: Collection[str]) -> GgufFamily:
    """Several families share an architecture."""
    architecture = architecture_of(metadata)
    is_hybrid = stored.get("ssm.conv_kernel") or stored.get("rope.scaling.finetuned") is False
    if architecture.startswith("granite") and is_hybrid:
        return FAMILIES["granitemoehybrid"]
    if architecture == "llama" and any("_exps." in name for name in names):
        return FAMILIES["mixtral"]
    # Without biases or a window the two compute the same, so a guess by the name is safe.
    if architecture == "llama" and not any(name.endswith(".bias") for name in names):
        titles = (metadata.get(f"general.{key}") for key in ("name", "base_model.0.name"))
        if any("mistral" in str(title).lower() for title in titles):
            return FAMILIES["mistral"]
    if architecture == "granitemoe" and any("_shexp." in name for name in names):
        return FAMILIES["granitemoeshared"]
    return next(family for family in FAMILIES.values() if family.architecture == architecture)


def _stored(metadata: Metadata, architecture: str) -> Values:
    prefix, values = f"{architecture}.", {}
    for key, value in metadata.items():
        if not key.startswith(prefix):
            continue
        # Some sizes may be given for each layer.
        if isinstance(value, np.ndarray) and value.size and (value == value[0]).all():
            value = value[0]
        values[key.removeprefix(prefix)] = _plain(value)
    return Values(values, prefix)


def _derived(
    metadata: Metadata, shapes: Mapping[str, Shape], rope_factors: Mapping[str, Array]
) -> Json:
    stored = _stored(metadata, architecture_of(metadata))
    family = _family(metadata, stored, shapes)
    if len(embedding := shapes.get("token_embd.weight", ())) != 2:
        raise InputError("It lacks the matrix token_embd.weight.")
    hidden, heads = stored.count("embedding_length"), stored.count("attention.head_count")
    head_dim = stored.count("attention.key_length", hidden // heads, most=LARGEST_HEAD)
    config: Json = {
        "architectures": [family.class_name],
        "model_type": family.model_type,
        "vocab_size": embedding[0],
        "hidden_size": hidden,
        "intermediate_size": stored.count("feed_forward_length"),
        "num_hidden_layers": stored.count("block_count", most=MOST_LAYERS),
        "num_attention_heads": heads,
        "num_key_value_heads": stored.count("attention.head_count_kv", heads),
        "max_position_embeddings": stored.count("context_length"),
        "rms_norm_eps": stored.number("attention.layer_norm_rms_epsilon"),
    }
    if head_dim * heads != hidden or "head_dim" in family.defaults:
        config["head_dim"] = head_dim
    config |= {key: f"blk.0.{_BIASES[key]}.bias" in shapes for key in family.bias_keys}
    for name, key in _TOKEN_IDS.items():
        token = metadata.get(f"tokenizer.ggml.{key}_token_id")
        is_known = isinstance(token, np.integer) and 0 <= token < embedding[0]
        config[name] = _plain(token) if is_known else None
    factors = {name: _plain(values) for name, values in rope_factors.items()}
    config |= rope_config(stored, factors, head_dim)
    if stored.get("attention.causal") is False:
        raise InputError("Its attention is not causal. Use the model's safetensors.")
    if family.experts:
        config |= _experts_config(family, stored, shapes)
    if family.is_gemma:
        config |= _gemma_config(family, stored, config)
    if family.is_granite:
        config |= _granite_config(family, stored, config)
    if family.model_type in ("phi3", "mistral"):
        config["sliding_window"] = stored.count("attention.sliding_window", 0, least=0) or None
    return config


def _experts_config(family: GgufFamily, stored: Values, shapes: Mapping[str, Shape]) -> Json:
    assert family.experts is not None
    config: Json = {
        family.experts.count_key: stored.count("expert_count", 0, least=0),
        "num_experts_per_tok": stored.count("expert_used_count", 0, least=0),
    }
    # Early files have no keys for these widths.
    if len(shape := shapes.get("blk.0.ffn_up_exps.weight", ())) > 1:
        config[family.experts.width_key] = shape[-2]
    if family.shared_width_key:
        shape = shapes.get("blk.0.ffn_up_shexp.weight") or shapes.get("blk.0.ffn_up.weight") or (0,)
        config[family.shared_width_key] = shape[0]
    if family.architecture.startswith("qwen"):
        config["norm_topk_prob"] = family.experts.normalises
    return config


def _gemma_config(family: GgufFamily, stored: Values, sizes: Json) -> Json:
    layers, heads = sizes["num_hidden_layers"], sizes["num_attention_heads"]
    period = stored.count("attention.sliding_window_pattern", family.window_period)
    config: Json = {
        "sliding_window": stored.count("attention.sliding_window", 0, least=0) or 4096,
        "query_pre_attn_scalar": family.query_scalar(
            layers, sizes["hidden_size"], heads, sizes["head_dim"]
        ),
    }
    if family.architecture == "gemma3":
        config["rope_local_base_freq"] = stored.number("rope.freq_base_swa", 10_000)
        if not stored.get("attention.sliding_window"):
            period = 1
        config["sliding_window_pattern"] = period
    config |= {key: stored.number(key) for key in SOFT_CAPS if stored.get(key)}
    return config | {"layer_types": layer_types(period, layers)}


def _granite_config(family: GgufFamily, stored: Values, sizes: Json) -> Json:
    config: Json = dict.fromkeys(GRANITE_MULTIPLIERS, 1.0)
    head_dim = sizes.get("head_dim", sizes["hidden_size"] // sizes["num_attention_heads"])
    config["attention_multiplier"] = head_dim**-0.5
    for name, key in GRANITE_MULTIPLIERS.items():
        if stored.get(key):  # llama.cpp takes a zero as absent
            config[name] = stored.number(key)
    if family.model_type == "granitemoehybrid":
        has_rope = stored.get("rope.scaling.finetuned", True)
        config["position_embedding_type"] = "rope" if has_rope else "nope"
        config["layer_types"] = ["attention"] * sizes["num_hidden_layers"]
        config["mamba_n_heads"] = stored.count("ssm.time_step_rank", 1)  # unused, but checked
    return config
