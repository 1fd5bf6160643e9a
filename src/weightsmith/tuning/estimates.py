"""What a merge entry will take, from one timed batch of each task."""

from __future__ import annotations

import math
import time
from typing import NamedTuple

from weightsmith.calibration import grams
from weightsmith.calibration.calibrator import gathers
from weightsmith.calibration.entries import method_of
from weightsmith.calibration.lab import Lab
from weightsmith.data.splits import Phase
from weightsmith.merging.estimates import estimate
from weightsmith.merging.methods.with_data import (
    AdaMerging,
    Auto,
    Ensemble,
    GreedySoup,
    RegMeanPlusPlus,
)
from weightsmith.merging.statistics import Kind
from weightsmith.profiling.machine import resident_bytes
from weightsmith.tuning.auto import USUAL_SECONDS
from weightsmith.tuning.fusing import Fuser
from weightsmith.tuning.searching import FINALISTS

# In forward passes over the same samples.
_GRAMS, _BACKWARD, _BATCHNORM = 1.8, 3.5, 4
_SECONDS_A_WEIGHT = 3e-9  # to go through a model's worth of gradients, or of Adam's state


class Needs(NamedTuple):
    seconds: float
    memory: int  # of the whole process
    is_limit: bool = False  # the time is a budget


def seconds_a_sample(lab: Lab) -> float:
    """Of a forward pass, with the weights in use."""
    times = []
    phase = Phase.TRAIN if lab.with_split(Phase.TRAIN) else Phase.VALID
    for task in lab.with_split(phase):
        lab.pass_over(task, 32, phase)
        started = time.perf_counter()
        lab.pass_over(task, 32, phase)
        times.append((time.perf_counter() - started) / lab.size(task, 32, phase))
    return sum(times) / max(len(times), 1)


def needs_of(fuser: Fuser, pace: float) -> Needs:
    """Without scoring the result."""
    keys, lab, method, merge = fuser.keys, fuser.lab, fuser.method, estimate(fuser.plan)
    experts, size = fuser.calibrator.experts, sum(x.numel() for x in lab.module.parameters())
    if method is Ensemble:
        return Needs(0, resident_bytes() + 4 * size * len(experts))
    tasks = [task for _, task in lab.lessons(experts)] if fuser.uses_inputs else []
    inputs = sum(lab.size(task, keys.calibration.samples) for task in tasks)
    sweep, models, once = _SECONDS_A_WEIGHT * size, 0.0, 0.0
    each = merge.streaming_seconds + _BATCHNORM * inputs * pace * keys.batchnorm
    algebra, extra = merge.algebra_seconds, 0
    if gathers(fuser.entry) is Kind.GRAM or method is Auto:
        layers = grams.linear_layers(lab.module, dict(lab.module.named_parameters()))
        sides = [layer.side for layer in layers.values()]
        extra = (
            min(4 * sum(side**2 for side in sides), grams.ROOM) + 32 * max(sides, default=0) ** 2
        )
        passes = math.ceil(4 * sum(side**2 for side in sides) / grams.ROOM) - 1 + _GRAMS
        once = inputs * pace * (passes + (len(sides) / 12 if method is RegMeanPlusPlus else 0))
    elif gathers(fuser.entry):
        once, models = inputs * (_BACKWARD * pace + sweep / keys.calibration.batch_size), 2
    elif method is AdaMerging and isinstance(own := method_of(fuser.plan), AdaMerging):
        batch = keys.calibration.batch_size * _BACKWARD * pace + sweep
        algebra += own.steps * len(tasks) * batch
        models = 2 + min(len(experts) + 1, 5e8 / size)
    if keys.distill or method is Auto:
        models = max(models, 4)
    if distill := keys.distill:
        teaching = sum(lab.size(task, distill.samples) for task in tasks) * pace
        step = distill.batch_size * _BACKWARD * pace + 2 * sweep
        once += min(teaching + (distill.most_steps or math.inf) * step, distill.seconds or math.inf)
    memory = resident_bytes() + merge.most_memory + extra + int(4 * size * models)
    if method is Auto:
        return Needs(keys.tuning.seconds or USUAL_SECONDS, memory, is_limit=True)
    return Needs(once + each + algebra + _search_seconds(fuser, pace, each, algebra), memory)


def _search_seconds(fuser: Fuser, pace: float, each: float, algebra: float) -> float:
    if (judge := fuser.judge) is None:
        return 0
    full, tuning = sum(judge.sizes.values()) * pace, fuser.keys.tuning
    if fuser.method is GreedySoup or not fuser.space:
        return 2 * len(fuser.calibrator.experts) * (each + full)
    trials, keys = fuser.space.strategy(tuning)[1], set(fuser.keys.search)
    total = trials * (each + full + (algebra if keys - {"lambda"} else 0))
    if early := judge.early_samples:
        glance = sum(min(size, early) for size in judge.sizes.values()) * pace
        total += trials * (glance - full) + max(trials / FINALISTS, 3) * (each + full)
    return min(total, tuning.seconds or math.inf)
