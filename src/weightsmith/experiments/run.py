"""Step 2 of an experiment: run its stages, through one cache and one executor.

The stages go in *rounds*, one round after another. Within a round, the stages that have the same
name form one *job*, such as the fitting, merging and scoring of one merge. A job runs in a single
process, and the jobs of a round do not need each other, so an executor may run them side by side.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from weightsmith.diagnostics.errors import WeightsmithError, with_users_line
from weightsmith.experiments.folder import OccupiedError
from weightsmith.experiments.workspace import Journal, Workspace
from weightsmith.reports.results import StageTime

Value = TypeVar("Value")


@dataclass(frozen=True)
class StageOutput(Generic[Value]):
    value: Value
    times: Sequence[StageTime] = ()  # of the work behind it, whether done now or reused


@dataclass(frozen=True)
class Failure:
    cause: str


@dataclass(frozen=True, eq=False)
class Stage(ABC, Generic[Value]):
    """One step of an experiment. It is plain data, so it can be printed or sent to a worker."""

    name: str  # of its task, model or merge
    needs: tuple[Stage[Any], ...]

    title: ClassVar[str]  # in a dry run's list
    round: ClassVar[str]
    may_fail: ClassVar[bool] = False  # without ending the run
    outlives_failures: ClassVar[bool] = False  # of the stages that it needs
    done_on_cluster: ClassVar[str] = ""  # the verb for a job that a worker has ended with it

    @abstractmethod
    def run(self, workspace: Workspace, upstream: StageOutputs) -> StageOutput[Value]:
        """`upstream` has the outputs of the stages that it needs."""

    def apply(self, workspace: Workspace, value: Value) -> None:
        """Make its result part of a workspace, which may be another process's. It may repeat."""

    def stays_here(self, workspace: Workspace) -> bool:
        """Whether its job runs in the process that leads the run, even where there are workers."""
        return False

    def device(self, workspace: Workspace) -> str:
        return workspace.experiment.config.evaluate.device


class StageOutputs(dict[Stage[Any], StageOutput[Any] | Failure]):
    def of(self, kind: type[Stage[Value]]) -> dict[str, Value]:
        """By name, the values of those stages of one class that have succeeded."""
        return {
            stage.name: output.value
            for stage, output in self.items()
            if type(stage) is kind and isinstance(output, StageOutput)
        }

    def needed_by(self, *stages: Stage[Any]) -> StageOutputs:
        return StageOutputs({x: self[x] for stage in stages for x in stage.needs if x in self})


class _StageJob(NamedTuple):
    stages: list[Stage[Any]]
    upstream: StageOutputs
    journal: Journal


def run_stages(
    stages: Sequence[Stage[Any]], workspace: Workspace, upstream: StageOutputs | None = None
) -> StageOutputs:
    """Return their outputs, in their order. `upstream` has any others that they need."""
    outputs = StageOutputs(upstream or {})
    for _, in_round in groupby(stages, key=lambda stage: stage.round):
        by_name: dict[str, list[Stage[Any]]] = {}
        for stage in in_round:
            by_name.setdefault(stage.name, []).append(stage)
        journal = workspace.journal()
        jobs = [_StageJob(own, outputs.needed_by(*own), journal) for own in by_name.values()]
        outputs.update(_run_round(jobs, workspace))
    return StageOutputs({stage: outputs[stage] for stage in stages})


def _run_round(jobs: Sequence[_StageJob], workspace: Workspace) -> StageOutputs:
    stays = [any(stage.stays_here(workspace) for stage in job.stages) for job in jobs]
    sent = [job for job, stays_here in zip(jobs, stays, strict=True) if not stays_here]
    devices = jobs[0].stages[0].device(workspace), workspace.engine_settings.device
    work = partial(_run_job, workspace)
    outputs, returned = StageOutputs(), 0
    with closing(workspace.executor.map(work, sent, devices)) as results:
        for job, stays_here in zip(jobs, stays, strict=True):
            if stays_here:
                own, journal = work(job, None)
            else:
                own, journal = next(results)
                returned += 1
            workspace.catch_up(journal)
            last, outcome = job.stages[-1], own[-1]
            if isinstance(outcome, Failure):
                own[-1] = Failure(workspace.report_failure(last.name, outcome.cause))
            elif workspace.executor.has_workers and last.done_on_cluster and not stays_here:
                count = f"({returned} of {len(sent)})"
                workspace.folder.say(f"{last.done_on_cluster} {last.name} on the cluster {count}.")
            finished = dict(zip(job.stages, own, strict=True))
            apply_outputs(finished, workspace)
            outputs.update(finished)
    return outputs


def _run_job(
    workspace: Workspace, job: _StageJob, cores: int | None
) -> tuple[list[StageOutput[Any] | Failure], Journal]:
    """This is all that a worker does. It has a workspace of its own."""
    workspace.catch_up(job.journal)
    outputs = StageOutputs(job.upstream)
    with workspace.limited_to(cores):
        apply_outputs(job.upstream, workspace)
        for stage in job.stages:
            outputs[stage] = _run_stage(stage, workspace, outputs.needed_by(stage))
    return [outputs[stage] for stage in job.stages], workspace.journal()


def _run_stage(
    stage: Stage[Any], workspace: Workspace, upstream: StageOutputs
) -> StageOutput[Any] | Failure:
    for output in upstream.values():
        if isinstance(output, Failure) and not stage.outlives_failures:
            return output
    try:
        return stage.run(workspace, upstream)
    except Exception as error:  # a plugin's method may raise anything
        if not stage.may_fail or isinstance(error, OccupiedError):
            raise
        if isinstance(error, WeightsmithError):
            return Failure(str(error))
        return Failure(with_users_line(error))


def apply_outputs(
    outputs: Mapping[Stage[Any], StageOutput[Any] | Failure], workspace: Workspace
) -> None:
    for stage, output in outputs.items():
        if isinstance(output, StageOutput):
            stage.apply(workspace, output.value)
