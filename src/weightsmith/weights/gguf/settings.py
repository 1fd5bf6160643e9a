"""A model's config as GGUF's settings. Whatever llama.cpp would not follow is refused here."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from weightsmith.diagnostics.errors import InputError
from weightsmith.weights.behaviour import behaviour_of
from weightsmith.weights.gguf.container import Metadata
from weightsmith.weights.gguf.families import GgufFamily, family_of
from weightsmith.weights.gguf.rope import Rope, rope_of
from weightsmith.weights.gguf.values import Values
from weightsmith.weights.io.formats.side_files import Json, section
from weightsmith.weights.roles import ties_embeddings

MOST_LAYERS = MOST_EXPERTS = 512  # llama.cpp's own limits
LARGEST_HEAD = 1 << 16
FULL, SLIDING = "full_attention", "sliding_attention"
SOFT_CAPS = "attn_logit_softcapping", "final_logit_softcapping"  # a config's keys and GGUF's too
GRANITE_MULTIPLIERS = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}

_SILU = "silu", "swish"
_TANH_GELU = "gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_accurate"
_LOCAL_ROPE_TYPE = "rope_type of the sliding layers"
_ORIGINAL = "original_max_position_embeddings"


@dataclass(frozen=True)
class Sizes:
    vocabulary: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int  # the width of the MLP, or of each expert
    experts: int
    shared_mlp: int  # the width of an MLP beside the experts


@dataclass(frozen=True)
class Settings:
    family: GgufFamily
    architecture: str
    sizes: Sizes
    biases: frozenset[str]  # those of the family's `bias_keys` that are on
    is_tied: bool
    query_scale: float  # which makes up for a scale of attention that llama.cpp fixes
    ignored_window: int | None  # a sliding window that llama.cpp lacks, and so the context length
    rope: Rope
    metadata: Metadata  # all the keys that start with the architecture's name


def text_config(config: Json) -> Json:
    """The config of the part that goes into GGUF. Gemma 3 may have a vision tower beside it."""
    if config.get("model_type") != "gemma3":
        return config
    outer: Json = {key: config[key] for key in ("bos_token_id", "eos_token_id") if key in config}
    return {
        **outer,
        **section(config, "text_config"),
        "model_type": "gemma3_text",
        "architectures": ["Gemma3ForCausalLM"],
        "tie_word_embeddings": ties_embeddings(config),
    }


def settings_of(config: Json) -> Settings:
    config = text_config(config)
    family = family_of(config.get("model_type"))
    values = _completed(config, family)
    sizes = _sizes(family, values)
    _check_layers(family, values, sizes)
    rope = rope_of(family, values, sizes.head_dim)
    if _has_only_windows(family, values, sizes.layers):  # and such layers are never scaled
        rope = Rope({key: x for key, x in rope.metadata.items() if ".scaling." not in key})

    window = _ignored_window(family, values, sizes.layers)
    own = _size_metadata(family, values, sizes) | rope.metadata
    own["context_length"] = np.uint32(window or values.count("max_position_embeddings"))
    own["attention.layer_norm_rms_epsilon"] = np.float32(values.number("rms_norm_eps"))
    architecture, query_scale = family.architecture, 1.0
    if family.is_gemma:
        own |= _gemma_metadata(family, values, sizes.layers)
        scalar = values.number("query_pre_attn_scalar")
        fixed = family.query_scalar(sizes.layers, sizes.hidden, sizes.heads, sizes.head_dim)
        query_scale = math.sqrt(fixed / scalar)
    if family.is_granite:
        own |= _granite_metadata(family, values)
        if not sizes.experts:
            architecture = "granite"
    if architecture == "phi3":
        own["attention.sliding_window"] = np.uint32(0)  # older builds of llama.cpp need the key
    return Settings(
        family,
        architecture,
        sizes,
        frozenset(key for key in family.bias_keys if values.get(key)),
        ties_embeddings(config),
        query_scale,
        window,
        rope,
        {f"{architecture}.{key}": value for key, value in own.items()},
    )


def _completed(config: Json, family: GgufFamily) -> Values:
    """With the defaults filled in, and RoPE's settings beside the others."""
    given = {**family.defaults, **config}
    values = given | behaviour_of(config)
    for key in "max_position_embeddings", "sliding_window":
        values[key] = given.get(key)
    if given.get(_ORIGINAL):  # transformers lets this one win over the one among RoPE's settings
        values[_ORIGINAL] = given[_ORIGINAL]
    if family.model_type == "qwen2":
        values["qkv_bias"] = True
    local = section(section(config, "rope_parameters"), SLIDING)
    values[_LOCAL_ROPE_TYPE] = local.get("rope_type")
    return Values(values)


