"""Step 1 of an experiment: check everything, and list the stages. Nothing is written."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from weightsmith.config.names import BASE, EXPERTS
from weightsmith.experiments.checks import check
from weightsmith.experiments.export_settings import EXPORTS, ExportSettings
from weightsmith.experiments.exports import ChooseBest, ScoreExport, WriteExport, check_exports
from weightsmith.experiments.run import Stage
from weightsmith.experiments.stages import (
    CompareExperts,
    CopyInputs,
    Fit,
    FitBaseHead,
    FitHead,
    Merge,
    Pretrain,
    ScoreBase,
    ScoreEnsemble,
    ScoreExpert,
    ScoreMerge,
    TrainExpert,
    WriteAnswers,
)
from weightsmith.experiments.workspace import Workspace
from weightsmith.fusion.api import MergeFitter

Needs = tuple[Stage[Any], ...]


def plan(workspace: Workspace) -> list[Stage[Any]]:
    """Raise every fault that shows without training or merging, or else return the stages."""
    return list_stages(workspace, checked_merges(workspace))


def checked_merges(workspace: Workspace) -> dict[str, MergeFitter]:
    merges = check(workspace)
    check_exports(workspace, merges)
    return merges


def list_stages(workspace: Workspace, merges: Mapping[str, MergeFitter]) -> list[Stage[Any]]:
    """Each stage comes after all that it needs. `merges` are as `checked_merges` gives them."""
    experiment, evaluator = workspace.experiment, workspace.evaluator

    base: tuple[Stage[Any], ...] = ()
    if experiment.config.pretrain:
        base = (Pretrain(BASE, needs=()),)
    experts = {task: TrainExpert(task, needs=base) for task in experiment.to_train}
    trainings = (*base, *experts.values())

    # What each task's own stages wait for: the base, its expert, its answers and its head.
    of_task = dict.fromkeys(evaluator.tasks, base)
    for task, training in experts.items():
        of_task[task] += (training,)
    answers = [WriteAnswers(task, needs=base) for task in evaluator.tasks_to_answer]
    for answering in answers:
        of_task[answering.name] += (answering,)
    with_heads = [task for task in evaluator.tasks if evaluator.task_heads.is_needed(task)]
    heads = [FitHead(task, needs=of_task[task]) for task in with_heads]
    for head in heads:
        of_task[head.name] += (head,)
    base_heads = [FitBaseHead(task, needs=of_task[task]) for task in with_heads]

    stages = [*trainings, *answers, *heads, *base_heads]
    stages.append(ScoreBase(BASE, needs=(*base, *answers, *base_heads)))
    with_experts = [task for task in evaluator.tasks if task in experiment.models]
    stages += [ScoreExpert(task, needs=of_task[task]) for task in with_experts]
    inputs = CopyInputs("inputs", needs=trainings)
    stages.append(inputs)

    shared = (*trainings, *answers, *heads, inputs)
    for name, fitter in merges.items():
        fit = Fit(name, needs=shared, searches=fitter.searches)
        if fitter.is_ensemble:
            stages += [fit, ScoreEnsemble(name, needs=(*shared, fit))]
        else:
            merge = Merge(name, needs=(*shared, fit))
            stages += [fit, merge, ScoreMerge(name, needs=(*shared, merge))]
    stages += _export_stages(experiment.config.export, tuple(stages), shared)
    return [*stages, CompareExperts(EXPERTS, needs=(*trainings, inputs))]


def _export_stages(
    exports: Sequence[ExportSettings], earlier: Needs, shared: Needs
) -> list[Stage[Any]]:
    stages: list[Stage[Any]] = []
    if any(settings.merge is None for settings in exports):
        stages.append(ChooseBest(EXPORTS, needs=earlier))
        earlier += (stages[0],)
    for settings in exports:
        name = f"{EXPORTS}/{settings.file_name(settings.merge or 'best')}"
        export = WriteExport(name, needs=earlier, settings=settings)
        stages += [export, ScoreExport(name, needs=(*shared, export))]
    return stages
