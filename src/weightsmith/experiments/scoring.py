"""The stages that make the tasks' heads and score the rows."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any

from weightsmith.evaluation.bench import Bench, Heads, Observed
from weightsmith.experiments.keys import Keys
from weightsmith.experiments.store import Store, packed, unpacked
from weightsmith.models.ensemble import Ensemble
from weightsmith.models.heads import FittedHead
from weightsmith.reports.results import BASE, EXPERTS, Results
from weightsmith.tasks.outside import LmEval
from weightsmith.tasks.task import Task
from weightsmith.tuning.fusers import EnsembleFuser
from weightsmith.weights.checkpoint import Checkpoint


class Scoreboard:
    def __init__(self, bench: Bench, store: Store, keys: Keys) -> None:
        self._bench, self._models, self._store, self._keys = bench, bench.models, store, keys
        self._observed: dict[str, Observed] = {}
        self._ensembles: list[str] = []
        self.facts: dict[str, dict[str, Any]] = {}  # what is known of each row besides its scores

    @cached_property
    def heads(self) -> Heads:
        return self._bench.heads(self._bench.tasks, self._made_head)

    def results(self) -> Results:
        results = self._bench.results(self._observed, self._ensembles)
        rows = [row.model_copy(update=self.facts.get(row.name, {})) for row in results.rows]
        return results.model_copy(update={"rows": rows})

    def make_head(self, name: str) -> None:
        self._bench.heads([name], self._made_head)

    def _made_head(self, name: str) -> FittedHead:
        def make() -> bytes:
            self._store.say(f"Making the head for {name}.")
            return self._bench.task_heads.made(name).to_bytes()

        data = self._store.data("head", name, self._keys.head(name), make)
        return FittedHead.from_bytes(data, f"The head for {name}")

    def score_given(self, name: str) -> None:
        if name == BASE:
            self.score(BASE, self._models.base, self.heads)
        else:
            self.score(EXPERTS, self._models[name], {name: self.heads[name]})

    def score(self, row: str, checkpoint: Checkpoint, heads: Heads) -> None:
        self._observe(row, checkpoint, heads, partial(self._bench.scorer.use, checkpoint))
        if row != EXPERTS:
            self.facts.setdefault(row, {})["hash"] = self._store.digest(checkpoint)

    def score_ensemble(self, row: str, fuser: EnsembleFuser) -> None:
        method, scorer = fuser.settings, self._bench.scorer
        members = [self._models[name] for name in fuser.members]
        joined = partial(Ensemble, weights=method.weight, combine=method.combine)
        own = method, [*map(self._store.digest, members)]
        self._observe(
            row, members[0], self.heads, partial(scorer.use_together, members, joined), own
        )
        self.facts[row] = {"method": fuser.method}
        self._ensembles.append(row)

    def _observe(
        self, row: str, weights: Checkpoint, heads: Heads, use: Callable[[], None], *others: Any
    ) -> None:
        """`others` is all else that the row's scores depend on."""
        store, bench = self._store, self._bench

        @cache
        def begin() -> None:
            what = f"the expert for {next(iter(heads))}" if row == EXPERTS else row
            store.say(f"Scoring {what}.")
            use()

        def observe(name: str) -> bytes:
            begin()
            return packed(bench.observe(name, weights, heads[name]))

        observed, first = dict(self._observed.get(row, {})), len(store.stages)
        for name, head in heads.items():
            # What a user's own `evaluate` reads is not known, so it runs each time.
            afresh = type(bench.tasks[name].task).evaluate not in (Task.evaluate, LmEval.evaluate)
            key = self._keys.score(name, weights, head, *others)
            observed[name] = unpacked(store.data("score", row, key, partial(observe, name), afresh))
        store.join_stages(first)
        self._observed[row] = observed
