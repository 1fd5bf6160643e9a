"""`ws.merge_adapter`: a recipe's result as an adapter for its base.

The recipe is planned as for a model, and the adapter is read off that plan. So the two agree.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from weightsmith.diagnostics.findings import Findings
from weightsmith.diagnostics.text import table
from weightsmith.merging.adapters.card import adapter_record
from weightsmith.merging.adapters.combining import AdapterCombination
from weightsmith.merging.adapters.differences import DEFAULT_RANK, Accuracy, Factorer, Progress
from weightsmith.merging.adapters.inputs import RecipeInputs
from weightsmith.merging.adapters.linearity import is_linear
from weightsmith.merging.adapters.needs import needs_of_weights
from weightsmith.merging.adapters.result import Extraction
from weightsmith.merging.adapters.routes import Router
from weightsmith.merging.extraction import extract
from weightsmith.merging.planning.plan import Plan
from weightsmith.merging.preview import stage_tables
from weightsmith.merging.recipe.reading import recipe_documents
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.interop.adapters.changes import LoraChange
from weightsmith.weights.interop.adapters.dialects import DIALECTS, checked_dialect
from weightsmith.weights.io.formats.metadata import combined

RecipeSource = str | os.PathLike[str] | Mapping[str, Any]

_FLOAT32_ERROR = 1e-5  # that factoring can reach for certain


def merge_adapter(
    recipe: RecipeSource,
    *,
    rank: int | None = None,
    max_error: float | None = None,
    dialect: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    strict: bool = False,
    progress: Progress | None = None,
) -> Extraction:
    """Merge as a recipe says, and give the result as an adapter. The work is done now.

    A linear merge of adapters is exact, and needs no base. `rank` limits the rank, and `max_error`
    gives each layer the lowest rank that misses at most that share of its change. Any other merge
    has rank 32 unless one of them is given. `overrides` are top-level keys for every stage.
    """
    accuracy = Accuracy(rank, max_error)
    return plan_adapter(recipe, accuracy, dialect, overrides=overrides, strict=strict).run(progress)


@dataclass(frozen=True)
class AdapterPlan:
    inputs: RecipeInputs
    merge: Plan
    base: Checkpoint
    combination: AdapterCombination | None  # None where the merged model is compared with the base
    accuracy: Accuracy
    dialect: str | None  # None for the one that suits the model

    def run(self, progress: Progress | None = None) -> Extraction:
        recipe = self.inputs.stages[-1].recipe
        dtype = recipe.out_dtype or recipe.dtype
        factorer = Factorer(self._accuracy_to_reach, dtype)
        if self.combination is None:
            model, insists = self.merge.checkpoint, self.inputs.allow_crimes
            result = extract(model, self.base, factorer, self.dialect, insists, progress)
            if adapters := self.inputs.distinct_adapters:
                result = result.with_metadata(combined(x.stored.metadata for x in adapters))
        else:
            result = self.combination.result(factorer, self.dialect, progress)
        record = adapter_record(self.merge, self.base, recipe, self.accuracy, result)
        return replace(result, record=record)

    def preview(self, out: Path) -> list[str]:
        """What a dry run shows."""
        base = self.base.name
        if self.combination and self.combination.true_base is None:
            base += ", which is not needed"
        dialect = self.dialect or "the one that suits the model"
        if out.suffix.lower() == ".gguf":
            dialect = "GGUF"
        rows = [("Base", base), ("Rank", self._rank_in_words()), ("Dialect", dialect)]
        heading = f"An adapter, to {out} (not written: this is a dry run)"
        return [*stage_tables(self.merge), heading, *table(rows)]

    @property
    def _is_exact(self) -> bool:
        recipes = [stage.recipe for stage in self.inputs.stages]
        return all(map(is_linear, recipes)) and not any(needs_of_weights(self.inputs, recipes))

    @property
    def _accuracy_to_reach(self) -> Accuracy:
        """A LoHa or a LoKr has no pair of factors, so its true rank must be found."""
        changes = [x for adapter in self.inputs.distinct_adapters for x in adapter.changes.values()]
        is_plain = all(isinstance(change, LoraChange) for change in changes)
        if self._is_exact and not is_plain and self.accuracy == Accuracy():
            return Accuracy(max_error=_FLOAT32_ERROR, is_implied=True)
        return self.accuracy

    def _rank_in_words(self) -> str:
        rank, error = self.accuracy.rank, self.accuracy.max_error
        limits = []
        if error is not None:
            limits.append(f"the lowest that misses at most {error:g} of each layer")
        if rank is not None:
            limits.append(f"at most {rank}")
        if not limits and self._is_exact:
            return "each layer's true rank, so the adapter is exact but for rounding"
        return ", and ".join(limits) or f"{DEFAULT_RANK}, or the true rank of a sum of LoRAs"


def plan_adapter(
    recipe: RecipeSource,
    accuracy: Accuracy,
    dialect: str | None,
    *,
    overrides: Mapping[str, Any] | None = None,
    strict: bool = False,
    dry_run: bool = False,
) -> AdapterPlan:
    """Check the recipe, and choose the way to its adapter. Nothing is computed."""
    dialect, findings = checked_dialect(dialect), Findings(strict)
    inputs = RecipeInputs(recipe_documents(recipe), overrides or {}, findings)
    dialects = {adapter.dialect for adapter in inputs.distinct_adapters}
    if dialect is None and len(dialects) == 1 and dialects <= set(DIALECTS):
        dialect = dialects.pop()
    route = Router(inputs, findings, strict, dry_run).choose()
    findings.report()
    return AdapterPlan(inputs, *route, accuracy, dialect)
