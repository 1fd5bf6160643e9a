"""Rotary position embeddings and their scaling, between a config and a GGUF file.

GGUF has keys for linear and YaRN scaling. For Llama 3 and LongRoPE it holds tensors of factors,
by which each frequency is divided.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from weightsmith.diagnostics.errors import InputError
from weightsmith.weights.gguf.container import Metadata
from weightsmith.weights.gguf.families import GgufFamily
from weightsmith.weights.gguf.values import Values
from weightsmith.weights.io.formats.side_files import Json
from weightsmith.weights.tensor.dtypes import Array

FREQUENCIES = "rope_freqs.weight"
LONG, SHORT = "rope_factors_long.weight", "rope_factors_short.weight"
FACTOR_TENSORS = FREQUENCIES, LONG, SHORT

_ORIGINAL = "original_max_position_embeddings"
_ORIGINAL_KEY = "rope.scaling.original_context_length"
_ATTENTION_KEY = "rope.scaling.attn_factor"
_FIXED_IN_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
# Those of every Llama from 3.1 on. Only `factor` differs among them.
_USUAL_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, _ORIGINAL: 8192}


@dataclass(frozen=True)
class Rope:
    metadata: Metadata  # by keys without the architecture's prefix
    factors: dict[str, Array] = field(default_factory=dict)  # by the tensor's name


def rope_of(family: GgufFamily, config: Values, head_dim: int) -> Rope:
    share = config.number("partial_rotary_factor", 1)
    if share > 1 or (share < 1 and family.architecture != "phi3"):
        raise config.unsupported("partial_rotary_factor", "rotates the whole of each head")
    width = int(head_dim * share)
    if width % 2 or not width:
        raise InputError(f"RoPE would turn {width} elements of each head, and it needs pairs.")
    scaling = _scaling(family, config, width)
    plain = {
        "rope.dimension_count": np.uint32(width),
        "rope.freq_base": np.float32(config.number("rope_theta")),
    }
    return Rope(plain | scaling.metadata, scaling.factors)


def _scaling(family: GgufFamily, config: Values, width: int) -> Rope:
    kind = config.get("rope_type", "default")
    if kind == "su" or (kind == "yarn" and family.architecture == "phi3"):
        kind = "longrope"  # as the first configs of Phi-3 called it
    if kind in ("default", "dynamic"):  # dynamic scaling begins only past the context length
        return Rope({})
    if kind not in family.rope_types:
        raise config.unsupported("rope_type", f"has no such scaling for {family.model_type}")
    if kind == "linear":
        factor = np.float32(config.number("factor"))
        return Rope({"rope.scaling.type": "linear", "rope.scaling.factor": factor})
    if kind == "llama3":
        return Rope({}, {FREQUENCIES: _llama3_factors(config, width)})
    if kind == "yarn":
        return _yarn(config)
    return _longrope(config, width)


def _original_length(config: Values) -> int:
    return config.count(_ORIGINAL, config.count("max_position_embeddings"), least=2)


def _stretch(config: Values) -> float:
    """How many times as long as the original context the scaled one is."""
    return config.number(
        "factor", config.count("max_position_embeddings") / _original_length(config)
    )


def _llama3_factors(config: Values, width: int) -> Array:
    """Slow waves are stretched, quick ones are kept, and those between are blended."""
    low, high = config.number("low_freq_factor"), config.number("high_freq_factor")
    if high <= low:
        raise InputError("Its high_freq_factor should be larger than its low_freq_factor.")
    frequencies = config.number("rope_theta") ** (-np.arange(0, width, 2) / width)
    turns = _original_length(config) * frequencies / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    factors: Array = 1 / (kept + (1 - kept) / config.number("factor"))
    return factors.astype(np.float32)


def _yarn_attention(factor: float, mscale: float = 1) -> float:
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def _yarn(config: Values) -> Rope:
    for key, fixed in _FIXED_IN_YARN.items():
        if config.get(key, fixed) != fixed:
            raise config.unsupported(key, f"takes it to be {fixed}")
    factor = _stretch(config)
    usual = implied = _yarn_attention(factor)
    if config.get("mscale") and config.get("mscale_all_dim"):
        implied = _yarn_attention(factor, config.number("mscale"))
        implied /= _yarn_attention(factor, config.number("mscale_all_dim"))
    metadata = {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": np.float32(factor),
        _ORIGINAL_KEY: np.uint32(_original_length(config)),
    }
    if (wanted := config.number("attention_factor", implied)) != usual:
        metadata[_ATTENTION_KEY] = np.float32(wanted / usual)  # it comes on top of the usual one
    return Rope(metadata)


def _longrope_attention(stretch: float, original: int) -> float:
    return math.sqrt(1 + math.log(max(stretch, 1)) / math.log(original))


def _longrope(config: Values, width: int) -> Rope:
    original = _original_length(config)
    usual = _longrope_attention(_stretch(config), original)
    metadata = {
        "rope.scaling.type": "longrope",
        _ORIGINAL_KEY: np.uint32(original),
        _ATTENTION_KEY: np.float32(config.number("attention_factor", usual)),
    }
    factors = {
        name: np.array(config.numbers(key, width // 2), np.float32)
        for name, key in ((LONG, "long_factor"), (SHORT, "short_factor"))
    }
    return Rope(metadata, factors)


def rope_config(stored: Values, factors: Mapping[str, list[float]], head_dim: int) -> Json:
    """The keys of a config, in the spelling that transformers 4 and 5 both read."""
    width = stored.count("rope.dimension_count", head_dim, most=head_dim)
    config: Json = {"rope_theta": stored.number("rope.freq_base", 10_000)}
    if width != head_dim:
        config["partial_rotary_factor"] = width / head_dim
    if stored.get(_ORIGINAL_KEY) and stored.get("rope.scaling.type") != "yarn":
        config[_ORIGINAL] = stored.count(_ORIGINAL_KEY)
    if scaling := _scaling_config(stored, Values(factors), config["rope_theta"], width):
        config["rope_scaling"] = scaling
    return config


def _scaling_config(stored: Values, factors: Values, theta: float, width: int) -> Json | None:
    kind = stored.get("rope.scaling.type", "linear")
    factor = 1.0
    for key in "rope.scale_linear", "rope.scaling.factor":
        if stored.get(key) and kind != "none":
            factor = stored.number(key)
    attention = stored.number(_ATTENTION_KEY, 1)
    context = stored.count("context_length")
    original = stored.count(_ORIGINAL_KEY, context, least=2)

    if factors.get(LONG) or factors.get(SHORT):
        long, short = factors.numbers(LONG, width // 2), factors.numbers(SHORT, width // 2)
        scaling: Json = {"rope_type": "longrope", "long_factor": long, "short_factor": short}
        if not math.isclose(
            attention, _longrope_attention(context / original, original), rel_tol=1e-6
        ):
            scaling["attention_factor"] = attention
        is_alone = factor == 1
    elif factors.get(FREQUENCIES):
        scaling = _from_factors(factors.numbers(FREQUENCIES, width // 2), theta, width)
        is_alone = factor == attention == 1
    elif kind == "yarn":
        return _yarn_config(stored, factor, original, attention)
    else:
        scaling = {"rope_type": "linear", "factor": factor}
        is_alone = attention == 1 and kind in ("linear", "none")
    if not is_alone:
        raise InputError(
            f"transformers has nothing like its RoPE scaling, of the type {kind!r:.40}."
        )
    if scaling["rope_type"] == "linear" and factor == 1:
        return None
    return scaling


def _yarn_config(stored: Values, factor: float, original: int, attention: float) -> Json:
    scaling = {"rope_type": "yarn", "factor": factor, _ORIGINAL: original}
    if attention != 1:
        scaling["attention_factor"] = attention * _yarn_attention(factor)
    # llama.cpp's converter notes these down from the model's own config.
    noted = {"attention_factor": "attn_factor", "beta_fast": "beta_fast", "beta_slow": "beta_slow"}
    for name, key in noted.items():
        if stored.get(f"rope.scaling.yarn_{key}"):
            scaling[name] = stored.number(f"rope.scaling.yarn_{key}")
    return scaling


def _from_factors(factors: list[float], theta: float, width: int) -> Json:
    """Llama 3's settings if they give these factors. LongRoPE can hold any others as they are."""
    scaling = {"rope_type": "llama3", "factor": factors[-1], **_USUAL_LLAMA3}
    config = Values({**scaling, "rope_theta": theta, "max_position_embeddings": 1})
    if np.allclose(_llama3_factors(config, width), factors, rtol=1e-5, atol=0):
        return scaling
    both = {"long_factor": factors, "short_factor": factors}
    return {"rope_type": "longrope", **both, "factor": 1.0, "attention_factor": 1.0}
