"""A merge entry as a recipe, and the files that make its result usable."""

from __future__ import annotations

import re
import tempfile
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from weightsmith.config.components import described
from weightsmith.config.documents import Document
from weightsmith.errors import InputError, WeightsmithNote, WeightsmithWarning, warn
from weightsmith.evaluation.predictor import (
    PREDICTOR_FILE,
    Manifest,
    TaskUse,
    head_file,
    without_loaders,
)
from weightsmith.experiments.pools import Pools
from weightsmith.merging.methods import METHODS
from weightsmith.merging.methods.method import Base
from weightsmith.merging.planning.plan import Plan, plan_merge
from weightsmith.reports.results import BASE, Flag
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.formats.side_files import SideFiles, belongs_to_tokenizer, write_json

_OWN_VOCABULARY = {"tokenizer", "tokenizer_source", "chat_template"}
_ABOUT_HEADS = re.compile(r"The head\b")  # each task keeps its own, whatever the merge takes


class Planner:
    """Plans each merge twice: first with stand-ins for the experts, and then in earnest."""

    def __init__(self, pools: Pools) -> None:
        self._pools = pools
        self.flags: dict[str, Flag] = {}  # each warning, by its text

    def plan(self, name: str, models: Mapping[str, Checkpoint], is_trial: bool = False) -> Plan:
        """`models` has the base and the experts."""
        place, own = ("merges", name), self._pools.document
        origins = {keys[2:]: where for keys, where in own.origins.items() if keys[:2] == place}
        recipe = _recipe(self._pools, name, [expert for expert in models if expert != BASE])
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
        if category is WeightsmithWarning and text not in self.flags:
            self.flags[text] = Flag(kind="merge", row=name, text=text)
            warn(text)
        elif category is WeightsmithNote and not is_trial and not _ABOUT_HEADS.match(message):
            warn(text, WeightsmithNote)


def _recipe(pools: Pools, name: str, experts: list[str]) -> dict[str, Any]:
    entry = pools.settings.merges[name]
    recipe: dict[str, Any] = (
        {"merge_method": entry} if isinstance(entry, str) else dict(entry or {})
    )
    if not experts:
        raise InputError(
            f"{pools.document.where('merges', name)}: There are no experts to merge. Give a task "
            "training data or an `expert`."
        )
    recipe.setdefault("seed", pools.settings.seed)
    if not recipe.keys() & {"models", "slices", "modules"}:
        recipe["models"] = experts
    try:
        method = METHODS[str(recipe["merge_method"])]
    except (KeyError, InputError):
        return recipe  # the planner says so, with the line
    if method.base is not Base.ORDINARY:
        recipe.setdefault("base_model", BASE)
    if "weight" in method.key_names() and isinstance(recipe.get("parameters") or {}, dict):
        recipe["parameters"] = {"weight": 1.0, **(recipe.get("parameters") or {})}
    family = pools.tasks._scorer.family
    if family.head_tensors() and family.backbone is family.module:
        listed = recipe["models"] if isinstance(recipe.get("models"), list) else ()
        names = (x.get("model") if isinstance(x, dict) else x for x in listed)
        recipe.setdefault("head_from", next((x for x in names if x in experts), None))
    return recipe


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_plain, value)]
    return "".join(value) if isinstance(value, str) else value


def files_for_use(pools: Pools) -> dict[str, bytes]:
    """The heads, the labels, and how the model is built and fed."""
    heads = {name: head for name, head in pools.tasks._heads.items() if head}
    component = pools.tasks._component
    block = None if component.is_live else without_loaders(described(component))
    for key in "path", "tokenizer", "start_from", "lora":
        (block or {}).pop(key, None)
    uses = {}
    for name, task in pools.tasks.items():
        declared = pools.settings.tasks[name].task
        steps = task.preprocess if declared.is_live else described(declared).get("preprocess", ())
        wanted = heads.get(name) or pools.tasks._scorer.wanted(name)
        has_answers = getattr(task, "_target_key", None) is not None
        uses[name] = TaskUse(
            kind=task._kind,
            labels=wanted.labels if wanted else None,
            preprocess=described(steps),
            prefix=getattr(task, "_prefix", ""),
            separator=getattr(task, "_separator", "") if has_answers else "",
            **{
                k: getattr(task, f"_{k}")
                for k in ("max_new_tokens", "until")
                if hasattr(task, f"_{k}")
            },
        )
    manifest = Manifest(model=block, tasks=uses).model_dump(mode="json", exclude_defaults=True)
    files = {
        PREDICTOR_FILE: write_json({"format": Manifest.model_fields["format"].default, **manifest})
    }
    with tempfile.TemporaryDirectory() as folder:
        pools.tasks._scorer.family.inputs.save(Path(folder))
        for file in filter(Path.is_file, Path(folder).rglob("*")):
            files[str(file.relative_to(folder))] = file.read_bytes()
    return files | {head_file(name): head.to_bytes() for name, head in heads.items()}


def usable(pools: Pools, name: str, merged: Checkpoint, files: SideFiles) -> Checkpoint:
    """With the tokenizer that it is scored with: the base's, unless the merge has made another."""
    entry, family = pools.settings.merges[name], pools.tasks._scorer.family
    keeps_own = isinstance(entry, dict) and bool(entry.keys() & _OWN_VOCABULARY)
    keeps_own = keeps_own or family.inputs.for_model(merged, family.backbone) is not family.inputs
    theirs = {
        path: file
        for path, file in merged.files.items()
        if not path.startswith("heads/") and (keeps_own or not belongs_to_tokenizer(path))
    }
    ours = {x: file for x, file in files.items() if not (keeps_own and belongs_to_tokenizer(x))}
    config = merged.config
    if config and not family.has_heads and not hasattr(family.module, "config"):
        config = {k: v for k, v in config.items() if k != "id2label"} or None  # one task's
    return replace(merged, files=theirs | ours, config=config)
