"""Which row to ship, in words that claim no more than the intervals allow."""

from __future__ import annotations

from typing import NamedTuple

from weightsmith.errors import listing
from weightsmith.reports.results import Row
from weightsmith.reports.standings import Standings


class Verdict(NamedTuple):
    tone: str  # ship, doubt or stop
    headline: str
    caveat: str  # goes on from the headline
    sentences: list[str]


def verdict(run: Standings) -> Verdict:
    best = run.best
    if best is None:
        if run.results.failures:
            return Verdict("stop", "Every merge failed", "", ["There is no merge to rank."])
        return Verdict("doubt", "Nothing to rank", "", ["Only the reference rows were scored."])
    if run.figure(best) is None:
        return Verdict("doubt", "No ranking", "", ["The rows have no figure to be ranked by."])
    sentences = [_among_rivals(run, best), *_against_base(run, best)]
    difference = run.against(best, run.base)
    outcome = run.scale.outcome(difference)
    if difference and run.scale.gain(difference.value) <= 0:
        return Verdict("stop", "Keep the base", f"as no {run.noun} beats it", sentences)
    if outcome == "noise":
        caveat = f"as {best.name} is within noise of the base"
        return Verdict("doubt", "No clear win", caveat, sentences)
    if outcome != "better":
        caveat = "but was not tested against " + ("noise" if run.base else "a base")
        return Verdict("doubt", f"{best.name} ranks first", caveat, sentences)
    caveat = f"or any of the {len(run.ties)} within noise of it" if run.ties else ""
    if len(run.ties) == 1:
        caveat = f"or {run.ties[0].name}, which is within noise of it"
    return Verdict("ship", f"Ship {best.name}", caveat, sentences)


def _among_rivals(run: Standings, best: Row) -> str:
    figure = run.scale.number(run.figure(best)) + run.scale.unit
    if len(run.ranked) == 1:
        return f"The only {run.noun} is {best.name} ({run.title} {figure})."
    lead = f"The best {run.noun} is {best.name} ({run.title} {figure})"
    if run.ties:
        verb = "is" if len(run.ties) == 1 else "are"
        return f"{lead}, but {listing(row.name for row in run.ties)} {verb} within noise of it."
    if all(run.status(row) == "worse" for row in run.ranked[1:]):
        return f"{lead}, clearly ahead of every other."
    return f"{lead}, but with no intervals its lead may be noise."


def _against_base(run: Standings, best: Row) -> list[str]:
    difference, scale = run.against(best, run.base), run.scale
    if difference is None:
        return []
    size = scale.number(difference.value, "+") + " points" * scale.percent
    if difference.interval:
        size += f" ({run.confidence} interval {scale.interval(difference.interval, '+')})"
    outcome, subject = scale.outcome(difference), best.name if run.ties else "It"
    if scale.gain(difference.value) <= 0:
        how = ", and is clearly worse" if outcome == "worse" else ""
        return [f"{subject} does not beat the base{how}: {size}."]
    if outcome == "better":
        return [f"{subject} clearly beats the base: {size}."]
    if outcome == "noise":
        return [f"{subject} does not clearly beat the base: {size} is within noise."]
    return [f"{subject} is ahead of the base, {size}, which with no interval may be noise."]
