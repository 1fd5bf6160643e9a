"""Planning a whole recipe: its stages, in the order in which they depend on each other."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from weightsmith.config.documents import Document
from weightsmith.merging.findings import Findings
from weightsmith.merging.kinship import check_kinship
from weightsmith.merging.planning.cast import Cast
from weightsmith.merging.planning.ordering import in_order, worth_writing
from weightsmith.merging.planning.stage import StagePlan, plan_stage
from weightsmith.merging.recipe.reading import read_stages
from weightsmith.merging.record import record_files
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.comparing import equal, look_equal
from weightsmith.weights.loading import Loader
from weightsmith.weights.spilling import spilled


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
    stages = in_order(read_stages(documents, findings), findings)
    written, compare = worth_writing(stages), look_equal if dry_run else equal
    for stage in stages:
        cast = Cast(stage, loader, findings)
        plan = plan_stage(stage, cast, compare, findings)
        if stage.recipe.name in written:
            plan = replace(plan, checkpoint=spilled(plan.checkpoint))
        plans.append(plan)
        if findings.failed:
            break
        check_kinship(cast.merged, cast.base, compare, findings)
        if stage.recipe.name:
            loader.named[stage.recipe.name] = plan.checkpoint
    findings.report()
    result = plans[-1].checkpoint
    files = {Path(document.label).absolute() for document in documents if document.folder}
    return Plan(plans, replace(result, record=record_files(plans), inputs=result.inputs | files))
