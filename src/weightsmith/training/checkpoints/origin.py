"""What a run started from that no config shows: the weights, and the user's own code.

A difference is warned of and not refused. A script that makes a model without a seed must still
resume after a kill, and so must a task whose fault has been mended.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

from weightsmith.data.hashing import hash_of
from weightsmith.errors import listing, warn
from weightsmith.models.family import Family
from weightsmith.tasks.task import Task
from weightsmith.training.checkpoints.store import Store, Stored
from weightsmith.training.settings import TrainConfig
from weightsmith.weights.live import raw_bytes

_DEEPEST = 4
_LONGEST = 1000  # a longer list is data and no setting
_NO_SETTINGS = "data", "run", "_example", "_changed_by_runs"
_INSTALLED = re.compile(rf"-packages/|^<frozen |^{re.escape(inspect.__file__.rpartition('/')[0])}/")


@dataclass(frozen=True)
class Origin:
    layers: str | None  # how a live model prints
    weights: str  # a checksum
    code: dict[str, str]  # a digest of each part, by the words that name it in a message
    attributes: dict[str, str]  # a digest of each of a live task's

    @classmethod
    def of(cls, config: TrainConfig, task: Task, family: Family) -> Self:
        model = family.module
        code = {
            "the task's code": _digest(_methods([type(task)])),
            "the model's code": _digest(_methods(map(type, model.modules()))),
        }
        attributes = _attributes(task) if config.task.is_live else {}
        for name in sorted(attributes.keys() - task._changed_by_runs):
            code[f"the task's `{name.lstrip('_')}`"] = attributes[name]
        layers = None
        if config.model.is_live:
            text = re.sub(r"0x[0-9a-f]+", "", repr(model))  # without addresses
            layers = hashlib.sha256(text.encode()).hexdigest()[:12]
        base = frozen_base(family)  # which has a checksum of its own
        tensors = model.state_dict(keep_vars=True).items()
        own = {name: x for name, x in tensors if isinstance(x, torch.Tensor) and x not in base}
        return cls(layers, _checksum(own), code, attributes)

    def note_own_changes(self, task: Task) -> None:
        """What the run did to a live task is no change by its user, if it is given again."""
        now = _attributes(task) if self.attributes else {}
        if changed := {name for name, x in now.items() if self.attributes.get(name) != x}:
            task._changed_by_runs |= changed

    def record(self, stored: Stored | None) -> dict[str, Any]:
        """For a manifest. A resumed run still stems from its first weights."""
        first = stored.header.get("origin", {}) if stored else {}
        weights = first.get("weights", self.weights)
        return {"weights": weights, "python": sys.implementation.cache_tag, "code": self.code}

    def warn_of_changes(self, stored: Stored, store: Store) -> None:
        if not (old := stored.header.get("origin")):
            return
        folder, step = stored.folder.parent.parent, stored.header["step"]
        advice = "To train afresh, add `overwrite=True` or --overwrite, or choose a new folder."
        if self.weights != old["weights"] and self.weights not in _trained(stored, store):
            warn(
                f"The run in {folder} started from other weights than this model has. They are "
                f"replaced by the run's, of step {step:,}. {advice}"
            )
        changed = [name for name, x in self.code.items() if old["code"].get(name, x) != x]
        # Another version of Python has other instructions.
        if changed and old["python"] == sys.implementation.cache_tag:
            warn(
                f"The run in {folder} took its {step:,} steps before a change to "
                f"{listing(changed)}. They are kept as they are. {advice}"
            )


def frozen_base(family: Family) -> set[torch.nn.Parameter]:
    """The weights under an adapter. They are loaded afresh each time, so no checkpoint has them."""
    if family.adapter is None:
        return set()
    frozen = {x for x in family.module.parameters() if not x.requires_grad}
    return frozen - set(family.head_parameters())


def _trained(latest: Stored, store: Store) -> Iterator[str]:
    """A live model that the run itself has trained is left with its last weights or its best."""
    yield _checksum(latest.read("model")["model"])
    best_step = latest.read("run")["run"]["state"]["best_step"]
    if best_step is not None and (best := store.latest(best_step)):
        yield _checksum(best.read("model")["model"])


def _attributes(task: Task) -> dict[str, str]:
    return {name: _digest(x) for name, x in vars(task).items() if name not in _NO_SETTINGS}


def _checksum(weights: Mapping[str, Any]) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        if isinstance(x := weights[name], torch.Tensor) and not torch.nn.parameter.is_lazy(x):
            digest.update(raw_bytes(x.to_dense()))
    return digest.hexdigest()


def _digest(value: Any) -> str:
    return hash_of(_plain(value, _DEEPEST)).hex()[:12]


def _plain(value: Any, depth: int) -> Any:
    """Settings and functions by their content, and any other object by its class."""
    if isinstance(value, str | bytes | float | int | None):
        return value
    if inspect.iscode(value):  # its instructions, which comments and layout do not change
        return [value.co_code, value.co_names, [_plain(x, _DEEPEST) for x in value.co_consts]]
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    if depth and isinstance(value, dict | list | tuple) and len(value) <= _LONGEST:
        return [_plain(x, depth - 1) for x in (value.items() if type(value) is dict else value)]
    if depth and isinstance(value, functools.partial):
        return [_plain(x, depth - 1) for x in (value.func, value.args, value.keywords)]
    if depth and inspect.isfunction(value) and _is_users(value):
        return [_plain(x, depth - 1) for x in (value.__code__, value.__defaults__)]
    return value.__name__ if inspect.isroutine(value) else type(value).__name__


def _methods(classes: Iterable[type]) -> dict[str, Any]:
    found = (
        (f"{kind.__name__}.{name}", function)
        for each in dict.fromkeys(classes)
        for kind in each.__mro__
        for name, function in _functions(kind)
        if _is_users(function)
    )
    return dict(sorted(found, key=lambda item: item[0]))


def _functions(kind: type) -> Iterator[tuple[str, Any]]:
    for name, member in vars(kind).items():
        if isinstance(member, staticmethod | classmethod | property):
            member = member.fget if isinstance(member, property) else member.__func__
        if inspect.isfunction(member) and inspect.isfunction(inner := inspect.unwrap(member)):
            yield name, inner


def _is_users(function: Any) -> bool:
    is_ours = (function.__module__ or "").startswith("weightsmith.")
    return not is_ours and not _INSTALLED.search(function.__code__.co_filename)