def _sizes(family: GgufFamily, config: Values) -> Sizes:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    head_dim = config.count("head_dim", hidden // heads, most=LARGEST_HEAD)
    if heads % kv_heads:
        raise InputError(f"Its {heads} attention heads cannot share {kv_heads} key-value heads.")
    if not family.has_free_head_dim and heads * head_dim != hidden:
        raise config.unsupported("head_dim", "takes it to be hidden_size / num_attention_heads")

    experts = shared = 0
    width_key = "intermediate_size"
    if family.shared_width_key:
        shared = config.count(family.shared_width_key, 0, least=0)
    if family.experts:
        # transformers 5 has renamed the count of Qwen3's experts.
        count_key = family.experts.count_key
        if config.get(count_key) is None and config.get("num_local_experts") is not None:
            count_key = "num_local_experts"
        may_be_dense = family.model_type == "granitemoehybrid"
        experts = config.count(count_key, least=0 if may_be_dense else 1, most=MOST_EXPERTS)
        width_key = family.experts.width_key
        if not experts:
            width_key, shared = "shared_intermediate_size", 0
    layers = config.count("num_hidden_layers", most=MOST_LAYERS)
    vocabulary, mlp = config.count("vocab_size"), config.count(width_key)
    return Sizes(vocabulary, hidden, layers, heads, kv_heads, head_dim, mlp, experts, shared)


def _check_layers(family: GgufFamily, config: Values, sizes: Sizes) -> None:
    key, known = "hidden_act", list(_SILU)
    if family.is_gemma:
        key, known = "hidden_activation", list(_TANH_GELU)
    if config.get(key) not in known:
        raise config.unsupported(key, f"uses {known[0]} for {family.model_type}")
    if config.get("use_bidirectional_attention"):
        raise config.unsupported(
            "use_bidirectional_attention", "lets a token see only earlier ones"
        )
    if not config.get("is_causal", True):
        raise config.unsupported("is_causal", "lets a token see only earlier ones")
    if family.model_type == "smollm3":
        _check_layers_without_rope(config, sizes.layers)
    if family.model_type in ("qwen2_moe", "qwen3_moe"):
        _check_qwen_experts(family, config, sizes)
    if family.model_type == "granitemoehybrid":
        kinds = config.entries("layer_types", sizes.layers, ["mamba"] * sizes.layers)
        if any(kind not in ("attention", FULL) for kind in kinds):
            raise InputError(
                "It has Mamba layers, and GGUF is written only for a granitemoehybrid with "
                "attention in every layer. Save it as a folder, for llama.cpp's own converter."
            )


def _check_layers_without_rope(config: Values, layers: int) -> None:
    def with_rope(interval: int) -> list[int]:
        return [int(number % interval != 0) for number in range(1, layers + 1)]

    key = "no_rope_layers" if config.get("no_rope_layers") else "no_rope_layer_interval"
    stated = config.get("no_rope_layers", with_rope(config.count("no_rope_layer_interval", 4)))
    if not isinstance(stated, list) or stated[:layers] != with_rope(4):
        raise config.unsupported(key, "leaves RoPE out of every fourth layer")


def _check_qwen_experts(family: GgufFamily, config: Values, sizes: Sizes) -> None:
    if config.get("mlp_only_layers"):
        raise config.unsupported("mlp_only_layers", "expects experts in every layer")
    if config.get("decoder_sparse_step", 1) != 1:
        raise config.unsupported("decoder_sparse_step", "expects experts in every layer")
    normalises = family.experts is not None and family.experts.normalises
    uses_all = config.get("num_experts_per_tok") == sizes.experts
    if bool(config.get("norm_topk_prob")) != normalises and not uses_all:
        raise config.unsupported("norm_topk_prob", f"takes it to be {normalises} for this family")


def _ignored_window(family: GgufFamily, config: Values, layers: int) -> int | None:
    """llama.cpp has sliding windows only for Gemma. Up to the window's length, none is needed."""
    if family.is_granite or family.model_type == "llama":
        return None
    if family.is_gemma and not _has_only_windows(family, config, layers):
        return None
    has_switch = family.architecture.startswith(("qwen", "smollm"))
    if not config.get("sliding_window") or (has_switch and not config.get("use_sliding_window")):
        return None
    is_by_layer = family.model_type in ("qwen2", "qwen3", "qwen2_moe", "smollm3", "ministral")
    if is_by_layer and SLIDING not in config.entries("layer_types", layers, [SLIDING] * layers):
        return None
    window = config.count("sliding_window")
    return window if window < config.count("max_position_embeddings") else None


def _size_metadata(family: GgufFamily, config: Values, sizes: Sizes) -> Metadata:
    counts = {
        "block_count": sizes.layers,
        "vocab_size": sizes.vocabulary,
        "embedding_length": sizes.hidden,
        "feed_forward_length": sizes.mlp,
        "attention.head_count": sizes.heads,
        "attention.head_count_kv": sizes.kv_heads,
        "attention.key_length": sizes.head_dim,
        "attention.value_length": sizes.head_dim,
    }
    if family.experts and sizes.experts:
        counts["expert_count"] = sizes.experts
        counts["expert_used_count"] = config.count("num_experts_per_tok", most=sizes.experts)
        if family.experts.width_key == "moe_intermediate_size":
            counts["expert_feed_forward_length"] = sizes.mlp
            counts["feed_forward_length"] = config.count("intermediate_size", sizes.mlp)
    if sizes.shared_mlp:
        counts["expert_shared_feed_forward_length"] = sizes.shared_mlp
    return {key: np.uint32(count) for key, count in counts.items()}


def layer_types(period: int, layers: int) -> list[str]:
    return [SLIDING if number % period else FULL for number in range(1, layers + 1)]


def _gemma_metadata(family: GgufFamily, config: Values, layers: int) -> Metadata:
    if family.architecture == "gemma2":
        for key in SOFT_CAPS:
            if not config.get(key):
                raise config.unsupported(key, "always caps the logits of Gemma 2")
    elif config.get("attn_logit_softcapping"):
        raise config.unsupported("attn_logit_softcapping", "never caps the attention of Gemma 3")
    if config.get(_LOCAL_ROPE_TYPE, "default") != "default":
        raise config.unsupported(_LOCAL_ROPE_TYPE, "does not scale RoPE in those")
    caps = {key: np.float32(config.number(key)) for key in SOFT_CAPS if config.get(key)}
    return caps | _window_metadata(family, config, layers)


def _window_metadata(family: GgufFamily, config: Values, layers: int) -> Metadata:
    """llama.cpp fails on a model that has a window, but not layers of both kinds."""
    period = _window_period(family, config, layers)
    metadata: Metadata = {}
    if family.architecture == "gemma3":
        local_theta = np.float32(config.number("rope_local_base_freq"))
        if period == 1:
            return {}
        if period > layers:  # written without the window, which then limits the context
            return {"rope.freq_base": local_theta}
        metadata["rope.freq_base_swa"] = local_theta
    elif period > layers or layers == 1:
        raise config.unsupported("layer_types", "needs layers with and without a window")
    window = config.count("sliding_window")
    if period == 1:
        period, window = family.window_period, config.count("max_position_embeddings")
    metadata["attention.sliding_window"] = np.uint32(window)
    if period != family.window_period:
        metadata["attention.sliding_window_pattern"] = np.uint32(period)
    return metadata


def _window_period(family: GgufFamily, config: Values, layers: int) -> int:
    usual = family.window_period
    if family.architecture == "gemma3":
        usual = config.count("sliding_window_pattern", usual)
    stated = config.entries("layer_types", layers, layer_types(usual, layers))
    for period in range(1, layers + 2):
        if stated == layer_types(period, layers):
            return period
    raise config.unsupported("layer_types", "needs full attention at even intervals")


def _has_only_windows(family: GgufFamily, config: Values, layers: int) -> bool:
    return family.is_gemma and _window_period(family, config, layers) > layers


def _granite_metadata(family: GgufFamily, config: Values) -> Metadata:
    metadata: Metadata = {
        key: np.float32(config.number(name)) for name, key in GRANITE_MULTIPLIERS.items()
    }
    if family.model_type == "granitemoehybrid":
        # For Granite, llama.cpp takes this key to say whether there is any RoPE.
        metadata["rope.scaling.finetuned"] = config.get("position_embedding_type") == "rope"
    return metadata
