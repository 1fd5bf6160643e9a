"""Planning a whole recipe: its stages, in the order in which they depend on each other."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from weightsmith.config.documents import Document
from weightsmith.errors import InputError
from weightsmith.merging.findings import Findings
from weightsmith.merging.planning.cast import Cast, references
from weightsmith.merging.planning.stage import StagePlan, plan_stage
from weightsmith.merging.recipe.reading import Stage, read_stages
from weightsmith.merging.record import record_files
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.comparing import equal, look_equal
from weightsmith.weights.loading import Loader


@dataclass(frozen=True)
class Plan:
    stages: Sequence[StagePlan]  # the last gives the result
    checkpoint: Checkpoint


def plan_merge(
    documents: list[Document],
    *,
    overrides: Mapping[str, Any] | None = None,
    strict: bool = False,
    dry_run: bool = False,
) -> Plan:
    """Check a recipe against its models, and raise all faults at once. Nothing is computed.

    `overrides` are top-level keys for every stage. A dry run reads only small samples of weights.
    """
    findings = Findings(strict)
    for document in documents:
        if isinstance(document.data, dict):
            document.data.update(overrides or {})
    loader = Loader(documents[0].folder)
    plans: list[StagePlan] = []
    for stage in _in_order(read_stages(documents, findings), findings):
        cast = Cast(stage, loader, findings)
        plans.append(plan_stage(stage, cast, look_equal if dry_run else equal, findings))
        if findings.failed:
            break
        if stage.recipe.name:
            loader.named[stage.recipe.name] = plans[-1].checkpoint
    findings.report()
    result = plans[-1].checkpoint
    files = {Path(document.label).absolute() for document in documents if document.folder}
    return Plan(plans, replace(result, record=record_files(plans), inputs=result.inputs | files))


def _in_order(stages: list[Stage], findings: Findings) -> list[Stage]:
    """The stages that the result needs, each after those that it uses."""
    if len(stages) == 1:
        return stages
    by_name: dict[str | None, Stage] = {}
    for stage in stages:
        if by_name.setdefault(stage.recipe.name, stage) is not stage:
            what = (
                f"is also named {stage.recipe.name}" if stage.recipe.name else "has no name either"
            )
            raise InputError(
                f"{stage.document.where('name')}: An earlier document {what}. Give each stage its "
                "own `name`; only the last may have none."
            )
    uses = {name: _mentions(stage) & by_name.keys() for name, stage in by_name.items()}
    used = set().union(*uses.values())
    final = (
        None
        if None in by_name
        else [stages[-1].recipe.name, *(n for n in uses if n not in used)][-1]
    )
    needed: dict[str | None, set[str | None]] = {}
    pending = [final]
    while pending:
        if (name := pending.pop()) not in needed:
            needed[name] = uses[name]
            pending += uses[name]
    for name in by_name.keys() - needed.keys():
        where = by_name[name].document.where("name")
        findings.doubt(f"{where}: The result does not use the stage {name}, so it is skipped.")
    try:
        return [by_name[name] for name in TopologicalSorter(needed).static_order()]
    except CycleError as error:
        cycle = error.args[1]
        where = by_name[cycle[0]].document.where("name")
        raise InputError(f"{where}: Stages use each other: {' -> '.join(cycle)}.") from error


def _mentions(stage: Stage) -> set[str | None]:
    models = [reference.model for reference, _, _ in references(stage.recipe)]
    names = [model if isinstance(model, str) else model.name for model in models]
    return {spelling for name in names for spelling in (name, name.partition("+")[0])}
