"""What a run's rows amount to: their order, their scales and their differences."""

from __future__ import annotations

import math

from weightsmith.config.names import BASE, EXPERTS
from weightsmith.diagnostics.errors import counted
from weightsmith.reports.figures import Scale, overall_title
from weightsmith.reports.schema import (
    Difference,
    ResultsData,
    Row,
    Selection,
    TaskFacts,
)
from weightsmith.reports.skills import lost_skills


class Standings:
    """It works out what a minimal results file leaves unsaid."""

    def __init__(self, results: ResultsData) -> None:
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
        self.exports = [row for row in rows.values() if row.export]
        self.ranked = [row for row in rows.values() if not row.is_ensemble and not row.export]
        if results.selection is None:
            self.ranked.sort(key=self._place)
            self.best = next(iter(self.ranked), None)
        else:
            self.best = rows.get(results.best or "")
        self.rows = self.references + self.ensembles + self.ranked + self.exports
        self.shows_data = any(row.splits for row in self.ranked)
        # On the valid split, the figures themselves are those of validation.
        self.shows_validation = results.split != "valid" and any(x.validation for x in self.ranked)
        self.has_fair_base = all(facts.has_fair_base for facts in self.tasks.values())
        self.validation_scale = self._validation_scale()
        self.ties = [row for row in self.ranked if self.status(row) == "noise"]
        merged = results.failures or any(x.method or x.recipe for x in self.ranked)
        self.noun = "merge" if merged else "model"

    @property
    def title(self) -> str:
        """What the ranked figure is, in lower case."""
        relative_to = None
        if self.results.ranked_by == "relative":
            relative_to = self.results.relative_to or "reference"
        return overall_title([facts.metric for facts in self.tasks.values()], relative_to)

    @property
    def failed(self) -> str:
        """How many merges and exports did, in words."""
        names = self.results.failures
        exports = sum(name.startswith("exports/") for name in names)
        counts = {"merge": len(names) - exports, "export": exports}
        return " and ".join(counted(count, noun) for noun, count in counts.items() if count)

    @property
    def order(self) -> str:
        """A sentence that says what the figures are, and what put the rows in their order."""
        selection, split = self.results.selection, self.results.split
        figures = f"{self.title} on the {split} split"
        if self.scale.percent:
            figures += ", in percent"
        if selection is None or (selection.tasks and split == "valid"):
            return f"Ranked by {figures}."
        if not selection.tasks:
            return f"The {figures}."
        return f"The {figures}. Ranked on validation data."

    def figure(self, row: Row) -> float | None:
        if self.results.ranked_by == "relative":
            return row.relative
        return row.mean

    def against(self, row: Row, other: Row | None) -> Difference | None:
        """The difference from the base or the experts."""
        if other is None or row is other or (other is self.base and not self.has_fair_base):
            return None
        return row.against.get(other.name) or _less(self.figure(row), self.figure(other))

    def change(self, row: Row, task: str) -> Difference | None:
        """The difference from the base on one task."""
        if self.base is None or row is self.base or not self.tasks[task].has_fair_base:
            return None
        return row.against_base.get(task) or _less(row.scores.get(task), self.base.scores.get(task))

    def status(self, row: Row) -> str:
        """`reference`, `best`, or how the row fares against the best."""
        if row.name in (BASE, EXPERTS) or row.is_ensemble or row.export:
            return "reference"
        if row is self.best:
            return "best"
        if self.results.selection is None:
            return self.scale.outcome(row.against.get("best"))
        if self.best is None or self.best.validation is None or row.validation is None:
            return "untested"
        if row.validation.lost_skills and not self.best.validation.lost_skills:
            return "worse"
        return self.validation_scale.outcome(row.validation.against_best)

    def lost(self, row: Row) -> list[str]:
        """The tasks on which it loses a skill, on the scored split or on validation data."""
        if self.status(row) == "reference":
            return []
        lost = set(lost_skills(row, self.base, self.experts, self.tasks))
        if row.validation:
            lost.update(row.validation.lost_skills)
        return [task for task in self.tasks if task in lost]

    def _validation_scale(self) -> Scale:
        selection = self.results.selection or Selection()
        if selection.is_fraction:
            return Scale(True, selection.higher_is_better)
        scores = (row.validation.score for row in self.ranked if row.validation)
        return Scale.plain(scores, selection.higher_is_better)

    def _place(self, row: Row) -> tuple[bool, float]:
        figure = self.figure(row)
        behind = math.inf if figure is None else -self.scale.gain(figure)
        return row.name != self.results.best, behind

    def _scale(self) -> Scale:
        directions = [facts.higher_is_better for facts in self.tasks.values()]
        is_relative = self.results.ranked_by == "relative"
        higher = None
        if None not in directions:
            higher = is_relative or all(directions)
        if is_relative:
            return Scale(higher_is_better=higher)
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
