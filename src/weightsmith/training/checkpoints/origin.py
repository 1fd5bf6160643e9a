"""What a run started from that no config shows: the weights, the data and the user's own code."""

from __future__ import annotations

import hashlib
import inspect
import json
import re
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch

from weightsmith.config.components import Component
from weightsmith.data.fingerprints import of_source
from weightsmith.data.splits import Phase
from weightsmith.diagnostics.errors import WeightsmithNote, listing, warn
from weightsmith.models.family import Family
from weightsmith.models.fingerprints import own_layers_of
from weightsmith.models.hollow import is_hollow
from weightsmith.runtime.fingerprint import (
    Fingerprint,
    Snapshots,
    beyond_text,
    files,
    fingerprint,
    settings_of,
    stand_in,
)
from weightsmith.tasks.task import Task
from weightsmith.training.checkpoints.changes import START_AFRESH, CannotResumeError
from weightsmith.training.checkpoints.folder import CheckpointFolder, Stored
from weightsmith.training.run import Run
from weightsmith.training.settings import TrainConfig
from weightsmith.weights.io.sharded.own import MANIFEST
from weightsmith.weights.tensor.torch_tensors import raw_bytes

_NO_SETTINGS = "data", "run", "_example", "_columns", "_inputs", "_starting_model"
_HELD = "optimizer", "dataset", "data_source"
_HOOK, _MODEL = "the hook ", "the model's code or config"
_PYTHON = sys.implementation.cache_tag

stand_in.register(Run, lambda _: None)  # what it holds is the state, which a checkpoint has


