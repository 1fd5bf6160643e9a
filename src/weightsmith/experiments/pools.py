"""From an experiment file to its pools of models and of tasks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from weightsmith.config.composing import Source, compose
from weightsmith.config.documents import Document, Keys
from weightsmith.config.spec import validate
from weightsmith.data.splits import Phase
from weightsmith.errors import InputError, Problems
from weightsmith.evaluation.pool import TaskPool
from weightsmith.experiments.settings import Experiment
from weightsmith.models.devices import find_device
from weightsmith.models.pool import ModelPool
from weightsmith.reports.results import BASE


@dataclass(frozen=True)
class Pools:
    name: str
    settings: Experiment
    document: Document
    models: ModelPool
    tasks: TaskPool

    def to_train(self) -> list[str]:
        """A task with neither an expert nor training data is only scored."""
        given = self.settings.given_experts()
        return [
            name
            for name, task in self.tasks.items()
            if name not in given and task.data and task._has(Phase.TRAIN)
        ]


def read_experiment(
    source: Source | None, overrides: Sequence[str], keys: Mapping[str, Any]
) -> Pools:
    """Every model's headers and all the data are read, and all faults are raised together."""
    document = compose({} if source is None else source, keys, overrides=overrides)
    if not document.data.keys() & {"tasks", "base"} and "merge_method" in document.data:
        raise InputError(f"{document.label} is a recipe. Run it with `weightsmith merge`.")
    if "task" in document.data and "tasks" not in document.data:
        raise InputError(
            f"{document.where('task')}: An experiment has `tasks`, by name. For one `task`, use "
            "`weightsmith train`."
        )
    settings, problems = validate(Experiment, document), Problems()
    with problems.collecting(document.where("evaluate", "device")):
        find_device(settings.evaluate.device)
    with problems.collecting():
        models = _model_pool(settings, document)
    with problems.collecting():
        blocks = {name: entry.task for name, entry in settings.tasks.items()}
        # No model is needed to read the data, so that faults in both are found in one run.
        tasks = TaskPool(
            blocks,
            ModelPool({"type": ""}) if problems else models,
            seed=settings.seed,
            **dict(settings.evaluate),
        )
    problems.raise_any()
    for name, entry in settings.tasks.items():
        training = settings.training(entry.train)
        tasks._modes[name], tasks._loaders[name] = training.head, training.loaders
    title = "experiment" if source is None or isinstance(source, Mapping) else Path(source).stem
    return Pools(settings.name or title, settings, document, models, tasks)


def _model_pool(settings: Experiment, document: Document) -> ModelPool:
    problems, base, block = Problems(), settings.base, settings.model
    if base is None:
        base, block = {"type": block} if isinstance(block, str) else block, None
    with problems.collecting(document.where("base" if settings.base is not None else "model")):
        pool = ModelPool(base, model=block, seed=settings.seed)
        pool._entry(BASE).check()
    problems.raise_any()
    for name, expert in settings.given_experts().items():
        with problems.collecting(document.where(*place_of_expert(settings, name))):
            pool.add(name, expert)
            pool._entry(name).check()
    problems.raise_any()
    return pool


def place_of_expert(settings: Experiment, name: str) -> Keys:
    return ("experts", name) if name in settings.experts else ("tasks", name, "expert")
