"""What the stages of one process work with: the models and data, the cache and the executor."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch

from weightsmith.diagnostics.errors import InputError, WeightsmithError
from weightsmith.evaluation.evaluator import Heads
from weightsmith.experiments.experts import trainings_of
from weightsmith.experiments.fit_cache import MergeCache
from weightsmith.experiments.folder import OutputFolder
from weightsmith.experiments.keys import Keys
from weightsmith.experiments.merges import MergePlanner
from weightsmith.experiments.reading import Experiment, experiment_of
from weightsmith.experiments.shipping import files_for_use
from weightsmith.fusion.api import MergeFitter, TrialJob
from weightsmith.reports.results import Flag
from weightsmith.runtime.executor import Executor, LocalExecutor
from weightsmith.runtime.executor.cluster import RayExecutor
from weightsmith.runtime.executor.worker import SHARE_STORAGE
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.engine.engine import EngineSettings, current_settings
from weightsmith.weights.engine.reuse import Reuse, reusing
from weightsmith.weights.io.formats.side_files import SideFiles
from weightsmith.weights.loading import load


class Journal(NamedTuple):
    """What a run has learnt so far, on any machine. It travels with each job, and back."""

    fresh_keys: set[str]  # that were computed in this run
    used_folders: set[str]  # of statistics and refined weights, which must not be cleared away
    flags: dict[str, Flag]  # the warnings that have been shown


class _OpenSearch(NamedTuple):
    name: str
    fitter: MergeFitter
    reuse: Reuse  # what its trials have in common, such as factorisations


class Workspace:
    """A worker that is sent one builds its own, from the experiment as it was at the start."""

    def __init__(
        self, experiment: Experiment, folder: OutputFolder, executor: Executor | None = None
    ) -> None:
        self.experiment, self.evaluator = experiment, experiment.evaluator
        self.models = experiment.evaluator.models
        self.folder, self.cache = folder, folder.cache
        self.executor = executor or LocalExecutor()
        self.engine_settings = current_settings()
        self.keys = Keys(experiment, folder)
        self.trainings = trainings_of(experiment, folder, self.keys)
        self.planner = MergePlanner(experiment)
        self.inputs: dict[str, Checkpoint] = {}  # the base and the experts, as recipes name them
        self._trained: set[str] = set()  # those that `models` has
        self._files: SideFiles | None = None
        self._search: _OpenSearch | None = None
        if isinstance(executor, RayExecutor):
            # Now, as live objects may change once they are used.
            self._for_workers = _WorkerSetup(
                document=executor.pickled(experiment.document),
                folder=folder.path.absolute(),
                run_id=self.cache.run_id,
                fingerprint=self.keys.of_all(),
                snapshots=dict(folder.snapshots.at_start),
                engine_settings=self.engine_settings,
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return _workspace_of_worker, (self._for_workers,)

    def use_trained(self, name: str) -> None:
        """From now on, `models` has the model that was trained under this name."""
        if name in self._trained:
            return
        training = self.trainings[name]
        found = training.find(self.models.base)
        if found is None:
            raise WeightsmithError(
                f"The cluster has trained {name}, but {training.path} does not hold that model "
                "here. Check that all machines share this folder."
            )
        self.models.set(name, found.model.value)
        self._trained.add(name)

    def use_inputs(self, copied: Collection[str]) -> None:
        """Fill `inputs`, only once, since merges tell their models apart by identity."""
        if not self.inputs:
            self.inputs = {name: self.models[name] for name in self.experiment.models}
            self.inputs |= {name: load(self.folder.place("inputs", name)) for name in copied}

    def files_for_use(self, heads: Heads) -> SideFiles:
        """The files beside the weights, which are the same for every merge."""
        if self._files is None:
            self._files = files_for_use(self.experiment, heads)
        return self._files

    def open_merge(
        self,
        name: str,
        heads: Heads,
        map_trials: Callable[[Sequence[TrialJob]], object] | None = None,
    ) -> tuple[MergeFitter, MergeCache]:
        self._search = None  # first, as it may hold much memory
        cache = MergeCache(self.folder, self.keys, heads)
        fitter = self.planner.fitter(name, self.inputs, heads, cache, map_trials)
        if fitter.searches:
            self._search = _OpenSearch(name, fitter, Reuse())
        return fitter, cache

    def fitter_for_trials(self, name: str, heads: Heads) -> MergeFitter:
        """A worker keeps one search open from trial to trial."""
        if self._search and self._search.name == name:
            return self._search.fitter
        return self.open_merge(name, heads)[0]

    def reusing_for(self, name: str, is_last_use: bool = False) -> AbstractContextManager[None]:
        """Within the block, the merges of one search share the work that they have in common."""
        search = self._search
        if search is None or search.name != name:
            return nullcontext()
        if is_last_use:
            self._search = None
        return reusing(search.reuse)

    def report_failure(self, merge: str, cause: str) -> str:
        """Tell the user, and return the cause as the results give it."""
        if merge not in self.experiment.merges:
            self.folder.say(f"Writing {merge} failed. The rest goes on.")
            return cause
        self.folder.say(f"The merge {merge} failed. The others go on.")
        path = self.folder.place("merges", merge)
        if path.exists():
            return f"{cause} Do not use what is in {path}."
        return cause

    def journal(self) -> Journal:
        return Journal(self.cache.fresh, self.folder.used, self.planner.flags)

    def catch_up(self, journal: Journal) -> None:
        """Learn what another process has done."""
        self.cache.fresh.update(journal.fresh_keys)
        self.folder.used.update(journal.used_folders)
        self.planner.flags.update(journal.flags)
        self.folder.look_again()

    @contextmanager
    def limited_to(self, cores: int | None) -> Iterator[None]:
        """A worker keeps to its share of its machine, and to the run's limits."""
        if cores is None:
            yield
            return
        torch.set_num_threads(cores)
        with self.engine_settings.applied(cores):
            yield


class _WorkerSetup(NamedTuple):
    document: bytes
    folder: Path
    run_id: str
    fingerprint: str
    snapshots: dict[tuple[str, str], str]
    engine_settings: EngineSettings


def _workspace_of_worker(setup: _WorkerSetup) -> Workspace:
    folder = OutputFolder(setup.folder, quiet=True)
    if not folder.cache.folder.is_dir():
        raise InputError(f"There is no {folder.cache.folder}. {SHARE_STORAGE}")
    folder.cache.join(setup.run_id)
    folder.snapshots.at_start.update(setup.snapshots)
    workspace = Workspace(experiment_of(pickle.loads(setup.document), ""), folder)
    if workspace.keys.of_all() != setup.fingerprint:
        raise InputError(
            "The experiment has other data, code or settings there than here. Give every "
            "machine the same files and library versions."
        )
    workspace.engine_settings = setup.engine_settings
    return workspace
