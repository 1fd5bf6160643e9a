"""An experiment's stages on a cluster. Workers leave their results in the folder's cache, where the
run finds them, so all that it does with a result is the same with a cluster and without."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from weightsmith.cluster.serving import SHARE_STORAGE
from weightsmith.cluster.spreading import Cluster
from weightsmith.config.composing import Source
from weightsmith.errors import InputError
from weightsmith.experiments.reading import read_experiment
from weightsmith.experiments.running import Runner
from weightsmith.experiments.store import Store
from weightsmith.weights.engine import configured

Stage = Callable[[Runner, Any], Any]


@dataclass
class Helper:
    """All that a worker needs to read the experiment for itself."""

    source: Source | None
    overrides: Sequence[str]
    keys: dict[str, Any]
    folder: Path
    fingerprint: str
    run: str = field(default_factory=lambda: uuid.uuid4().hex)  # a worker may outlive the run

    @cached_property
    def _store(self) -> Store:
        store = Store(self.folder, quiet=True)
        if not store.cache.is_dir():
            raise InputError(f"There is no {store.cache}. {SHARE_STORAGE}")
        store.join()
        return store

    @cached_property
    def _runner(self) -> Runner:
        runner = Runner(read_experiment(self.source, self.overrides, self.keys), self._store, True)
        if runner.fingerprint() != self.fingerprint:
            raise InputError(
                "The experiment has other data, code or settings there than here. Give every "
                "machine the same files, library versions and environment variables."
            )
        return runner

    def __call__(self, task: tuple[Stage, Any], cores: int) -> tuple[Any, set[str]]:
        stage, item = task
        torch.set_num_threads(cores)
        with configured(usual_threads=cores):
            self._runner.take_trained()
            return stage(self._runner, item), self._store.fresh


def spread(
    cluster: Cluster, helper: Helper, store: Store, stage: Stage, items: Sequence[Any], device: str
) -> Iterator[tuple[Any, Any]]:
    on_gpu = device.startswith("cuda") or (device == "auto" and cluster.gpus > 0)
    tasks = [(stage, item) for item in items]
    for (_, item), (result, fresh) in cluster.each(helper, tasks, on_gpu):
        store.fresh |= fresh
        yield item, result
