"""Choosing how to get from a recipe to an adapter, with as little of the base as will do."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from weightsmith.diagnostics.errors import InputError
from weightsmith.diagnostics.findings import Findings
from weightsmith.merging.adapters.absent_base import AbsentBase, check_one_base, entries_of
from weightsmith.merging.adapters.combining import AdapterCombination, modules_on
from weightsmith.merging.adapters.inputs import AdapterInput, RecipeInputs
from weightsmith.merging.adapters.linearity import check_base_is_kept, check_layers_stay, is_linear
from weightsmith.merging.adapters.needs import needs_of_layout, needs_of_weights
from weightsmith.merging.planning.plan import Plan, plan_merge
from weightsmith.weights.checkpoint import Checkpoint

# A model is rounded to the recipe's type, which would take much of an adapter's change away.
_UNROUNDED = {"dtype": None, "out_dtype": None}


class Route(NamedTuple):
    merge: Plan
    base: Checkpoint  # the true one, or its stand-in
    combination: AdapterCombination | None  # None where the merged model is compared with the base


class Router:
    def __init__(
        self, inputs: RecipeInputs, findings: Findings, strict: bool, dry_run: bool
    ) -> None:
        self._inputs, self._findings = inputs, findings
        self._strict, self._dry_run = strict, dry_run
        self._adapters = inputs.distinct_adapters
        self._recipes = [stage.recipe for stage in inputs.stages]
        self._entries = [entry for recipe in self._recipes for entry in entries_of(recipe)]

    def choose(self) -> Route:
        if reason := next(needs_of_weights(self._inputs, self._recipes), None):
            return self._by_comparing(self._needed_base(reason))
        # A base that is at hand has the last word on names, layers and tokenizers.
        base = self._base_at_hand()
        if base is not None and any(adapter.whole for adapter in self._adapters):
            return self._by_comparing(base)
        if base is not None and (route := self._on_true_base(base)):
            return route
        # Filters and most methods work on the base's tensors, which these modules are not.
        has_filters = any(entry.filter for entry in self._entries)
        has_rules = any(recipe.tensors for recipe in self._recipes)
        is_plain_sum = all(map(is_linear, self._recipes)) and not has_filters and not has_rules
        if base is not None and not is_plain_sum:
            return self._by_comparing(base)
        if reason := next(needs_of_layout(self._adapters, self._recipes), None):
            base = base or self._needed_base(reason)
            return self._on_true_base(base) or self._by_comparing(base)
        return self._on_stand_in(base)

    def _base_at_hand(self) -> Checkpoint | None:
        if not self._inputs.base_is_at_hand:
            return None
        try:
            return self._inputs.load_base()
        except InputError as error:
            self._findings.note(f"The adapters are merged without their base. {error}")
            return None

    def _needed_base(self, reason: str) -> Checkpoint:
        try:
            return self._inputs.load_base()
        except InputError as error:
            raise InputError(f"This merge needs its base, as {reason}. {error}") from error

    def _by_comparing(self, base: Checkpoint) -> Route:
        return Route(self._plan(base, lambda given: self._inputs.apply(base, given)), base, None)

    def _on_true_base(self, base: Checkpoint) -> Route | None:
        """None unless each of the adapters' modules is one of the base's weights."""
        inputs = self._inputs
        modules = modules_on({inputs.apply(base, x): x.adapter for x in inputs.adapters.values()})
        if modules is None or any(adapter.whole for adapter in self._adapters):
            return None
        merge = self._by_comparing(base).merge
        return Route(merge, base, AdapterCombination(merge, inputs, modules, base, base))

    def _on_stand_in(self, true_base: Checkpoint | None) -> Route:
        inputs = self._inputs
        if true_base is None and not inputs.allow_crimes:
            check_one_base(self._adapters)
        absent = AbsentBase(self._adapters, self._recipes, inputs.base_location)
        merge = self._plan(absent.checkpoint, lambda given: absent.with_adapter(given.adapter))
        combination = AdapterCombination(
            merge, inputs, absent.modules, absent.checkpoint, true_base
        )
        if names := combination.depending_on_base():
            reason = f"the adapters hold {names[0]} in full, and their weights do not sum to 1"
            return self._by_comparing(self._needed_base(reason))
        if any(len(entry.values) > 1 for entry in self._entries):
            self._findings.note("Gradients end at the last layer that the adapters change.")
        return Route(merge, absent.checkpoint, combination)

    def _plan(self, base: Checkpoint, adapted: Callable[[AdapterInput], Checkpoint]) -> Plan:
        documents = self._inputs.with_models(base, adapted)
        self._findings.report()
        plan = plan_merge(
            documents, overrides=_UNROUNDED, strict=self._strict, dry_run=self._dry_run
        )
        check_layers_stay(plan.stages)
        check_base_is_kept(plan.stages)
        return plan
