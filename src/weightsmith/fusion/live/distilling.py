"""Training a merged model to give each expert's outputs on that expert's inputs."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from weightsmith.diagnostics.errors import NonFiniteError
from weightsmith.fusion.live.batches import InputBatches, TensorList, shuffled
from weightsmith.fusion.live.outputs import Outputs
from weightsmith.fusion.live.runner import ModelRunner, gradients
from weightsmith.fusion.live.soap import Soap
from weightsmith.fusion.settings import Distillation
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.engine.engine import running
from weightsmith.weights.engine.statistics import count_nonzero, dots
from weightsmith.weights.naming import match_names

_ROOM = 500_000_000  # for all the experts' outputs; more go to a temporary file
_CLASSES = 128  # of more than that, the likeliest are kept, and the rest count as one
_RATE = 0.2  # of the typical change that fine-tuning made to a weight
_STEPS_AN_UPDATE = 4  # An update takes about as long as a step, and is steadier from several.
_WARM_UP = 8  # updates
_RECENCY = 4  # the result is a mean of the weights, in which update t counts as t to this power


class Target(NamedTuple):
    values: torch.Tensor  # numbers, or log-probabilities
    classes: torch.Tensor | None  # that the values are of, unless they are of all
    features: torch.Tensor | None


class TeacherOutputs:
    """What an expert gives on one task's inputs."""

    def __init__(self, runner: ModelRunner, expert: str, batches: InputBatches, room: int) -> None:
        self.batches, self._targets = batches, TensorList(runner.device, room)
        self._order = shuffled(len(batches), runner.seed)
        self._numbers, self._features = _Spread(), _Spread()
        runner.use(runner.models[expert])
        with runner.running(batches, may_round=True) as run:
            for rows, are_logits, features in map(run, batches):
                values, classes = rows, None
                if are_logits:
                    if rows.shape[1] > _CLASSES:
                        classes = rows.topk(_CLASSES).indices
                    values = _log_chances(rows, classes)
                else:
                    self._numbers.add(rows)
                self._targets.append(Target(values, classes, features))
                self._features.add(features)

    def next_loss(self, run: Callable[[Any], Outputs]) -> torch.Tensor:
        """Two classes say little of a sample, so the features that the head reads count too."""
        number = next(self._order)
        (rows, are_logits, features), target = run(self.batches[number]), self._targets[number]
        if are_logits:
            own = _log_chances(rows, target.classes)
            loss = functional.kl_div(own, target.values, reduction="batchmean", log_target=True)
        else:
            loss = functional.mse_loss(rows, target.values) / self._numbers.variance
        if features is not None:
            loss = loss + functional.mse_loss(features, target.features) / self._features.variance
        return loss


def deadline_for(settings: Distillation) -> float:
    torch.optim.Adam([torch.zeros(1)])  # a process's first one takes seconds to import its parts
    return time.perf_counter() + (settings.seconds or math.inf)


