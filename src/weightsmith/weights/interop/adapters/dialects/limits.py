"""What only some dialects can hold. The others refuse it, and never drop it."""

from __future__ import annotations

from collections.abc import Mapping

from weightsmith.diagnostics.errors import InputError, listing
from weightsmith.weights.interop.adapters.adapter import Adapter
from weightsmith.weights.interop.adapters.changes import Change, LoraChange
from weightsmith.weights.interop.adapters.experts import FUSED_EXPERT
from weightsmith.weights.roles import is_head_weight, is_token_embedding


def only_changes(adapter: Adapter) -> None:
    """Only peft holds whole tensors, rows of tokens and fused experts."""
    if whole := [*adapter.whole, *adapter.token_rows]:
        raise InputError(
            f"It replaces {listing(whole, 3)}, in whole or in part, and only the peft dialect can "
            "hold such tensors."
        )
    if fused := list(filter(FUSED_EXPERT.fullmatch, adapter.changes)):
        raise InputError(
            f"It changes fused experts, such as {fused[0]}. Name a base that stores its experts "
            "apart with --base, or keep the peft dialect."
        )
    if adapter.settings.get("fan_in_fan_out"):
        _check_orientation(adapter.changes)
    if adapter.stored.head is not None:
        raise InputError("It has a task's head beside it, which only the peft dialect can hold.")


def _check_orientation(changes: Mapping[str, Change]) -> None:
    """Without peft's flag, only GPT-2's names or the shape show that a weight is transposed."""
    for module, change in changes.items():
        is_square = len(change.shape) == 2 and change.shape[0] == change.shape[1]
        if is_square and not module.endswith((".c_attn", ".q_attn", ".c_proj", ".c_fc")):
            raise InputError(
                f"With fan_in_fan_out, the base may store {module} transposed, which only the "
                "peft dialect can say. If it is a Linear layer, set that option to false."
            )


def no_implied_head(adapter: Adapter) -> None:
    names = adapter.tensor_names
    implied = any(map(is_token_embedding, names)) and not any(map(is_head_weight, names))
    if implied and adapter.settings.get("ensure_weight_tying"):
        raise InputError(
            "Its change to the embedding goes for a tied head too, which only the peft and mlx "
            "dialects can say."
        )


def plain_loras(changes: Mapping[str, Change]) -> dict[str, LoraChange]:
    """Only kohya's files hold other kinds, and DoRA on some modules but not on all."""
    loras = {}
    for module, change in changes.items():
        if not isinstance(change, LoraChange):
            raise InputError(
                f"{module} is {change.kind}, which is written only in the kohya dialect. To "
                "approximate it by LoRA, run extract-lora on BASE+ADAPTER."
            )
        loras[module] = change
    doras = [module for module, change in loras.items() if change.magnitude is not None]
    if 0 < len(doras) < len(loras):
        raise InputError(
            f"Only some of its modules are DoRA, such as {doras[0]}. Only the kohya dialect can "
            "mix DoRA and LoRA."
        )
    return loras


def other_axis(module: str) -> InputError:
    return InputError(
        f"The DoRA scale of {module} runs along the other axis than this dialect's. Keep the "
        "dialect that it has, or use kohya's."
    )


def with_one_scale(loras: Mapping[str, LoraChange]) -> tuple[dict[str, LoraChange], float]:
    """Scales that differ are folded into the factors, since many programs read only one."""
    scales = {change.scale for change in loras.values()}
    scale = scales.pop() if len(scales) == 1 else 1.0
    return {module: change.with_scale(scale) for module, change in loras.items()}, scale