@dataclass
class Origin:
    layers: str | None  # how a live model prints
    weights: str  # a checksum
    # How to take each part's fingerprint, by the words that name it in a message.
    _parts: dict[str, Callable[[], Fingerprint]]
    _taken: dict[str, Fingerprint]
    # Weights that were drawn without a seed do not count, as any others are as good.
    is_random: bool = False  # all were
    loaded_weights: str | None = None  # where only some were, the checksum of the rest
    _earlier: dict[str, Any] = field(default_factory=dict)  # the record of the run that is resumed

    @classmethod
    def of(
        cls, config: TrainConfig, task: Task, family: Family, drawn: Collection[torch.Tensor]
    ) -> Self:
        model, layers = family.module, None
        if config.model.is_live:
            text = re.sub(r"0x[0-9a-f]+", "", repr(model))  # without addresses
            layers = hashlib.sha256(text.encode()).hexdigest()[:12]
        base = frozen_base(family)  # which has a checksum of its own
        tensors = model.state_dict(keep_vars=True).items()
        own = {name: x for name, x in tensors if isinstance(x, torch.Tensor) and x not in base}
        if is_hollow():  # a checksum of so many zeros would only take time
            own = {}
        parts = dict(_parts(config, task, family))
        # The model is looked at now, before it is spread over the ranks.
        origin = cls(layers, _checksum(own), parts, {_MODEL: parts[_MODEL]()})
        if drawn and all(x in drawn for x in config.model.entry.parameters()):
            origin.is_random = True
        elif drawn:
            origin.loaded_weights = _checksum({n: x for n, x in own.items() if x not in drawn})
        return origin

    def take_fingerprints(self, folder: Path, resources: ExitStack) -> None:
        snapshots = Snapshots(folder)
        for name, part in self._parts.items():
            self._taken[name] = snapshots.take(name, part, self._taken.get(name))
        resources.callback(snapshots.note_own_changes)

    def use_key(self, key: Fingerprint) -> None:
        """An experiment has taken the fingerprint of all that an expert's training uses."""
        self._taken = {"the experiment": key}

    def record(self) -> dict[str, Any]:
        """For a manifest. A resumed run still stems from its first weights."""
        whole = fingerprint(*self._taken.values())
        return {
            "weights": self._earlier.get("weights", self.weights),
            "is_random": self._earlier.get("is_random", self.is_random),
            "loaded_weights": self._earlier.get("loaded_weights", self.loaded_weights),
            "python": _PYTHON,
            "fingerprints": dict(self._taken),
            "details": whole.sources.details,
            "files": self._earlier.get("files", {}) | whole.files(),
        }

    def go_on_from(self, stored: Stored) -> None:
        old = stored.header.get("origin", {})
        of_start = "weights", "is_random", "loaded_weights"
        self._earlier = {key: old[key] for key in of_start if key in old}
        changed = fingerprint(*self._taken.values()).changed_files(old.get("files", {}))
        if not changed:
            self._earlier["files"] = old.get("files", {})

    def check(self, stored: Stored, checkpoints: CheckpointFolder, allow_changes: bool) -> None:
        """Refuse to go on from a checkpoint that other code, data or weights have made."""
        if not (changes := list(self._changes(stored, checkpoints))):
            return
        folder, step = stored.folder.parent.parent, stored.header["step"]
        if allow_changes:
            for change in changes:
                warn(f"The first {step:,} steps are kept, as you asked. {change}", WeightsmithNote)
            return
        raise CannotResumeError.because(
            f"The run in {folder} took its {step:,} steps with other code, data or weights.",
            f"Undo these changes, or {START_AFRESH}. To keep those steps all the same, as after "
            "mending a crash, add `allow_changes=True` or --allow-changes.",
            *changes,
        )

    def _starts_like(self, old: Mapping[str, Any]) -> bool:
        if self.is_random and old.get("is_random"):
            return True
        if self.loaded_weights and self.loaded_weights == old.get("loaded_weights"):
            return True
        return bool(self.weights == old.get("weights", self.weights))

    def _changes(self, stored: Stored, checkpoints: CheckpointFolder) -> Iterator[str]:
        old = stored.header.get("origin", {})
        if not self._starts_like(old) and self.weights not in _trained(stored, checkpoints):
            yield (
                "The starting weights differ. If the script draws them at random, call "
                "`torch.manual_seed` before it builds the model."
            )
        if "fingerprints" not in old:  # version 0.1.0 stored none
            parts = [x for name, x in self._taken.items() if not name.startswith(_HOOK)]
            if edited := fingerprint(*parts).edited_since(stored.folder / MANIFEST):
                yield f"Edited since the checkpoint: {listing(edited)}."
            return
        for name, now in self._taken.items():
            then = old["fingerprints"].get(name)
            if then is None:  # hooks may come and go, and a run may add attributes to a task
                continue
            if now.sources.code and old["python"] != _PYTHON:
                yield f"Under another version of Python, {name} cannot be compared."
            elif now != then:
                details = now.sources.details.items()
                named = [what for what, x in details if old["details"].get(what, x) != x]
                if named:
                    yield f"There is a change to {name}: {listing(named)}."
                else:
                    yield f"There is a change to {name}."
            elif now.sources.unknown and name in self._parts:
                hidden = listing(sorted(now.sources.unknown))
                yield f"It cannot be told whether {hidden} in {name} is as it was."
        if changed := fingerprint(*self._taken.values()).changed_files(old["files"]):
            yield f"There is a change to files that the run has read: {listing(changed)}."


def files_read(checkpoint: Path | None) -> dict[str, str | None]:
    """The digests of the files that the user's code read up to that checkpoint."""
    if checkpoint is None:
        return {}
    manifest = json.loads((checkpoint / MANIFEST).read_bytes())
    return dict(manifest.get("origin", {}).get("files", {}))


def of_hooks(*hooks: Any) -> Fingerprint:
    """Environment variables and paths tell a hook where it runs and reports, so they do not count.
    The files that it reads do."""
    return fingerprint(*hooks, environment=False, paths=False)


def attributes_of_task(task: Task) -> dict[str, Any]:
    return {name: x for name, x in sorted(vars(task).items()) if name not in _NO_SETTINGS}