def teacher_outputs(
    runner: ModelRunner, experts: Sequence[str], settings: Distillation
) -> list[TeacherOutputs]:
    pairs, found = runner.teachers(experts), []
    for expert, task in pairs:
        batches = runner.inputs(task, settings.samples, settings.batch_size)
        found.append(TeacherOutputs(runner, expert, batches, _ROOM // len(pairs)))
    return found


def usual_rate(
    merged: Checkpoint,
    base: Checkpoint,
    experts: Sequence[Checkpoint],
    names: Sequence[str],
    share: float = _RATE,
) -> float:
    """A share of the root mean square of the changes, among the weights that changed at all."""
    base, *experts = (named_like(model, merged) for model in (base, *experts))
    squares = count = 0.0
    with running():
        for expert, name in itertools.product(experts, names):
            if name in expert and name in base and expert[name].shape == base[name].shape:
                delta = expert[name] - base[name]
                squares, count = squares + dots([(delta, delta)])[0], count + count_nonzero(delta)
    if not count:
        return 1e-5  # The experts are the base, so there is nothing to learn.
    return float(f"{share * math.sqrt(squares / count):.2g}")


def named_like(model: Checkpoint, merged: Checkpoint) -> Checkpoint:
    """A model may be stored with a prefix, such as `transformer.`, that the merge has not."""
    renamed = match_names(model, merged)
    if not renamed:
        return model
    return model.with_tensors({renamed.get(name, name): x for name, x in model.items()})


def distil(
    runner: ModelRunner,
    teachers: Sequence[TeacherOutputs],
    names: Mapping[torch.Tensor, Any],
    rate: float,
    steps: int | None,
    deadline: float,
) -> int:
    """Train those live parameters, and return the steps taken.

    No step depends on how many will follow, so a run that ended by time can be repeated by steps.
    """
    student, step = _Student(list(names), rate), 0
    while step != steps and time.perf_counter() < deadline:
        teacher, step = teachers[step % len(teachers)], step + 1
        with runner.running(teacher.batches, may_round=True) as run:
            student.add(gradients(partial(teacher.next_loss, run), names))
        if step % _STEPS_AN_UPDATE == 0:
            student.update()
    if step % _STEPS_AN_UPDATE:
        student.update()
    student.finish()
    return step


class _Student:
    """Live parameters, which are trained in float32 whatever their type."""

    def __init__(self, parameters: list[torch.Tensor], rate: float) -> None:
        self._parameters, self._rate, self._updates = parameters, rate, 0
        # These are the same memory, where a parameter is float32 and contiguous.
        self._exact = [x.detach().float().contiguous() for x in parameters]
        self._means = [x.clone() for x in self._exact]
        self._optimizer = Soap(self._exact)

    def add(self, found: Sequence[torch.Tensor | None]) -> None:
        for exact, gradient in zip(self._exact, found, strict=True):
            if gradient is None:
                continue
            if exact.grad is None:
                # autograd may give one tensor for two parameters, so it is never added to.
                exact.grad = torch.zeros_like(exact)
            exact.grad += gradient

    def update(self) -> None:
        found = [x.grad for x in self._exact if x.grad is not None]
        if not torch.nn.utils.get_total_norm(found).isfinite():
            raise NonFiniteError("Distilling met gradients that are not finite. Lower its `lr`.")
        self._updates += 1
        self._optimizer.update(self._rate * min(self._updates / _WARM_UP, 1))
        torch._foreach_lerp_(self._means, self._exact, (_RECENCY + 1) / (_RECENCY + self._updates))
        for parameter, exact in zip(self._parameters, self._exact, strict=True):
            exact.grad = None
            if parameter.data_ptr() != exact.data_ptr():
                parameter.data.copy_(exact)

    def finish(self) -> None:
        for parameter, mean in zip(self._parameters, self._means, strict=True):
            parameter.data.copy_(mean)


def _log_chances(logits: torch.Tensor, classes: torch.Tensor | None) -> torch.Tensor:
    logs = logits.log_softmax(-1)
    if classes is None:
        return logs
    others = logs.scatter(-1, classes, -1e4).logsumexp(-1, keepdim=True)
    return torch.cat([logs.gather(-1, classes), others], -1)


class _Spread:
    """The mean variance of the columns, so that a squared error has no unit."""

    def __init__(self) -> None:
        self._count, self._sums = 0, torch.zeros(2, 1, dtype=torch.float64)

    def add(self, rows: torch.Tensor | None) -> None:
        if rows is not None:
            rows = rows.cpu().double()
            self._sums = self._sums + torch.stack([rows.sum(0), rows.square().sum(0)])
            self._count += len(rows)

    @property
    def variance(self) -> float:
        mean, square = self._sums / self._count
        return float(max((square - mean.square()).mean(), 1e-6 * square.mean())) or 1.0
