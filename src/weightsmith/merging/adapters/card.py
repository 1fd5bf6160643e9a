"""The recipe and the model card that are saved beside a merged adapter."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from weightsmith._version import VERSION
from weightsmith.config.documents import write_documents
from weightsmith.merging.adapters.differences import Accuracy
from weightsmith.merging.adapters.result import Extraction
from weightsmith.merging.planning.plan import Plan
from weightsmith.merging.planning.record import hub_id, mention
from weightsmith.merging.recipe.schema import Recipe
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.io.locations import Location, on_hub
from weightsmith.weights.io.output.record import RECIPE, MergeRecord

_LIBRARIES = {"peft": "peft", "diffusers": "diffusers", "kohya": "diffusers", "mlx": "mlx"}


def adapter_record(
    plan: Plan, base: Checkpoint, recipe: Recipe, accuracy: Accuracy, result: Extraction
) -> MergeRecord:
    """`recipe` is the last stage as the user wrote it."""
    recipes = [dict(stage) for stage in plan.record.recipes]
    for stage, planned in zip(recipes, plan.stages, strict=True):
        implied = planned.inputs.base
        if implied and implied.checkpoint is base and not base.locations and result.base is None:
            del stage["base_model"]  # it has no name, and is implied again
    if dtype := recipe.out_dtype or recipe.dtype:
        recipes[-1]["dtype"] = str(dtype)
    flags = {
        "--rank": accuracy.rank,
        "--max-error": accuracy.max_error,
        "--dialect": result.dialect,
    }
    command = " ".join(f"{flag} {value}" for flag, value in flags.items() if value is not None)
    heading = f"# `weightsmith merge --adapter {command}` on this file writes it again.\n"
    return replace(plan.record, heading=heading, recipes=recipes, card=_card(plan, base, result))


def _card(plan: Plan, base: Checkpoint, result: Extraction) -> str:
    metadata: dict[str, Any] = {}
    if base.locations and (name := _on_the_hub(base.locations[0])):
        metadata["base_model"] = name
    metadata["base_model_relation"] = "adapter"
    metadata["library_name"] = _LIBRARIES[result.dialect]
    metadata["tags"] = ["lora", "merge", "weightsmith"]
    target = "its inputs' base"
    if base.locations:
        target = mention(base.locations[0])
    accuracy = "It is exact, up to float32 rounding."
    if result.error:
        accuracy = f"It misses {result.error:.3g} of the merge's change to the base."
    lines = "".join(f"- {mention(location)}\n" for location in _inputs(plan, base))
    return (
        f"---\n{write_documents([metadata])}---\n\n# Merged adapter\n\n"
        f"A LoRA adapter for {target}, made with weightsmith {VERSION} by the "
        f"`{plan.stages[-1].stage.recipe.merge_method}` method, from:\n\n{lines}\n"
        f"{accuracy} [{RECIPE}]({RECIPE}) holds the settings, revisions and seed.\n"
    )


def _on_the_hub(location: Location) -> str | None:
    """An absent base has no revision to show that it is on the Hub, so its name must do."""
    if "/" in location.name and on_hub(location.name) == (location.name, ""):
        return location.name
    return hub_id(location)


def _inputs(plan: Plan, base: Checkpoint) -> Sequence[Location]:
    stages = [stage.checkpoint for stage in plan.stages]
    models = [model.checkpoint for stage in plan.stages for model in stage.inputs.merged]
    stored = [model for model in models if model not in stages]
    locations = dict.fromkeys(location for model in stored for location in model.locations)
    return [location for location in locations if location not in base.locations]
