"""The models that a recipe names, sorted into adapters, their base, and whole models.

Only the adapters are opened, as the base may be neither on this machine nor within reach.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from weightsmith.config.documents import Document, Keys
from weightsmith.config.paths import local_path
from weightsmith.diagnostics.errors import InputError
from weightsmith.diagnostics.findings import Findings
from weightsmith.merging.adapters.linearity import adds_to_base
from weightsmith.merging.methods import METHODS
from weightsmith.merging.methods.method import Base
from weightsmith.merging.planning.ordering import in_order
from weightsmith.merging.recipe.reading import RecipeStage, override, read_stages
from weightsmith.merging.recipe.references import Reference
from weightsmith.merging.stage_inputs import references
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.comparing import equal
from weightsmith.weights.interop.adapters.adapter import Adapter, model_name
from weightsmith.weights.io.locations import Location, model_in
from weightsmith.weights.loading import ModelLoader

Source = Location | Checkpoint


@dataclass(frozen=True, eq=False)
class AdapterInput:
    location: Location
    adapter: Adapter
    base: Source | None  # that the recipe gives, or else that the adapter names


class RecipeInputs:
    def __init__(
        self, documents: list[Document], overrides: Mapping[str, Any], findings: Findings
    ) -> None:
        self._documents = documents
        override(documents, overrides)
        # Planning reads the recipe again, and gives the warnings then.
        silent = Findings()
        self.stages = in_order(read_stages(documents, silent), silent)
        if silent.failed:
            silent.report()
        self.allow_crimes = any(stage.recipe.allow_crimes for stage in self.stages)
        self._findings, self._beside = findings, documents[0].folder
        self._loader = ModelLoader(self._beside, allow_crimes=self.allow_crimes)
        self._loader.warn = findings.warning
        self._stage_names = {stage.recipe.name for stage in self.stages}

        self.adapters: dict[Reference, AdapterInput] = {}
        self.others: dict[Reference, Source] = {}  # all that is neither an adapter nor a stage
        self._sort()
        self.base = self._choose_base()
        self._of_base = [ref for ref, source in self.others.items() if self._is_base(source)]
        for reference in self._of_base:
            del self.others[reference]

    @property
    def distinct_adapters(self) -> list[Adapter]:
        return list({id(x.adapter): x.adapter for x in self.adapters.values()}.values())

    @property
    def base_is_at_hand(self) -> bool:
        if isinstance(self.base, Location):
            return self._path(self.base) is not None
        return self.base is not None

    @property
    def base_location(self) -> Location | None:
        if isinstance(self.base, Location):
            return self.base
        return None

    def load_base(self) -> Checkpoint:
        if self.base is None:
            raise InputError("Neither the recipe nor an adapter names a base. Set `base_model`.")
        return self._loader.load(self.base)

    def apply(self, base: Checkpoint, given: AdapterInput) -> Checkpoint:
        return self._loader.load(base, given.location)

    def with_models(
        self, base: Checkpoint, adapted: Callable[[AdapterInput], Checkpoint]
    ) -> list[Document]:
        """The recipe, with these models in place of its names for the base and the adapters."""
        models = dict.fromkeys(self._of_base, base)
        models |= {reference: adapted(given) for reference, given in self.adapters.items()}
        documents = {id(document): replace(document) for document in self._documents}
        for stage in self.stages:
            document = documents[id(stage.document)]
            for reference, keys, _ in references(stage.recipe):
                if reference in models and "tokens" not in keys:
                    model = replace(reference, model=models[reference], lora=None)
                    document.data = _replaced(document.data, keys, model)
            if _implies_base(stage):
                document.data = {**document.data, "base_model": base}
        return list(documents.values())

    def _sort(self) -> None:
        mentions = [
            (reference, stage.document.where(*keys), keys[-1] == "base_model")
            for stage in self.stages
            for reference, keys, _ in references(stage.recipe)
        ]
        # What may be the base comes last, when the adapters have told what it is called.
        mentions.sort(key=lambda mention: (self._may_be_absent(mention[0]), mention[2]))
        faults = Findings()
        for reference, where, is_base_model in mentions:
            if reference not in self.adapters and reference not in self.others:
                with faults.collecting(where):
                    self._place(reference, is_base_model)
        faults.report()

    def _place(self, reference: Reference, is_base_model: bool) -> None:
        model, lora = self._parts(reference)
        if isinstance(model, Location) and model.name in self._stage_names:
            if lora is not None:
                self.others[reference] = lora
        elif lora is not None:
            self.adapters[reference] = AdapterInput(lora, self._loader.adapter(lora), model)
        elif isinstance(model, Location) and self._is_adapter(model, is_base_model):
            adapter = self._loader.adapter(model)
            self.adapters[reference] = AdapterInput(model, adapter, own_base(adapter))
        else:
            self.others[reference] = model

    def _parts(self, reference: Reference) -> tuple[Source, Location | None]:
        model, lora = reference.model, reference.lora
        if isinstance(model, str):
            model, lora = self._loader.split(model)
        if isinstance(model, Location):
            return model.parsed(self._beside), lora
        return model, lora

    def _may_be_absent(self, reference: Reference) -> bool:
        model, lora = self._parts(reference)
        return lora is None and isinstance(model, Location) and self._path(model) is None

    def _is_adapter(self, model: Location, is_base_model: bool) -> bool:
        if self._path(model) is None:
            bases = [x.base for x in self.adapters.values() if x.base is not None]
            if any(model_name(base.name) == model_name(model.name) for base in bases):
                return False
        try:
            return self._loader.is_adapter(model)
        except InputError:
            if is_base_model:  # which may be absent
                return False
            raise

    def _choose_base(self) -> Source | None:
        """One for all the adapters. The recipe's own name for it comes first."""
        named = [
            self.others[reference]
            for stage in self.stages
            for reference, keys, _ in references(stage.recipe)
            if keys[-1] == "base_model" and reference in self.others
        ]
        based = [x for x in self.adapters.values() if x.base is not None]
        bases = [x.base for x in based if x.base is not None]
        for given, base in zip(based, bases, strict=True):
            if not self._are_one(bases[0], base):
                raise InputError(
                    f"{based[0].adapter.name} goes on {bases[0].name}, and {given.adapter.name} on "
                    f"{base.name}, so no adapter can hold both. Merge adapters of one base. If "
                    "these are two names for it, write BASE+ADAPTER for each."
                )
        if not bases:
            # Models in memory know the base that their adapters were applied to.
            in_memory = [x for x in self.others.values() if isinstance(x, Checkpoint)]
            under = [model.under for model in in_memory if model.under is not None]
            return next(iter([*named, *under]), None)
        if not named:
            return next(filter(self._is_at_hand, bases), bases[0])
        if not self._are_one(named[0], bases[0]):
            if not self._is_at_hand(named[0]):
                raise InputError(
                    f"{based[0].adapter.name} goes on {bases[0].name}, but `base_model` is "
                    f"{named[0].name}. If these are two names for one base, write BASE+ADAPTER "
                    "for each adapter."
                )
            # On another model than the base, an adapter is one more whole model.
            for reference in [key for key, given in self.adapters.items() if given in based]:
                self.others[reference] = self.adapters.pop(reference).location
        return named[0]

    def _is_base(self, source: Source) -> bool:
        if isinstance(source, Checkpoint) or not isinstance(self.base, Location):
            return source is self.base
        if self._path(source) and self._path(self.base):
            return self._path(source) == self._path(self.base)
        return source.name == self.base.name and source.revision in (None, self.base.revision)

    def _are_one(self, a: Source, b: Source) -> bool:
        if a is b or (isinstance(a, Location) and a == b):
            return True
        if self._is_at_hand(a) and self._is_at_hand(b):
            ours, theirs = self._loader.load(a), self._loader.load(b)
            return ours.keys() == theirs.keys() and all(
                equal(tensor, theirs[name]) for name, tensor in ours.items()
            )
        revisions = {x.revision for x in (a, b) if isinstance(x, Location)} - {None, "main"}
        if model_name(a.name) != model_name(b.name) or len(revisions) > 1:
            return False
        if a.name != b.name:
            first, second = sorted([a.name, b.name])
            self._findings.warning(
                f"{first} and {second} are taken for one base, by their names alone. To be sure, "
                "write BASE+ADAPTER for each adapter."
            )
        return True

    def _is_at_hand(self, source: Source) -> bool:
        return isinstance(source, Checkpoint) or self._path(source) is not None

    def _path(self, location: Location) -> Path | None:
        if path := local_path(location.name, self._beside):
            return Path(model_in(str(path))).resolve()
        return None


def own_base(adapter: Adapter) -> Location | None:
    with suppress(InputError):  # kohya's files name none
        return adapter.base()
    return None


def _implies_base(stage: RecipeStage) -> bool:
    """Adapters are deltas already, so a method of deltas need not be told their base."""
    recipe = stage.recipe
    is_required = METHODS[recipe.merge_method].base is Base.REQUIRED
    return is_required and recipe.base_model is None and adds_to_base(recipe)


def _replaced(data: Any, keys: Keys, value: object) -> Any:
    """A copy with another value at this place. A name alone may stand for `{model: name}`."""
    if keys and isinstance(data, Mapping):
        return {**data, keys[0]: _replaced(data[keys[0]], keys[1:], value)}
    if keys and isinstance(keys[0], int):
        items = list(data)
        items[keys[0]] = _replaced(items[keys[0]], keys[1:], value)
        return items
    if keys:
        return {keys[0]: value}
    return value
