"""A dry run: the plan, what of it is done already, and what the merges will take."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from weightsmith.config.sizes import format_size
from weightsmith.diagnostics.errors import WeightsmithWarning, counted, listing
from weightsmith.diagnostics.text import brief_seconds, harmless, table
from weightsmith.experiments.peak_memory import memory_lines
from weightsmith.experiments.plan import checked_merges, list_stages
from weightsmith.experiments.run import Stage, StageOutput, StageOutputs
from weightsmith.experiments.stages import Fit, TrainExpert
from weightsmith.experiments.workspace import Workspace
from weightsmith.fusion.api import MergeFitter
from weightsmith.fusion.estimates import MergeNeeds
from weightsmith.fusion.settings import MergeKeys


def preview(workspace: Workspace) -> list[str]:
    merges = checked_merges(workspace)
    needs = _needs_of(merges)
    estimates = _estimates(merges, needs)
    stages = list_stages(workspace, merges)
    done = _done_already(stages, workspace)

    lines = ["The experiment is in order. Nothing was written: this is a dry run."]
    to_train = [x.name for x in stages if isinstance(x, TrainExpert) and x not in done]
    if to_train:
        count = counted(len(to_train), "model")
        lines.append(harmless(f"It would first train {count}: {listing(to_train, 12)}."))
    rows = [("Stage", "For", "State")]
    rows += [(x.title, harmless(x.name), _state(done.get(x))) for x in stages]
    memory = memory_lines(workspace, to_train, {name: x.memory for name, x in needs.items()})
    return [*lines, "", *table(rows, indent=""), *estimates, "", *memory]


def _done_already(stages: Sequence[Stage[Any]], workspace: Workspace) -> StageOutputs:
    """Run the stages with the cache closed, so that each one stops where it would compute."""
    done = StageOutputs()
    for stage in stages:
        if any(x not in done for x in stage.needs) or _has_objective(stage, workspace):
            continue
        # A stage that fails here, as a plugin's may in any way, is left to the real run.
        with suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore", WeightsmithWarning)
            output = stage.run(workspace, done.needed_by(stage))
            stage.apply(workspace, output.value)
            done[stage] = output
    return done


def _has_objective(stage: Stage[Any], workspace: Workspace) -> bool:
    """A search calls the user's objective in every run, to see whether its scores still hold."""
    if not isinstance(stage, Fit):
        return False
    keys = MergeKeys.of(workspace.experiment.config.merges[stage.name])
    return keys.tuning.objective is not None


def _state(output: object) -> str:
    if not isinstance(output, StageOutput):
        return "to do"
    if not output.times:
        return "nothing to do"
    return "done"


def _needs_of(merges: Mapping[str, MergeFitter]) -> dict[str, MergeNeeds]:
    if not merges:
        return {}
    pace = next(iter(merges.values())).seconds_per_sample()
    return {name: fitter.estimate(pace) for name, fitter in merges.items()}


def _estimates(merges: Mapping[str, MergeFitter], all_needs: Mapping[str, MergeNeeds]) -> list[str]:
    if not merges:
        return []
    rows, total = [("Merge", "Method", "Data", "Time", "Memory")], 0.0
    for name, fitter in merges.items():
        needs, time = all_needs[name], ""
        if needs.is_limit:
            time = f"up to {_roughly(needs.seconds)}"
        elif needs.seconds:
            time = _roughly(needs.seconds)
        splits = "+".join(fitter.splits) or "none"
        rows.append((harmless(name), fitter.method, splits, time, format_size(needs.memory)))
        total += needs.seconds
    if len(merges) > 1:
        rows.append(("all", "", "", _roughly(total), ""))
    note = "The times are rough, and leave out training, scoring, your objective and the cache."
    return ["", *table(rows, indent="", right_from=3), "", note]


def _roughly(seconds: float) -> str:
    if seconds < 1:
        return "under 1 s"
    return brief_seconds(seconds)
