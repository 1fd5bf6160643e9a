"""Tasks and a pool of models, put together for scoring. Task pools and experiments both use it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property

from weightsmith.config.components import Component
from weightsmith.errors import InputError, Problems
from weightsmith.evaluation.comparing import Comparison, Scored, provenance, scored
from weightsmith.evaluation.observing import Scorecard
from weightsmith.evaluation.scorer import Scorer
from weightsmith.evaluation.settings import Scoring
from weightsmith.evaluation.task_heads import TaskHeads
from weightsmith.evaluation.task_setups import TaskSetups, blaming
from weightsmith.models.entries import Entry
from weightsmith.models.heads import FittedHead, HeadMode
from weightsmith.models.pool import ModelPool
from weightsmith.reports.results import BASE, EXPERTS, Results
from weightsmith.tasks.metrics import Observations
from weightsmith.weights.checkpoint import Checkpoint

Observed = Mapping[str, Observations]  # by task
Heads = Mapping[str, FittedHead | None]


class Bench:
    def __init__(self, tasks: TaskSetups, models: ModelPool, settings: Scoring, seed: int) -> None:
        self.tasks, self.models, self.settings, self.seed = tasks, models, settings, seed
        is_needed = models._builder.takes_heads
        heads = (setup.task._head(is_needed) for setup in tasks.values())
        experts = (models._entry(name) for name in tasks if name in models)
        models._builder.settle(next(filter(None, heads), None), experts)
        self._made: dict[str, FittedHead] = {}
        self._references: dict[object, Observed] = {}

    @cached_property
    def component(self) -> Component:
        """What builds the models."""
        return self.models._builder.component()

    @cached_property
    def scorer(self) -> Scorer:
        family = self.models._family(self.models._builder.first_head)
        return Scorer(family, self.models.base, self.tasks, self.settings, self.seed)

    @property
    def task_heads(self) -> TaskHeads:
        return TaskHeads(self.scorer, self.models)

    def release(self) -> None:
        """Let go of the live model, until it is needed again."""
        vars(self).pop("scorer", None)

    def check(self) -> None:
        scorer, problems = self.scorer, Problems()
        for name in self.tasks:
            with problems.collecting(), blaming(name):
                scorer.check(name)
                self.task_heads.mode(name)
        problems.raise_any()

    def heads(
        self,
        names: Iterable[str],
        make: Callable[[str], FittedHead | None],
        lenders: Mapping[str, Entry] | None = None,
    ) -> Heads:
        """`make` gives a zero-shot head or a probe."""
        finder, found, problems = self.task_heads, {}, Problems()
        for name in names:
            with problems.collecting(), blaming(name):
                head = finder.of_expert(name) if finder.is_needed(name) else None
                if finder.is_needed(name) and head is None:
                    is_made = finder.mode(name) is not HeadMode.TRAINED
                    head = make(name) if is_made else finder.lent(name, lenders or {})
                found[name] = head
        problems.raise_any()
        return found

    def observe(self, name: str, in_use: Checkpoint, head: FittedHead | None) -> Observations:
        with blaming(f"{name}, with {in_use.name}"):
            observed = self.scorer.observe(name, head)
            Scorecard(self.tasks[name].task).scores(observed)  # a model with no score fails here
        return observed

    def evaluate(self, entries: Mapping[str, Entry]) -> Results:
        for name in entries.keys() & {BASE, EXPERTS}:
            raise InputError(f"{name!r} is the name of a reference row. Choose another.")
        self.check()
        heads = self.heads(self.tasks, self._kept_head, entries)
        rows = {BASE: self._reference(BASE, heads)}
        for name in filter(self.models.__contains__, self.tasks):
            rows[EXPERTS] = {**rows.get(EXPERTS, {}), **self._reference(name, {name: heads[name]})}
        for row, entry in entries.items():
            weights, own = self.models._weights_of(entry), {}
            for name, head in heads.items():
                with blaming(name):
                    own[name] = head and (self.task_heads.of_merge(name, weights) or head)
            rows[row] = self._observe_all(weights, own)
        return self.results(rows)

    def results(self, observed: Mapping[str, Observed], ensembles: Sequence[str] = ()) -> Results:
        """A task that has no expert has the base in its place."""
        cards = {name: Scorecard(setup.task) for name, setup in self.tasks.items()}
        rows: dict[str, dict[str, Scored]] = {}
        for row, own in observed.items():
            rows[row] = {
                name: scored(card, own[name], self.settings.resamples, self.seed, name)
                if name in own
                else rows[BASE][name]
                for name, card in cards.items()
            }
        comparison = Comparison(rows, set(observed.get(EXPERTS, ())), ensembles)
        return Results(
            split=str(self.settings.split),
            seed=self.seed,
            resamples=self.settings.resamples,
            ranked_by="mean" if comparison.has_mean else "relative",
            relative_to=comparison.relative_to,
            best=next(iter(comparison.ranked), None),
            rows=comparison.rows(),
            tasks={
                name: facts.model_copy(update={"hashes": self.tasks[name].hashes})
                for name, facts in comparison.tasks.items()
            },
            flags=[*self.tasks.flags, *comparison.flags()],
            **provenance(),
        )

    def _kept_head(self, name: str) -> FittedHead:
        if name not in self._made:
            self._made[name] = self.task_heads.made(name)
        return self._made[name]

    def _reference(self, model: str, heads: Heads) -> Observed:
        """Kept for the next call, unless the weights are live and so may change."""
        weights = self.models[model]
        key = weights, *((name, head and head.to_bytes()) for name, head in heads.items())
        observed = self._references.get(key) or self._observe_all(weights, heads)
        if weights.locations:
            self._references[key] = observed
        return observed

    def _observe_all(self, checkpoint: Checkpoint, heads: Heads) -> Observed:
        self.scorer.use(checkpoint)
        return {name: self.observe(name, checkpoint, head) for name, head in heads.items()}
