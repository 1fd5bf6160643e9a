"""Greedy soup."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from weightsmith.calibration.entries import Entry, with_method
from weightsmith.tuning.judging import Candidate, Judge


def greedy_soup(entry: Entry, models: Mapping[str, Any], judge: Judge) -> Candidate:
    def soup(names: Sequence[str]) -> Candidate:
        own = with_method(entry | {"models": [models[name] for name in names]}, "linear")
        judge.candidates.append(candidate := Candidate({"models": ", ".join(names)}, own))
        return candidate

    alone = {name: soup([name]) for name in models}
    judge.foresee((x.entry for x in alone.values()), in_full=True)
    first, *others = sorted(models, key=lambda name: -judge.examine(alone[name]))
    judge.best()  # fails if none has a score
    chosen, best = [first], alone[first]
    for name in others:
        if judge.examine(candidate := soup([*chosen, name])) >= judge.examine(best):
            chosen, best = [*chosen, name], candidate
    return best
