"""From each model's observations to its scores on one split, with paired bootstrap intervals."""

from __future__ import annotations

import datetime
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from platform import python_version
from typing import Any

import numpy as np

from weightsmith._version import VERSION
from weightsmith.config.names import BASE, EXPERTS
from weightsmith.diagnostics.errors import listing
from weightsmith.evaluation.observing import Scorecard, is_fraction
from weightsmith.evaluation.overall import Overall
from weightsmith.reports.figures import brief_score
from weightsmith.reports.results import Difference, Flag, Interval, Row, TaskFacts
from weightsmith.reports.skills import loss_sentence, lost_skills
from weightsmith.tasks.metrics import Observations
from weightsmith.weights.tensor.dtypes import Array

_LIBRARIES = "torch", "transformers", "peft", "numpy", "scikit-learn", "timm", "open_clip_torch"


@dataclass(frozen=True)
class Scored:
    """One model on one task."""

    metrics: dict[str, float]  # the first counts
    higher_is_better: bool | None
    samples: int | None
    draws: Array  # the score, and then the score on each resample, or NaNs if there are none


def scored(card: Scorecard, observed: Observations, resamples: int, seed: int, task: str) -> Scored:
    metrics = card.scores(observed)
    name = next(iter(metrics))
    draws = np.full(1 + resamples, np.nan)
    draws[0], samples = metrics[name], card.samples(observed, name)
    if samples and samples > 1:
        # The same rows for every model, and for tasks that may be on the same inputs, as NYUv2's
        # are. Between unrelated tasks that does no harm, unless their files are sorted alike.
        own = 0
        if _is_sorted(observed.get("target")):
            own = zlib.crc32(task.encode())
        random = np.random.RandomState([seed % 2**32, samples, own])
        for number in range(1, len(draws)):
            draws[number] = card.score(observed, name, random.randint(samples, size=samples))
    return Scored(metrics, card.direction(observed, name), samples, draws)


def _is_sorted(targets: Array | None) -> bool:
    if targets is None or targets.ndim > 1 or targets.dtype.kind != "i":
        return False
    return bool(np.count_nonzero(np.diff(targets)) < len(np.unique(targets)))