def _parts(
    config: TrainConfig, task: Task, family: Family
) -> Iterator[tuple[str, Callable[[], Fingerprint]]]:
    """The config's plain values are left out. They are compared one by one, and some may change."""
    yield "the task's code", lambda: fingerprint(type(task), _built_from(config.task, "data"))
    if config.task.is_live:
        yield "which attributes the task has", lambda: fingerprint([*attributes_of_task(task)])
        for name in attributes_of_task(task):
            shown = name if hasattr(task, name.lstrip("_")) else name.lstrip("_")
            yield f"the task's `{shown}`", partial(_of_attribute, task, name)
    for phase in Phase.TRAIN, Phase.VALID:
        dataset = getattr(task.data, phase, None)
        yield f"the {phase} data", _once_unless_users(partial(of_source, dataset))
    builder = _built_from(config.model, "path", "start_from")
    yield _MODEL, lambda: fingerprint(builder, own_layers_of(family.module))
    yield "the tokenizer or processor", _once_unless_users(partial(_of_inputs, family))
    train = config.loaders.train
    yield (
        "the collator or sampler",
        lambda: fingerprint(*map(_by_itself, (train.collate, train.sampler))),
    )
    updating = [*config.named_optimizers().values(), config.scheduler, *config.gradient_handlers]
    yield (
        "the optimizer, scheduler or gradient handlers",
        lambda: fingerprint(*map(_by_itself, updating)),
    )
    for hook in config.hooks:
        kind = type(hook.entry) if hook.is_live else hook.entry
        yield f"{_HOOK}{hook.name}", partial(of_hooks, kind)


def _of_attribute(task: Task, name: str) -> Fingerprint:
    return fingerprint(getattr(task, name, None))


def _built_from(component: Component, *without: str) -> list[Any]:
    if component.is_live:
        return []
    return [*beyond_text(settings_of(component, without))]


def _by_itself(component: Component | None) -> Any:
    """A live one without the weights or the data that it holds, which count apart."""
    if component is None:
        return []
    if not component.is_live:
        return _built_from(component)
    entry = component.entry
    if isinstance(entry, torch.optim.Optimizer):
        return type(entry)
    if inspect.isroutine(entry) or isinstance(entry, partial) or not hasattr(entry, "__dict__"):
        return entry
    return type(entry), {name: x for name, x in vars(entry).items() if name not in _HELD}


def _of_inputs(family: Family) -> Fingerprint:
    with tempfile.TemporaryDirectory() as folder:
        family.inputs.save(Path(folder))
        return fingerprint(files.content(Path(folder)), paths=False)


def _once_unless_users(compute: Callable[[], Fingerprint]) -> Callable[[], Fingerprint]:
    """Only the user's code changes data as it runs, so other data need not be read at the end."""
    taken: list[Fingerprint] = []

    def take() -> Fingerprint:
        if not taken or taken[0].sources.code:
            taken[:] = [compute()]
        return taken[0]

    return take


def frozen_base(family: Family) -> set[torch.nn.Parameter]:
    """The weights under an adapter. They are loaded afresh each time, so no checkpoint has them."""
    if family.adapter is None:
        return set()
    frozen = {x for x in family.module.parameters() if not x.requires_grad}
    return frozen - set(family.head_parameters())


def _trained(latest: Stored, checkpoints: CheckpointFolder) -> Iterator[str]:
    """A live model that the run itself has trained is left with its last weights or its best."""
    yield _checksum(latest.read("model")["model"])
    best_step = latest.read("run")["run"]["state"]["best_step"]
    if best_step is not None and (best := checkpoints.latest(best_step)):
        yield _checksum(best.read("model")["model"])


def _checksum(weights: Mapping[str, Any]) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        if isinstance(x := weights[name], torch.Tensor) and not torch.nn.parameter.is_lazy(x):
            digest.update(raw_bytes(x.to_dense()))
    return digest.hexdigest()
