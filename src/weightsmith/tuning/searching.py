"""A search through Optuna. It resumes by replaying: the sampler is seeded, and scores are kept."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from weightsmith.errors import requiring
from weightsmith.tuning.judging import Candidate, Judge
from weightsmith.tuning.settings import Sampler, Tuning
from weightsmith.tuning.space import Dimension, Space

FINALISTS = 4  # one candidate in so many is scored in full
_EARLY_TIME = 0.5  # of the seconds, where the rest is for the finalists


def search(space: Space, judge: Judge, tuning: Tuning, seed: int) -> Candidate:
    with requiring():
        import optuna

    (kind, trials), seconds = space.strategy(tuning), tuning.seconds or math.inf
    dimensions, seed = space.dimensions, seed % 2**32

    def objective(trial: Any) -> float:
        values = {name: _suggested(trial, name, x, kind) for name, x in dimensions.items()}
        candidate = judge.glance(values, space.entry(values))
        if judge.seconds > seconds * (_EARLY_TIME if judge.early_samples else 1):
            trial.study.stop()
        if candidate.failure:
            raise optuna.TrialPruned
        return candidate.figure

    with _quietly(optuna.logging), requiring():
        if kind is Sampler.GRID:
            grid = {name: x.grid() for name, x in dimensions.items()}
            sampler = optuna.samplers.GridSampler(grid, seed=seed)
        elif kind is Sampler.TPE:
            sampler = optuna.samplers.TPESampler(seed=seed, multivariate=True)
        else:
            sampler = optuna.samplers.CmaEsSampler(seed=seed, warn_independent_sampling=False)
        optuna.create_study(direction="maximize", sampler=sampler).optimize(objective, trials)
    ranked = sorted(judge.candidates, key=lambda x: (-x.figure, space.off_centre(x.values)))
    for candidate in ranked[: max(math.ceil(len(ranked) / FINALISTS), 3)]:
        judge.examine(candidate)
        if judge.seconds > seconds and candidate.score is not None:
            break
    return judge.best(lambda x: space.off_centre(x.values))


def _suggested(trial: Any, name: str, dimension: Dimension, kind: Sampler) -> Any:
    own = dimension.range
    if kind is Sampler.GRID or own.values:
        return trial.suggest_categorical(name, dimension.grid())
    return dimension.tidy(trial.suggest_float(name, own.low, own.high, log=own.log))


@contextmanager
def _quietly(logging: Any) -> Iterator[None]:
    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*experimental")
            yield
    finally:
        logging.set_verbosity(verbosity)
