"""The stage that trains a model on one task."""

from __future__ import annotations

import copy
import json
import math
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from weightsmith.config.components import checked
from weightsmith.data.splits import Phase
from weightsmith.errors import WeightsmithError
from weightsmith.experiments.keys import identity
from weightsmith.experiments.settings import TaskEntry
from weightsmith.experiments.store import Store
from weightsmith.models import MODELS
from weightsmith.models.pool import ModelPool
from weightsmith.tasks import TASKS
from weightsmith.tasks.task import Task
from weightsmith.training.api import check_training, run_training
from weightsmith.training.folder import CHECKPOINTS, METRICS, MODEL
from weightsmith.training.settings import Export, TrainConfig, Training
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.loading import load
from weightsmith.weights.output.destination import as_output_error
from weightsmith.weights.output.layout import HEAD_FILE

MOST_POINTS = 200  # of a curve
# These change how fast a run goes and what it logs, but not what it learns.
_IDLE = (
    "log",
    "checkpoint",
    "compile",
    "activation_checkpointing",
    "parallel",
    "variables",
    "device",
)
_IDLE_IN_LOADERS = "num_workers", "pin_memory", "timeout", "prefetch_factor", "persistent_workers"
_ONLY_SCORING = "metrics", "max_new_tokens", "until"


def task_identity(entry: TaskEntry, task: Task, hashes: list[str | None]) -> Any:
    """The data counts by its `hashes`, wherever it lies. A stream has none, and counts by name."""
    if entry.task.is_live:
        return [identity(task), hashes]
    return identity(entry.task, without=["data"] if all(hashes) else []) | {"hashes": hashes}


@dataclass(frozen=True)
class Trainee:
    """An expert or a base that is to be trained."""

    kind: str
    name: str
    folder: Path
    entry: TaskEntry
    task: Task
    training: Training
    hashes: dict[str, str]

    def key(self, store: Store, model: Any) -> str:
        training = self.training
        settings = identity(training, without=_IDLE)
        loaders = {
            phase: {k: v for k, v in own.items() if k not in _IDLE_IN_LOADERS}
            for phase, own in settings.pop("loaders", {}).items()
            if phase in (Phase.TRAIN, Phase.VALID)
        }
        phases = [phase for phase in (Phase.TRAIN, Phase.VALID) if self.task._has(phase)]
        task = task_identity(self.entry, self.task, [*map(self.hashes.get, phases)])
        export = training.checkpoint.export
        follows_score = export is Export.BEST or training.hooks or "Plateau" in str(settings)
        if isinstance(task, dict) and not follows_score:
            task = {key: value for key, value in task.items() if key not in _ONLY_SCORING}
        loaders = {phase: own for phase, own in loaders.items() if own}
        return store.key("train", model, task, settings, loaders, export)

    def found(self, store: Store, key: str) -> Checkpoint | None:
        checkpoint = store.model_at(self.folder / MODEL, key)
        is_whole = checkpoint and store.record(key)["head"] == _head_key(store, self.folder)
        return checkpoint if is_whole else None

    def check(self, models: ModelPool) -> None:
        check_training(self._config(models))

    def run(self, store: Store, key: str, models: ModelPool, quiet: bool) -> Checkpoint:
        """It trains in a folder apart, so an earlier model stays until the new one is whole."""
        if not (cached := self.found(store, key)):
            work, started = store.cache / f"training-{key}", time.perf_counter()
            run = run_training(self._config(models), (), {}, work, quiet)
            if run.stop_reason is None:
                raise WeightsmithError("Training was interrupted. The same command goes on.")
            spans = {name: x.own_seconds for name, x in run.profile.spans.items() if x.calls}
            # The steps before an interruption count too.
            earlier = max(0.0, run._state.seconds - run.profile.seconds)
            record = {"seconds": time.perf_counter() - started + earlier, "spans": spans}
            hashes = {"hash": store.digest(load(work / MODEL)), "head": _head_key(store, work)}
            store.remember(key, record | hashes)
            self._publish(store, work)
        store.note(self.kind, self.name, key, cached is not None)
        return cached or load(self.folder / MODEL)

    def curves(self) -> dict[str, list[tuple[int, float]]]:
        points: dict[str, list[tuple[int, float]]] = {}
        shown = "train/loss", "valid/loss", f"valid/{self.task.monitor}"
        with suppress(OSError, ValueError, LookupError, TypeError):  # the page can do without
            for line in map(json.loads, (self.folder / METRICS).read_text().splitlines()):
                for name in dict.fromkeys(name for name in shown if line.get(name) is not None):
                    points.setdefault(name, []).append((int(line["step"]), float(line[name])))
        return {
            name: own[:: -math.ceil(len(own) / MOST_POINTS)][::-1] for name, own in points.items()
        }

    def _config(self, models: ModelPool) -> TrainConfig:
        """The trainer never sees the test split."""
        task = copy.copy(self.task)
        task.data = task.data and replace(task.data, test=None)
        family = models._family(task._head(is_needed=models._builder.takes_heads), trains=True)
        parts: dict[str, Any] = {"model": checked(MODELS, family), "task": checked(TASKS, task)}
        given = {name: getattr(self.training, name) for name in self.training.model_fields_set}
        return TrainConfig.model_construct(**given, **parts)

    def _publish(self, store: Store, work: Path) -> None:
        with as_output_error(self.folder):
            shutil.rmtree(old := store.cache / "replaced", ignore_errors=True)
            self.folder.parent.mkdir(exist_ok=True)
            if self.folder.exists():
                self.folder.rename(old)
            work.rename(self.folder)
            (self.folder / ".lock").unlink(missing_ok=True)
            for spent in old, self.folder / CHECKPOINTS:
                shutil.rmtree(spent, ignore_errors=True)


def _head_key(store: Store, folder: Path) -> str:
    file = folder / MODEL / HEAD_FILE
    return store.key(file.read_bytes() if file.is_file() else None)
