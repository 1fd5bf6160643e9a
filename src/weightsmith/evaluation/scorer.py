"""One live model, into which each checkpoint and each task's head is put in turn."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from weightsmith.data.randomness import Stream, derive
from weightsmith.errors import InputError, NonFiniteError
from weightsmith.evaluation.batches import Prepared
from weightsmith.evaluation.fitting import prepare_head
from weightsmith.evaluation.manifest import stored_labels
from weightsmith.evaluation.observing import Observer, Scorecard, observations_of
from weightsmith.evaluation.settings import Scoring
from weightsmith.evaluation.task_setups import TaskSetup
from weightsmith.models.devices import autocaster, find_device, seeder
from weightsmith.models.family import Family
from weightsmith.models.heads import FittedHead, Head, Headed, HeadMode
from weightsmith.profiling.recorder import step_ended
from weightsmith.profiling.spans import span
from weightsmith.tasks.metrics import Observations
from weightsmith.tasks.task import Task
from weightsmith.weights.checkpoint import Checkpoint


class Scorer:
    def __init__(
        self,
        family: Family,
        base: Checkpoint,
        tasks: Mapping[str, TaskSetup],
        settings: Scoring,
        seed: int,
    ) -> None:
        self.family = self._current = family
        self.device = find_device(settings.device)
        family.module.to(self.device).eval()
        self.tasks, self._settings, self._seed = tasks, settings, seed
        self._autocast = autocaster(self.device, settings.precision)
        self._blank = family.fitted_head() if family.head and family.head_tensors() else None
        self._attached: dict[tuple[str, Any], tuple[Task, Prepared]] = {}
        self._in_use = base
        self._built_with = base if base.locations else None  # live weights may change

    def wanted(self, name: str) -> Head | None:
        task: Task = self.tasks[name].task
        return task._head(is_needed=self.family.has_heads)

    def use(self, checkpoint: Checkpoint) -> None:
        is_there, self._built_with = checkpoint is self._built_with, None
        with span("loading"):
            self._current = self.family.shaped_for(checkpoint)
            if not is_there:
                self._current.fill(checkpoint)
        self._in_use = checkpoint

    def check(self, name: str) -> None:
        """Read a task's split, and try the model on a little of it."""
        self._current = self.family
        task, batches = self._attach(name)
        if task.data is None:
            return
        wanted = self.wanted(name)
        with self._scoring(self._resized(self._blank, wanted) if self._blank and wanted else None):
            batch = batches.sample()
            task.loss(task.forward(self.family.module, batch), batch)

    def made_head(self, name: str, mode: HeadMode) -> FittedHead:
        """A zero-shot head or a probe, on the weights that are in use."""
        assert self._blank is not None
        task, family = self._attach(name)[0], self._current
        family.set_head(self._blank)
        seeder(self.device)(derive(self._seed, Stream.SET_UP))
        prepare_head(family, task, mode, self.tasks[name].loaders, self._seed, self.device)
        return family.fitted_head()

    def observe(self, name: str, head: FittedHead | None) -> Observations:
        task, batches = self._attach(name)
        model, card, wanted = self._current.module, Scorecard(task), self.wanted(name)
        with self._scoring(head), span("scoring"):
            if (scores := task.evaluate(model, self._settings.split)) is not None:
                return observations_of(scores)
            labels = head.labels if head else stored_labels(self._in_use, name)
            is_known = head or (wanted and sorted(labels or ()) == sorted(wanted.labels or ()))
            observer = Observer(task, card.metrics, model, labels if is_known else None)
            is_convolutional = any(isinstance(x, torch.nn.BatchNorm2d) for x in model.modules())
            for batch in map(_channels_last, batches) if is_convolutional else batches:
                output = task.forward(model, batch)
                if isinstance(output, torch.Tensor) and output.sum(dtype=torch.float32).isnan():
                    raise NonFiniteError("The model gives NaNs, so it has no score.")
                observer.add(output, batch)
                if card.has_own:
                    observer.add_own(output, batch)
                step_ended()
            return observer.observations(batches.order)

    @contextmanager
    def _scoring(self, head: FittedHead | None) -> Iterator[None]:
        """With no head, a model that has a place for one gives its features."""
        module = self._current.module.eval()
        own = module.head if isinstance(module, Headed) and head is None else None
        if head:
            self._current.set_head(head)
        elif own is not None:
            module.head = torch.nn.Identity()
        seeder(self.device)(derive(self._seed, Stream.EVALUATION))
        try:
            with torch.no_grad(), self._autocast():
                yield
        finally:
            if own is not None:
                module.head = own

    def _resized(self, blank: FittedHead, wanted: Head) -> FittedHead:
        """Zeros in the last layer, which is enough to try the shapes."""
        last, own = set(self.family.output_layer().parameters()), self.family.head_tensors()
        tensors = {
            name: x.new_zeros(wanted.size, *x.shape[1:]) if own[name] in last else x
            for name, x in blank.tensors.items()
        }
        return FittedHead(wanted.size, wanted.labels, tensors, blank.settings)

    def _attach(self, name: str) -> tuple[Task, Prepared]:
        """The task as it feeds the model in use. Only the base's batches are kept."""
        family, key = self._current, (name, self._current.inputs)
        if key in self._attached:
            return self._attached[key]
        task, split = copy.copy(self.tasks[name].task), self._settings.split
        family.head = self.wanted(name)
        task._attach(family, self.device)
        if task.data is not None and not task._has(split):
            raise InputError(
                f"The data has no {split} split. Add one, or name another as `evaluate.split`."
            )
        sized = {"batch_size": self._settings.batch_size, "batch_size_multiplier": 1}
        whole = {"drop_last": False, "bad_samples": None}  # a score is of every sample
        settings = self.tasks[name].loaders.of(split).model_copy(update=sized | whole)
        batches = Prepared(task, getattr(task.data, split, None), settings, self._seed, self.device)
        if family.inputs is self.family.inputs:
            self._attached[key] = task, batches
        return task, batches


def _channels_last(batch: Any) -> Any:
    """Convolutions are about a seventh quicker so. Only transformers' models are known to cope."""
    match batch:
        case tuple([{"pixel_values": torch.Tensor(ndim=4) as pixels} as inputs, target]):
            laid_out = pixels.contiguous(memory_format=torch.channels_last)
            return {**inputs, "pixel_values": laid_out}, target
    return batch