class ScoreComparison:
    """Every figure is an array of draws, so a difference pairs the same resamples."""

    def __init__(
        self,
        rows: Mapping[str, Mapping[str, Scored]],
        with_experts: set[str],
        ensembles: Collection[str] = (),
        exports: Collection[str] = (),
    ) -> None:
        self._rows = rows
        self._with_experts, self._ensembles = with_experts, ensembles
        self.tasks = {task: self._facts(task) for task in rows[BASE]}
        self.overall = Overall(self.tasks)
        self.relative_to = EXPERTS if EXPERTS in rows else BASE
        unranked = BASE, EXPERTS, *ensembles, *exports
        self.candidates = [name for name in rows if name not in unranked]

    def score(self, name: str) -> float:
        """The overall one."""
        return float(self._overall(name)[0])

    def difference(self, name: str, other: str) -> Difference:
        """Of their overall scores."""
        return _difference(self._overall(name), self._overall(other))

    def lost_skills(self, name: str) -> dict[str, str]:
        experts = None
        if EXPERTS in self._rows:
            experts = self.row(EXPERTS)
        return lost_skills(self.row(name), self.row(BASE), experts, self.tasks)

    def flags(self, candidates: Iterable[str]) -> Iterator[Flag]:
        ranked = [task for task, facts in self.tasks.items() if facts.higher_is_better is not None]
        for task in filter(self._with_experts.__contains__, ranked):
            gain, is_noise, text = self._against_base(EXPERTS, task)
            if gain <= 0 or is_noise:
                verdict = "does not beat the base"
                if gain > 0:
                    verdict += " by more than noise"
                text = f"The expert for {task} {verdict} ({text})."
                yield Flag(kind="weak_expert", task=task, row=EXPERTS, text=text)
        for name in candidates:
            if lost := self.lost_skills(name):
                yield Flag(kind="lost_skill", row=name, text=loss_sentence(name, lost))
            below = []
            for task in ranked:
                gain, is_noise, text = self._against_base(name, task)
                if is_noise:
                    text += ", within noise"
                if gain < 0:
                    below.append(f"{task} ({text})")
            if below:
                text = f"{name} is worse than the base on {listing(below, 8)}."
                yield Flag(kind="below_base", row=name, text=text)

    def _facts(self, task: str) -> TaskFacts:
        base = self._rows[BASE][task]
        metric, values = next(iter(base.metrics)), [x[task].draws[0] for x in self._rows.values()]
        return TaskFacts(
            metric=metric,
            higher_is_better=base.higher_is_better,
            is_fraction=is_fraction(metric, values),
            samples=base.samples,
        )

    def _draws(self, name: str) -> dict[str, Array]:
        return {task: own.draws for task, own in self._rows[name].items()}

    def _overall(self, name: str) -> Array:
        return self.overall.of(self._draws(name), lambda: self._draws(self.relative_to))

    def row(self, name: str, best: str | None = None) -> Row:
        own, overall = self._rows[name], self._overall(name)
        relatives = self.overall.relatives(self._draws(name), self._draws(self.relative_to))
        references = {BASE: BASE, EXPERTS: EXPERTS, "best": best or ""}
        relative = None
        if len(relatives) == len(self.tasks):
            relative = np.mean([draws[0] for draws in relatives.values()])
        intervals = {task: _interval(own[task].draws) for task in self.tasks}
        return Row(
            name=name,
            is_ensemble=name in self._ensembles,
            scores={task: own[task].draws[0] for task in self.tasks},
            mean=overall[0] if self.overall.is_mean else None,
            relative=relative,
            interval=_interval(overall),
            intervals={task: interval for task, interval in intervals.items() if interval},
            relative_scores={task: draws[0] for task, draws in relatives.items()},
            metrics={
                task: {k: v if np.isfinite(v) else None for k, v in own[task].metrics.items()}
                for task in self.tasks
            },
            against={
                key: _difference(overall, self._overall(other))
                for key, other in references.items()
                if other in self._rows and other != name and np.isfinite(overall[0])
            },
            against_base=self._by_task(name, BASE),
            against_experts=self._by_task(name, EXPERTS),
        )

    def _by_task(self, name: str, reference: str) -> dict[str, Difference]:
        if name in (BASE, reference) or reference not in self._rows:
            return {}
        ours, theirs = self._draws(name), self._draws(reference)
        return {task: _difference(ours[task], theirs[task]) for task in self.tasks}

    def _against_base(self, name: str, task: str) -> tuple[float, bool, str]:
        """The gain, whether it is within noise, and the two scores in words."""
        facts = self.tasks[task]
        ours, base = (self._rows[row][task].draws for row in (name, BASE))
        difference = _difference(ours, base)
        shown = (brief_score(draws[0], facts) for draws in (ours, base))
        gain = difference.value
        if not facts.higher_is_better:
            gain = -gain
        is_noise = difference.interval is not None and not difference.is_clear
        return gain, is_noise, " against ".join(shown)


def _interval(draws: Array) -> Interval | None:
    """The middle 95% of the resamples."""
    defined = draws[1:][np.isfinite(draws[1:])]
    if len(defined) < max(1, 0.95 * (len(draws) - 1)):
        return None
    low, high = np.quantile(defined, [0.025, 0.975])
    return float(low), float(high)


def _difference(ours: Array, theirs: Array) -> Difference:
    return Difference(value=ours[0] - theirs[0], interval=_interval(ours - theirs))


def provenance() -> dict[str, Any]:
    now = datetime.datetime.now(datetime.UTC)
    return {"created": now.strftime("%Y-%m-%dT%H:%M:%SZ"), "versions": library_versions()}


@cache
def library_versions() -> dict[str, str]:
    names = (*_LIBRARIES, "lm_eval")
    installed = {name: x.version for name in names for x in metadata.distributions(name=name)}
    return {"weightsmith": VERSION, "python": python_version(), **installed}
