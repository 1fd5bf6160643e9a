"""Reading peft's folder: `adapter_model.safetensors`, with the ranks and scales in a config."""

from __future__ import annotations

import re
from collections.abc import Mapping

from weightsmith.diagnostics.errors import InputError, listing
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.interop.adapters.adapter import (
    ADAPTER_CONFIG,
    MERGE_IN_PEFT,
    Adapter,
)
from weightsmith.weights.interop.adapters.changes import Change, LoraChange, TokenRows
from weightsmith.weights.interop.adapters.dialects import peft_experts
from weightsmith.weights.interop.adapters.dialects.parts import (
    Parts,
    by_module,
    change_from,
    check_floats,
    rank_for_alpha,
)
from weightsmith.weights.interop.adapters.dialects.peft_settings import (
    check_settings,
    listed,
    rank_of,
    scale_of,
)
from weightsmith.weights.interop.adapters.names import PREFIX, TASK_HEAD
from weightsmith.weights.io.formats.side_files import Json
from weightsmith.weights.roles import is_head_weight
from weightsmith.weights.tensor.lazy import LazyTensor

_FACTOR = re.compile(r"(^|\.)(lora_|hada_|lokr_|trainable_tokens_)")
_WRAPPER = re.compile(
    r"\.(base_layer|token_adapter|original_module|modules_to_save(\.default)?)(?=\.)"
)
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
_KINDS = {"LORA": "LoRA", "LOHA": "LoHa", "LOKR": "LoKr"}


def read(stored: Checkpoint, settings: Json) -> Adapter:
    check_settings(settings)
    factors, overwritten, copies, token_rows = Parts(), Parts(), Parts(), dict[str, TokenRows]()
    saved = listed(settings, "modules_to_save")
    for key, tensor in stored.items():
        name = key.removeprefix(PREFIX)
        plain = _WRAPPER.sub("", name)
        if name.endswith(TOKEN_ROWS):
            module = name.removesuffix(TOKEN_ROWS)
            token_rows[module] = _token_rows(module, tensor, settings)
        elif _FACTOR.search(name):
            factors[name] = tensor
        else:
            trained = is_within(name, saved) or TASK_HEAD.fullmatch(name)
            place = copies if trained and ".original_module." not in name else overwritten
            # peft may save a trained copy twice; the shorter name is the one that it loads.
            if plain not in place or name == plain:
                place[plain] = tensor
    if settings.get("trainable_token_indices") and not token_rows:
        raise InputError("It lacks the rows that trainable_token_indices calls for. Save it again.")
    changes = _changes(by_module(factors), settings)
    if both := changes.keys() & token_rows.keys():
        raise InputError(f"{listing(both)} has both factors and trained rows. {MERGE_IN_PEFT}")
    return Adapter(changes, stored, settings, "peft", overwritten, copies, token_rows)


def is_within(name: str, modules: list[str]) -> bool:
    return any(f".{module}." in f".{name}" for module in modules)


def _token_rows(module: str, rows: LazyTensor, settings: Json) -> TokenRows:
    indices = settings.get("trainable_token_indices")
    if isinstance(indices, dict):
        indices = next((x for name, x in indices.items() if module.endswith(name)), None)
    check_floats(module, [rows])
    if (
        not isinstance(indices, list)
        or not all(type(index) is int and index >= 0 for index in indices)
        or rows.ndim != 2
        or not rows.shape[0] == len(indices) == len(set(indices))
    ):
        raise InputError(
            f"trainable_token_indices should list one token for each of the {rows.shape[0]} "
            f"trained rows of {module}. Mend {ADAPTER_CONFIG}."
        )
    return TokenRows(tuple(indices), rows)


def _changes(modules: Mapping[str, Parts], settings: Json) -> dict[str, Change]:
    changes: dict[str, Change] = {}
    for module, parts in modules.items():
        owner = peft_experts.owner_of(module)
        parameters = peft_experts.targeted_parameters(owner, settings)
        if not parameters or _is_targeted(module, settings):
            _check_targeted(module, settings)
            changes[module] = configured_change(module, parts, settings)
            continue
        wrappers = peft_experts.wrappers(owner, parameters)
        if module not in wrappers or not wrappers.keys() <= modules.keys():
            raise InputError(
                f"The factors of {owner} are not those that target_parameters calls for, "
                f"{listing(parameters)}. Mend that list."
            )
        name = f"{owner}.{wrappers[module]}"
        if parameters == ["weight"]:
            changes[owner] = configured_change(name, parts, settings)
        else:
            changes |= _experts(name, parts, settings)
    return changes


def _experts(name: str, parts: Parts, settings: Json) -> dict[str, LoraChange]:
    pair, rank = change_from(name, parts, scale_of(settings, name)), rank_of(settings, name)
    is_plain = set(parts) == {"lora_A", "lora_B"} and len(pair.shape) == 2
    if not isinstance(pair, LoraChange) or not is_plain or rank % 1 or pair.rank % rank:
        raise InputError(
            f"The factors of {name} are not those of experts of rank {rank:g}. Mend r or "
            "rank_pattern, or save the adapter again."
        )
    return peft_experts.each_expert(name, pair, int(rank))


def configured_change(module: str, parts: Parts, settings: Json) -> Change:
    """The change with the scale that the settings give it. The two must agree."""
    change = change_from(module, parts, scale_of(settings, module))
    options = {"use_dora": "lora_magnitude_vector", "lora_bias": "lora_B.bias"}
    for option, part in options.items():
        if bool(settings.get(option)) != (part in parts):
            raise InputError(
                f"{module} has {listing(parts)}, but with {option}: {bool(settings.get(option))} "
                f"its config calls for {'no ' * (part in parts)}{part}. Save it again."
            )
    if change.kind != _KINDS[settings["peft_type"]]:
        raise InputError(f"{module} is {change.kind}, but peft_type is {settings['peft_type']}.")
    rank, wanted = rank_for_alpha(change), rank_of(settings, module)
    if rank not in (None, wanted):
        raise InputError(
            f"{module} has rank {rank}, but its config gives it {wanted:g}, so its scale is not "
            "known. Mend r or rank_pattern."
        )
    return change


def _is_targeted(module: str, settings: Json) -> bool:
    if isinstance(pattern := settings.get("target_modules"), str):
        try:
            return re.fullmatch(pattern, module) is not None
        except re.error as error:
            raise InputError(f"target_modules is not a valid regex: {error}.") from error
    return any(f".{module}".endswith(f".{x}") for x in listed(settings, "target_modules"))


def _check_targeted(module: str, settings: Json) -> None:
    implied = settings.get("ensure_weight_tying") and is_head_weight(f"{module}.weight")
    if listed(settings, "target_modules") and not implied and not _is_targeted(module, settings):
        raise InputError(
            f"It has factors for {module}, which target_modules in {ADAPTER_CONFIG} leaves out, "
            "so peft would ignore them. Mend that list."
        )
