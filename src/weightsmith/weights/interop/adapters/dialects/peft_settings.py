"""peft's config, which diffusers uses too: refusing what is not implemented, and the scales."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from weightsmith.diagnostics.errors import InputError, Problems
from weightsmith.weights.interop.adapters.adapter import MERGE_IN_PEFT
from weightsmith.weights.io.formats.side_files import Json

# Each of these is implemented, shows in the tensors, or matters only during training.
_HARMLESS = re.compile(
    r"peft_(type|version)|task_type|auto_mapping|base_model_name_or_path|revision|inference_mode"
    r"|r|lora_(alpha|dropout|bias)|(rank|alpha|layers)_pattern|use_(rslora|dora)|fan_in_fan_out"
    r"|bias|(target|exclude)_modules|layers_to_transform|(target_)?modules_to_(save|tie)"
    r"|ensure_weight_tying|init_lora_weights|(eva|loftq|corda|astra|lora_ga|runtime)_config"
    r"|megatron_core|qalora_group_size|merge_weights|target_parameters|trainable_token_indices"
)
_OF_LYCORIS = re.compile(
    r"alpha|(rank|module)_dropout|rank_dropout_scale|use_effective_conv2d|init_weights"
    r"|decompose_(both|factor)"
)
# What other trainers add: their own name, a description, or a setting of the optimiser.
_LABEL = re.compile(
    r"(unsloth|axolotl|llama_?factory|swift|trl)(_\w+)?|lora_dtype|lora(p|plus)_\w*lr\w*"
    r"|_\w+|\w+_(version|at|date|time|by|url|hash|sha\d*|commit|notes?|info|metadata)"
    r"|(adapter|base_model|model|run|project|experiment|dataset|job)_(name|id|path)"
    r"|name|version|description|comments?|notes?|authors?|licen[sc]e|tags|metadata|created"
    r"|timestamp|framework|trainer|datasets?|language|model_type|library_name|(torch_)?dtype"
    r"|base_model|training_\w+|trained_\w+|learning_rate|epochs?|seed"
)
_PLAIN_INITS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_KINDS = "LORA", "LOHA", "LOKR"


def check_settings(settings: Json) -> None:
    if (kind := settings.get("peft_type")) not in _KINDS:
        raise InputError(
            f"peft_type is {kind}, and only LORA, LOHA and LOKR are implemented. {MERGE_IN_PEFT}"
        )
    problems = Problems()
    for key, value in settings.items():
        known = _HARMLESS.fullmatch(key) or (kind != "LORA" and _OF_LYCORIS.fullmatch(key))
        if value and not known and not _LABEL.fullmatch(key):
            problems.add(
                f"The option {key} is not implemented. If it is only a label, remove it. "
                f"Otherwise: {MERGE_IN_PEFT}"
            )
    if str(init := settings.get("init_lora_weights")).lower() not in _PLAIN_INITS:
        problems.add(
            f"init_lora_weights: {init} is not implemented, as such an adapter belongs to a base "
            f"that its initialisation changed. {MERGE_IN_PEFT}"
        )
    for key, patterns in ("r", "rank_pattern"), (_alpha_key(settings), "alpha_pattern"):
        with problems.collecting():
            _check_numbers(key, settings.get(key, 8), patterns, settings.get(patterns) or {})
    problems.raise_any()


def _check_numbers(key: str, default: Any, patterns: str, values: Any) -> None:
    if not isinstance(values, dict):
        raise InputError(f"{patterns} should map module names to numbers.")
    least, wanted = -1e30, "a finite number"
    if key == "r":
        least, wanted = 1, "a rank of at least 1"
    for where, value in [(key, default), *((patterns, value) for value in values.values())]:
        if type(value) not in (int, float) or not least <= value < 1e30:
            raise InputError(f"{where} should give {wanted}, not {value!r:.40}.")
    for pattern in values:
        try:
            _compiled(pattern)
        except re.error as error:
            raise InputError(f"{pattern!r} in {patterns} is not a valid regex: {error}.") from error


def rank_of(settings: Json, module: str) -> float:
    return _setting(settings, module, "rank_pattern", "r")


def scale_of(settings: Json, module: str) -> float:
    rank = rank_of(settings, module)
    alpha = _setting(settings, module, "alpha_pattern", _alpha_key(settings))
    if settings.get("use_rslora"):
        return alpha / math.sqrt(rank)
    return alpha / rank


def listed(settings: Json, key: str) -> list[str]:
    value = settings.get(key)
    if not isinstance(value, list):
        return []
    return [str(item) for item in value]


def rank_settings(ranks: Mapping[str, int], scale: float) -> Json:
    """The settings that give these modules their ranks, and all of them one scale."""
    usual = Counter(ranks.values()).most_common(1)[0][0] if ranks else 8
    others = {_pattern(module): rank for module, rank in ranks.items() if rank != usual}
    return {
        "r": usual,
        "lora_alpha": _plain_number(scale * usual),
        "rank_pattern": others,
        "alpha_pattern": {name: _plain_number(scale * rank) for name, rank in others.items()},
    }


def _pattern(module: str) -> str:
    """A pattern matches the end of a name, so `proj_out` alone would match every block's too."""
    if "." in module:
        return module
    return f"^{module}"


def _plain_number(value: float) -> float:
    if math.isclose(value, round(value), rel_tol=1e-12):
        return round(value)
    return value


def _alpha_key(settings: Json) -> str:
    return "lora_alpha" if settings.get("peft_type") == "LORA" else "alpha"


def _setting(settings: Json, module: str, patterns: str, default: str) -> float:
    for pattern, value in (settings.get(patterns) or {}).items():
        if _compiled(pattern).match(module):
            return float(value)
    return float(settings.get(default, 8))


@lru_cache(maxsize=1 << 14)  # a config may have a pattern for each module, more than `re` keeps
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({pattern})$")
