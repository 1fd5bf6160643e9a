"""A merge entry as a recipe, and as a plan."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Mapping
from typing import Any

from weightsmith.config.blocks import located
from weightsmith.config.documents import Document
from weightsmith.errors import InputError, WeightsmithNote, WeightsmithWarning, listing, warn
from weightsmith.experiments.reading import Experiment
from weightsmith.merging.methods import METHODS
from weightsmith.merging.methods.method import Base
from weightsmith.merging.planning.plan import Plan, plan_merge
from weightsmith.reports.results import BASE, Flag
from weightsmith.weights.checkpoint import Checkpoint

# Each task keeps its own head and labels, whichever the merge takes.
_ABOUT_HEADS = re.compile(r"The head\b|The result has no config")


class Planner:
    """Plans each merge twice: first with stand-ins for the experts, and then in earnest."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self.flags: dict[str, Flag] = {}  # each warning, by its text

    def plan(self, name: str, models: Mapping[str, Checkpoint], is_trial: bool = False) -> Plan:
        """`models` has the base and the experts."""
        place, own = ("merges", name), self._experiment.document
        origins = {keys[2:]: where for keys, where in own.origins.items() if keys[:2] == place}
        recipe = _recipe(self._experiment, name, [expert for expert in models if expert != BASE])
        folder = getattr(recipe.get("merge_method"), "folder", None)
        document = Document(_plain(recipe), own.label, folder, origins=origins)
        caught: list[warnings.WarningMessage] = []
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", WeightsmithWarning)
                return plan_merge(
                    [document], dry_run=is_trial, named=models, are_stand_ins=is_trial
                )
        finally:
            for each in caught:
                self._pass_on(name, str(each.message), each.category, is_trial)

    def _pass_on(self, name: str, message: str, category: type[Warning], is_trial: bool) -> None:
        text = f"The merge {name}: {message}"
        if _ABOUT_HEADS.match(message):
            return
        if category is WeightsmithWarning and text not in self.flags:
            self.flags[text] = Flag(kind="merge", row=name, text=text)
            warn(text)
        elif category is WeightsmithNote and not is_trial:
            warn(text, WeightsmithNote)


def _recipe(experiment: Experiment, name: str, experts: list[str]) -> dict[str, Any]:
    entry, where = experiment.config.merges[name], experiment.document.where("merges", name)
    recipe: dict[str, Any] = (
        {"merge_method": entry} if isinstance(entry, str) else dict(entry or {})
    )
    if not experts:
        raise InputError(
            f"{where}: There are no experts to merge. Give a task training data or an `expert`."
        )
    recipe.setdefault("seed", experiment.config.seed)
    if not recipe.keys() & {"models", "slices", "modules"}:
        recipe["models"] = experts
    listed = recipe["models"] if isinstance(recipe.get("models"), list) else ()
    names = [x.get("model") if isinstance(x, dict) else x for x in listed]
    for word in (x for x in names if isinstance(x, str) and x not in (BASE, *experts)):
        if not re.search(r"[/\\+]", word) and not os.path.exists(located(word)):
            raise InputError(
                f"{where}: There is no expert {word!r:.80}. The experts are: "
                f"{listing(experts, 12)}. Name a Hub model with its owner."
            )
    try:
        method = METHODS[str(recipe["merge_method"])]
    except (KeyError, InputError):
        return recipe  # the planner says so, with the line
    if method.base is not Base.ORDINARY:
        recipe.setdefault("base_model", BASE)
    if "weight" in method.key_names() and isinstance(recipe.get("parameters") or {}, dict):
        recipe["parameters"] = {"weight": 1.0, **(recipe.get("parameters") or {})}
    family = experiment.bench.scorer.family
    if family.head_tensors() and family.backbone is family.module:
        recipe.setdefault("head_from", next((x for x in names if x in experts), None))
    return recipe


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_plain, value)]
    return "".join(value) if isinstance(value, str) else value
