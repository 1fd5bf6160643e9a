"""`auto`: try the promising methods, tune the best few, and distil the experts into the winner."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from weightsmith.diagnostics.errors import WeightsmithError
from weightsmith.fusion.entries import MergeEntry
from weightsmith.fusion.estimates import (
    distilling_copies,
    input_count,
    least_squares_bytes,
    lora_distilling_bytes,
)
from weightsmith.fusion.method import DataMethod, FitCost, Fitted
from weightsmith.fusion.methods.auto_from_prompts import AutoFromPrompts, no_time_to
from weightsmith.fusion.methods.regmean import gram_cost
from weightsmith.fusion.settings import Distillation

if TYPE_CHECKING:
    from weightsmith.fusion.context import FitContext
    from weightsmith.fusion.search.trials import Candidate

_USUAL_SECONDS = 600
_TRYING, _TUNING, _SCORING = 0.15, 0.22, 0.28  # the share of the time by which each has ended
_TUNED, _STRIDE, _MOST_STRIDES = 3, 1.25, 6
_PASSES, _MOST_PASSES = 2, 40  # of distillation over its inputs
_FEWEST_SAMPLES, _MOST_SAMPLES, _LEAST_STEPS = 64, 8192, 1000


class Auto(DataMethod):
    """Tries the promising methods, tunes the best, and distils the experts into it.

    See [finding the best merge](tuning.md#auto).
    """

    refuses = "search", "distill"
    always_batchnorm = keeps_time = True

    def splits(self, entry: MergeEntry, context: FitContext) -> Collection[str]:
        if _goes_by_agreement(context):
            return ["train"]
        if context.teachers():
            return ["train", "valid"]
        return ["valid"]

    def check(self, entry: MergeEntry, context: FitContext) -> Iterator[str]:
        for key in "at_once", "sampler", "trials":
            if key in context.settings.tuning.model_fields_set:
                yield f"`tuning.{key}` has no effect on {entry.method}."
        if not context.teachers():
            yield "It cannot distil, as not every expert's task has training inputs."
        if context.language_teachers and _goes_by_agreement(context):
            context.language_teachers.check_held_out()
            if "calibration" in context.settings.model_fields_set:
                yield f"`calibration` has no effect, as {entry.method} goes by `tuning.seconds`."

    def estimate(self, entry: MergeEntry, context: FitContext, pace: float) -> FitCost:
        """Its memory is that of its largest steps."""
        if _goes_by_agreement(context):
            memory = max(least_squares_bytes(context), lora_distilling_bytes(context))
            return FitCost(seconds=_budget(context), is_limit=True, memory=memory)
        copies, memory = distilling_copies(context), gram_cost(context, pace).memory
        return FitCost(seconds=_budget(context), is_limit=True, model_copies=copies, memory=memory)

    def fit(self, entry: MergeEntry, context: FitContext) -> MergeEntry | Fitted:
        seconds = _budget(context)
        # It refuses any `distill` but `false`.
        may_distil = "distill" not in context.settings.model_fields_set
        if _goes_by_agreement(context):
            return AutoFromPrompts(entry, context, seconds).fit(may_distil)
        if not context.teachers() or not may_distil:
            return _best_merge(entry, context, seconds / _SCORING)[0].entry
        best, scoring = _best_merge(entry, context, seconds)
        left = seconds - context.trials.seconds - 1.5 * scoring
        if left < 2 * scoring:
            return Fitted(best.entry, warnings=[no_time_to("distil the experts into it")])
        return _distilled_if_better(best, context, left, scoring)


class Line(NamedTuple):
    """A method, and its one parameter that says how far to go from the base."""

    method: str
    key: str
    start: float
    fixed: dict[str, Any]


def _budget(context: FitContext) -> float:
    return context.settings.tuning.seconds or _USUAL_SECONDS


def _goes_by_agreement(context: FitContext) -> bool:
    """Language models do, unless the user says what to choose by."""
    tuning = context.settings.tuning
    is_told = tuning.objective or tuning.tasks or tuning.samples
    return context.language_teachers is not None and not is_told


def _lines(experts: int, has_inputs: bool) -> Iterator[Line]:
    """The first is there to fall back on. The others come by what they give for their time."""
    yield Line("task_arithmetic", "weight", round(1 / experts, 4), {})
    if experts > 1:
        yield Line("iso_c", "lambda", 1.0, {})
        yield Line("tsv", "lambda", 0.8, {})
        if has_inputs:
            yield Line("regmean", "lambda", 1.0, {})
        yield Line("iso_cts", "lambda", 1.0, {})
        yield Line("ties", "lambda", 0.5, {"density": 0.2})


def _best_merge(entry: MergeEntry, context: FitContext, seconds: float) -> tuple[Candidate, float]:
    """The best trial, and the seconds that it takes to score one in full."""
    trials = context.trials

    def point(line: Line, strides: int) -> tuple[dict[str, Any], MergeEntry]:
        value = float(f"{line.start * _STRIDE**strides:.4g}")
        own = entry.with_method(line.method, **line.fixed, **{line.key: value})
        return {"method": line.method, line.key: value}, own

    def tried(line: Line, strides: int) -> Candidate:
        return trials.score_subset(*point(line, strides))

    def climbed(line: Line) -> Candidate:
        place = 0
        for direction in 1, -1:
            while abs(place) < _MOST_STRIDES and trials.seconds < _TUNING * seconds:
                if tried(line, place + direction).figure <= tried(line, place).figure:
                    break
                place += direction
        return tried(line, place)

    started, lines = [], list(_lines(len(context.experts), bool(context.teachers())))
    trials.prefetch(point(line, 0)[1] for line in lines)
    for line in lines:
        if trials.seconds < _TRYING * seconds or all(x.failure for x in trials.candidates):
            started.append((tried(line, 0).figure, line))
    started.sort(key=lambda pair: -pair[0])

    promising = [line for _, line in started[:_TUNED]]
    trials.prefetch(point(line, strides)[1] for line in promising for strides in (1, -1))
    finalists = [climbed(line) for line in promising]

    trials.prefetch((x.entry for x in finalists), in_full=True)
    scoring = 0.0
    for candidate in sorted(finalists, key=lambda x: -x.figure):
        if not scoring or trials.seconds + scoring < _SCORING * seconds:
            before = trials.seconds
            trials.score_full(candidate)
            scoring = max(scoring, trials.seconds - before)
    best = trials.best()
    return best, scoring or best.seconds


def _distilled_if_better(
    best: Candidate, context: FitContext, left: float, scoring: float
) -> MergeEntry | Fitted:
    import torch

    try:
        distilled = context.distill(best.entry, **_distillation(context, left, scoring))
    except (WeightsmithError, MemoryError, torch.OutOfMemoryError) as error:
        cause = str(error) or "Memory ran out."
        return Fitted(best.entry, warnings=[f"It is not distilled. {cause}"])
    steps = distilled.distill and distilled.distill.steps
    (score,) = context.score([distilled], [best.values | {"distill": steps}])
    if score >= context.trials.score_full(best):
        return distilled
    return best.entry


def _distillation(context: FitContext, left: float, scoring: float) -> dict[str, Any]:
    """With as many inputs as there is time for, if a step takes four times as long as scoring."""
    usual = Distillation()
    samples = usual.samples
    if sizes := context.trials.sizes:
        each = scoring / sum(sizes.values())
        samples = int(left / (each * len(context.teachers()) * (1 + 4 * _PASSES)))
    samples = min(max(samples, _FEWEST_SAMPLES), _MOST_SAMPLES)
    steps = max(_MOST_PASSES * input_count(context, samples) // usual.batch_size, _LEAST_STEPS)
    return {"steps": steps, "seconds": left, "samples": samples}
