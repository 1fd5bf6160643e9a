"""What a run's rows amount to: their order, their scales and their differences."""

from __future__ import annotations

import math

from weightsmith.reports.figures import Scale
from weightsmith.reports.results import BASE, EXPERTS, Difference, Results, Row, TaskFacts


class Standings:
    """It works out what a minimal results file leaves unsaid."""

    def __init__(self, results: Results) -> None:
        self.results = results
        names = [*results.tasks, *(task for row in results.rows for task in row.scores)]
        self.tasks = {name: results.tasks.get(name, TaskFacts()) for name in names}
        self.task_scales = {name: self._task_scale(name) for name in self.tasks}
        self.scale = self._scale()
        self.confidence = f"{100 * results.confidence:g}%"

        rows = {row.name: row for row in results.rows}
        self.base, self.experts = rows.pop(BASE, None), rows.pop(EXPERTS, None)
        self.references = [row for row in (self.base, self.experts) if row]
        self.ensembles = [row for row in rows.values() if row.is_ensemble]
        self.ranked = sorted((x for x in rows.values() if not x.is_ensemble), key=self._place)
        self.rows = self.references + self.ensembles + self.ranked
        self.shows_data = any(row.splits for row in self.ranked)
        self.best = self.ranked[0] if self.ranked else None
        self.ties = [row for row in self.ranked if self.status(row) == "noise"]
        merged = results.failures or any(x.method or x.recipe for x in self.ranked)
        self.noun = "merge" if merged else "model"

    @property
    def title(self) -> str:
        """What the ranked figure is, in lower case."""
        if self.results.ranked_by == "relative":
            return f"score relative to the {self.results.relative_to or 'reference'}"
        metrics = {facts.metric for facts in self.tasks.values()}
        metric = metrics.pop() if len(metrics) == 1 else "score"
        return metric if len(self.tasks) == 1 else f"mean {metric}"

    def figure(self, row: Row) -> float | None:
        return row.relative if self.results.ranked_by == "relative" else row.mean

    def against(self, row: Row, other: Row | None) -> Difference | None:
        """The difference from the base or the experts."""
        if other is None or row is other:
            return None
        return row.against.get(other.name) or _less(self.figure(row), self.figure(other))

    def change(self, row: Row, task: str) -> Difference | None:
        """The difference from the base on one task."""
        if self.base is None or row is self.base:
            return None
        return row.against_base.get(task) or _less(row.scores.get(task), self.base.scores.get(task))

    def status(self, row: Row) -> str:
        """`reference`, `best`, or how the row fares against the best."""
        if row.name in (BASE, EXPERTS) or row.is_ensemble:
            return "reference"
        return "best" if row is self.best else self.scale.outcome(row.against.get("best"))

    def _place(self, row: Row) -> tuple[bool, float]:
        figure = self.figure(row)
        behind = math.inf if figure is None else -self.scale.gain(figure)
        return row.name != self.results.best, behind

    def _scale(self) -> Scale:
        if self.results.ranked_by == "relative":
            return Scale()
        higher = all(facts.higher_is_better for facts in self.tasks.values())
        if all(scale.percent for scale in self.task_scales.values()):
            return Scale(True, higher)
        return Scale.plain((row.mean or 0 for row in self.results.rows), higher)

    def _task_scale(self, task: str) -> Scale:
        facts = self.tasks[task]
        if facts.is_fraction:
            return Scale(True, facts.higher_is_better, decimals=1)
        scores = (row.scores.get(task, 0) for row in self.results.rows)
        return Scale.plain(scores, facts.higher_is_better)


def _less(own: float | None, other: float | None) -> Difference | None:
    if own is None or other is None or not math.isfinite(own - other):
        return None
    return Difference(value=own - other)
