"""Which tensors of a training checkpoint are the model's, and what the model calls them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TypeVar

from weightsmith.diagnostics.errors import InputError, listing, warn
from weightsmith.weights.io.formats.pytorch import TRAINING_STATE, WRAPPERS

Value = TypeVar("Value")
Keys = tuple[str, ...]  # those that lead to a tensor through nested dictionaries

_OF_THE_TRAINER = re.compile(
    r"(train(er|ing)?_state|data_?loader|param_groups|(optimizer|rng_state)\w*)", re.IGNORECASE
)
_MOMENTS = ("exp_avg", "exp_avg_sq", "momentum_buffer")
_INSERTED = re.compile(
    r"(?<![^.])(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod|_forward_module)\."
)


def model_entries(label: str, paths: Mapping[str, Keys], scalars: set[str]) -> dict[str, str]:
    """For each of the model's tensors, its stored name and its name within the state dictionary."""
    # An optimizer may be saved under any key, but its moments give it away.
    optimizers = {
        keys[: keys.index("state")]
        for keys in paths.values()
        if keys[-1] in _MOMENTS and "state" in keys[1:]
    } - {()}
    left = {
        name: keys
        for name, keys in paths.items()
        if not any(map(_is_training_state, keys[:-1] or keys))
        and not any(keys[: len(start)] == start for start in optimizers)
    }
    while outer := _container(label, left):
        inside = {name: keys[1:] for name, keys in left.items() if keys[0] == outer and keys[1:]}
        others = {left[name][0] for name in left.keys() - inside.keys() - scalars}
        if others:
            warn(f"{label}: using {outer!r}, and not {listing(map(repr, sorted(others)))}.")
        left = inside
    if not left:
        tops = dict.fromkeys(keys[0] for keys in paths.values())
        raise InputError(
            f"{label} holds no weights of a model, but only: {listing(tops) or 'nothing'}. Name "
            "the folder that holds the model."
        )
    return {name: ".".join(keys) for name, keys in left.items()}


def _is_training_state(key: str) -> bool:
    return bool(TRAINING_STATE.fullmatch(key) or _OF_THE_TRAINER.fullmatch(key))


def _container(label: str, paths: Mapping[str, Keys]) -> str | None:
    """The key of the dictionary that holds the whole model, if it lies within one."""
    containers = {keys[0] for keys in paths.values() if len(keys) > 1}
    usual = [key for key in (*WRAPPERS, "app") if key in containers]
    if len(usual) > 1:
        raise InputError(
            f"{label} has weights under each of {listing(map(repr, usual))}. Save the ones that "
            "you mean in a checkpoint of their own."
        )
    if usual:
        return usual[0]
    # The names in a state dictionary have dots, and those of loose counters do not.
    has_weights = any(len(keys) == 1 and "." in keys[0] for keys in paths.values())
    if len(containers) == 1 and not has_weights:
        return containers.pop()
    return None


def unwrapped(label: str, tensors: Mapping[str, Value]) -> dict[str, Value]:
    """The tensors, without what FSDP, DDP, `torch.compile` and the like add to their names."""
    names = [_INSERTED.sub("", name) for name in tensors]
    if flat := [name for name in names if name.endswith("flat_param")]:
        raise InputError(
            f"{label} holds FSDP's flattened parameters, such as {flat[0]}, and not their names "
            "or shapes. Save with SHARDED_STATE_DICT or FULL_STATE_DICT."
        )
    while prefix := _wrapper(names):
        names = [name.removeprefix(prefix) for name in names]
    if len(set(names)) < len(names):
        raise InputError(f"{label} has two tensors of one name, once their wrappers are removed.")
    return dict(zip(names, tensors.values(), strict=True))


def _wrapper(names: list[str]) -> str | None:
    for prefix in "module.", "app.model.", "model.":
        if names and all(name.startswith(prefix) for name in names):
            # Every name of a Llama with a tied head starts with its own `model.`.
            is_doubled = any(name.startswith(("model.model.", "model.lm_head.")) for name in names)
            if prefix != "model." or is_doubled:
                return prefix
    return None
