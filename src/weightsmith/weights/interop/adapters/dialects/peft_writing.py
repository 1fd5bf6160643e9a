"""Writing peft's folder."""

from __future__ import annotations

from collections.abc import Mapping

from weightsmith.runtime.fs.json_files import write_json
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.interop.adapters.adapter import (
    ADAPTER_CONFIG,
    BASE_KEY,
    Adapter,
)
from weightsmith.weights.interop.adapters.changes import LoraChange, stored_b
from weightsmith.weights.interop.adapters.dialects import limits, peft_experts
from weightsmith.weights.interop.adapters.dialects.parts import (
    Parts,
)
from weightsmith.weights.interop.adapters.dialects.peft import TOKEN_ROWS, is_within
from weightsmith.weights.interop.adapters.dialects.peft_settings import (
    listed,
    rank_settings,
)
from weightsmith.weights.interop.adapters.factors import Zeros, reshaped
from weightsmith.weights.interop.adapters.names import PREFIX
from weightsmith.weights.io.formats.side_files import Json
from weightsmith.weights.roles import is_token_embedding

# These stay true when the tensors are written in another way.
_KEPT = (
    *(BASE_KEY, "revision", "task_type", "auto_mapping", "peft_version", "bias"),
    *("fan_in_fan_out", "ensure_weight_tying", "modules_to_tie"),
)
_TARGETS = "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"


def write(adapter: Adapter) -> Checkpoint:
    tensors, settings = factors_and_settings(limits.plain_loras(adapter.changes))
    _target_weights(settings, adapter.settings)
    for name, tensor in adapter.whole.items():
        owner, _, leaf = name.rpartition(".")
        if owner in adapter.changes:
            name = f"{owner}.base_layer.{leaf}"
        elif owner in adapter.token_rows:
            name = f"{owner}.token_adapter.base_layer.{leaf}"
        tensors[name] = tensor
    tensors |= {module + TOKEN_ROWS: x.rows for module, x in adapter.token_rows.items()}
    if adapter.token_rows:
        indices = {module: list(x.indices) for module, x in adapter.token_rows.items()}
        settings["trainable_token_indices"] = indices
    saved = listed(adapter.settings, "modules_to_save")
    saved += sorted({x.rpartition(".")[0] for x in adapter.copies if not is_within(x, saved)})
    tensors = {PREFIX + name: tensor for name, tensor in tensors.items()}
    kept: tuple[str, ...] = _KEPT
    if tensors.keys() == adapter.stored.keys() and "target_parameters" not in settings:
        kept = (*_KEPT, *_TARGETS)  # they are shorter than a list of all the modules
    config = {
        "peft_type": "LORA",
        BASE_KEY: None,
        "task_type": None,
        **settings,
        "modules_to_save": saved or None,
        "inference_mode": True,
        **{key: adapter.settings[key] for key in kept if adapter.settings.get(key)},
    }
    return Checkpoint(tensors, files={ADAPTER_CONFIG: write_json(config)}, head=adapter.stored.head)


def _target_weights(settings: Json, old: Json) -> None:
    """A router is no layer that peft can wrap, so its weight stays among the target parameters."""
    for module in list(settings["target_modules"]):
        if peft_experts.targeted_parameters(module, old) == ["weight"]:
            settings["target_modules"].remove(module)
            settings.setdefault("target_parameters", []).append(f"{module}.weight")
            for patterns in settings["rank_pattern"], settings["alpha_pattern"]:
                if module in patterns:
                    patterns[f"{module}.weight"] = patterns.pop(module)


def factors_and_settings(changes: Mapping[str, LoraChange]) -> tuple[Parts, Json]:
    """The tensors without their prefix, and the settings that give them their meaning."""
    loras, scale = limits.with_one_scale(changes)
    fused = peft_experts.by_parameter(loras)
    plain = {module: lora for module, lora in loras.items() if not module.endswith("]")}
    has_bias = any(lora.bias is not None for lora in plain.values())
    tensors = Parts()
    for module, lora in plain.items():
        if is_token_embedding(f"{module}.weight"):
            lora = lora.as_embedding(True)
        if lora.magnitude_by_input:
            raise limits.other_axis(module)
        tensors |= {f"{module}.{ending}": x for ending, x in _parts(lora, has_bias).items()}
    by_owner: dict[str, list[str]] = {}
    for owner, _, parameter in (name.rpartition(".") for name in fused):
        by_owner.setdefault(owner, []).append(parameter)
    for owner, parameters in by_owner.items():
        for module, parameter in peft_experts.wrappers(owner, parameters).items():
            pair = peft_experts.all_experts(fused[f"{owner}.{parameter}"])
            tensors |= {f"{module}.{ending}": x for ending, x in _parts(pair, False).items()}
    ranks = {module: lora.rank for module, lora in plain.items()}
    ranks |= {name: experts[0].rank for name, experts in fused.items()}
    settings = {**rank_settings(ranks, scale), "target_modules": list(plain)}
    if fused:
        settings["target_parameters"] = list(fused)
    if any(lora.magnitude is not None for lora in plain.values()):
        settings["use_dora"] = True
    if has_bias:
        settings["lora_bias"] = True
    return tensors, settings


def _parts(lora: LoraChange, with_bias: bool) -> Parts:
    parts = {"lora_A.weight": lora.a, "lora_B.weight": stored_b(lora)}
    if lora.is_embedding:
        parts = {"lora_embedding_A": lora.a, "lora_embedding_B": lora.b}
    if with_bias:
        parts["lora_B.bias"] = lora.bias or Zeros(lora.shape[:1], lora.b.dtype)
    if lora.magnitude is not None:
        shape: tuple[int, ...] = (lora.magnitude.size,)
        if lora.a.ndim > 2:
            shape = (1, *shape, *[1] * (lora.a.ndim - 2))
        parts["lora_magnitude_vector"] = reshaped(lora.magnitude, shape)
    return parts
