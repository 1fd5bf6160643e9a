"""The adapter of a merge whose inputs are all adapters, in the inputs' own modules."""

from __future__ import annotations

from collections.abc import Mapping

from weightsmith.diagnostics.errors import InputError
from weightsmith.merging.adapters.absent_base import have_mixed_names, is_of_diffusion
from weightsmith.merging.adapters.differences import Factored, Factorer, Progress, for_each_tensor
from weightsmith.merging.adapters.inputs import RecipeInputs, own_base
from weightsmith.merging.adapters.linearity import stored_copies
from weightsmith.merging.adapters.needs import is_limited
from weightsmith.merging.adapters.result import Extraction, usual_dialect
from weightsmith.merging.adapters.terms import Terms, is_one, sum_of, terms_of
from weightsmith.merging.planning.plan import Plan
from weightsmith.runtime.fs.json_files import write_json
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.engine.engine import running
from weightsmith.weights.engine.steps import unrounded
from weightsmith.weights.interop.adapters.adapter import BASE_KEY, LABELS, Adapter
from weightsmith.weights.interop.adapters.changes import Change, LoraChange
from weightsmith.weights.interop.adapters.diffusion_names import (
    in_diffusers_names,
    module_key,
    split_component,
)
from weightsmith.weights.interop.adapters.exporting import base_settings
from weightsmith.weights.interop.adapters.lora import LowRankWeight
from weightsmith.weights.interop.adapters.product import Product
from weightsmith.weights.interop.adapters.side_files import files_for_adapter
from weightsmith.weights.io.formats.metadata import combined
from weightsmith.weights.io.formats.side_files import Json
from weightsmith.weights.signatures import BaseSignature
from weightsmith.weights.tensor.lazy import LazyTensor, ancestry

# What tells peft which model to build. The rest of a config is about the factors, or training.
_OF_THE_MODEL = ("task_type", "auto_mapping", "fan_in_fan_out", "modules_to_save", "peft_version")


class AdapterCombination:
    """`modules` gives the adapters' module for each weight of the plan that they change.

    The plan is on `base`, which may only stand in for the true one.
    """

    def __init__(
        self,
        plan: Plan,
        inputs: RecipeInputs,
        modules: Mapping[str, str],
        base: Checkpoint,
        true_base: Checkpoint | None,
    ) -> None:
        self.true_base = true_base
        self._model, self._base, self._module_of = plan.checkpoint, base, modules
        self._inputs, self._adapters = inputs, inputs.distinct_adapters
        self._copies = stored_copies(plan.stages)
        self._of_base = set(base.values())
        self._held_whole = {x for adapter in self._adapters for x in adapter.whole.values()}
        if lost := [name for name in [*modules, *base] if name not in self._model]:
            raise InputError(
                f"The recipe drops {lost[0]}, and an adapter cannot remove a tensor. To leave it "
                "as the base has it, write `use: base`."
            )

    def depending_on_base(self) -> list[str]:
        """The tensors that the adapters hold in full, and in which some of the base is left."""
        with running():
            names = self._adapters[0].whole
            return [name for name in names if not self._of_base.isdisjoint(self._terms(name))]

    def result(
        self, factorer: Factorer, dialect: str | None, progress: Progress | None
    ) -> Extraction:
        weights = {name: self._model[name] for name in self._module_of}
        found = for_each_tensor(lambda name: self._factor(name, factorer), weights, progress)
        layers = {name: layer for name, layer in found.items() if layer is not None}
        if not layers:
            raise InputError(
                "The merge changes no layer of the base, so there is no adapter to write. Check "
                "that its weights are not all zero, and that the adapters were trained."
            )
        factorer.warn_of_misses(layers)
        first, changes = self._adapters[0], self._changes(layers)
        with running():
            overwritten = {name: self._whole(name) for name in first.overwritten}
            copies = {name: self._whole(name) for name in first.copies}
        settings, signature = self._of_the_base()
        adapter = Adapter(
            changes,
            self._stored(),
            settings | self._targets(),
            self._dialect_of_names(),
            overwritten=overwritten,
            copies=copies,
            signature=signature,
        )
        dialect = dialect or usual_dialect(changes)
        return Extraction(adapter, dialect, self.true_base, layers, tuple(first.whole))

    def _factor(self, name: str, factorer: Factorer) -> Factored | None:
        terms = self._terms(name)
        change = {x: weight for x, weight in terms.items() if not self._is_whole(x)}
        if not is_one(sum(weight for x, weight in terms.items() if x not in change)):
            raise InputError("It is not the base and a change to it. Use extract-lora instead.")
        products = [x for x in ancestry([self._model[name]]) if isinstance(x, Product)]
        return factorer.factor(change, any(x.transposed for x in products))

    def _changes(self, layers: Mapping[str, Factored]) -> dict[str, Change]:
        embeddings = {
            module_key(module)
            for adapter in self._adapters
            for module, change in adapter.changes.items()
            if isinstance(change, LoraChange) and change.is_embedding
        }
        changes: dict[str, Change] = {}
        for name, layer in layers.items():
            module = self._module_of[name]
            changes[module] = LoraChange(
                a=layer.a, b=layer.b, is_embedding=module_key(module) in embeddings
            )
        if have_mixed_names(self._adapters):
            return in_diffusers_names(changes)
        if self._are_of_several_dialects and not any(map(is_of_diffusion, self._adapters)):
            # kohya calls any model a UNet.
            return {split_component(module)[1]: change for module, change in changes.items()}
        return changes

    @property
    def _are_of_several_dialects(self) -> bool:
        return len({adapter.dialect for adapter in self._adapters}) > 1

    def _dialect_of_names(self) -> str:
        """kohya's names need the most care when they are written, and peft's the least."""
        dialects = [adapter.dialect for adapter in self._adapters]
        return max(dialects, key=lambda dialect: (dialect == "kohya", dialect != "peft"))

    def _of_the_base(self) -> tuple[Json, BaseSignature | None]:
        """Where the recipe leaves the base to the adapters, it is named as they name it."""
        settings = {
            key: adapter.settings[key]
            for adapter in reversed(self._adapters)
            for key in _OF_THE_MODEL
            if adapter.settings.get(key)
        }
        location = self._inputs.base_location
        for adapter in self._adapters:
            if location is not None and own_base(adapter) == location:
                named = {key: adapter.settings.get(key) for key in (BASE_KEY, "revision")}
                return settings | named, adapter.signature
        if self.true_base is not None:
            named, signature = base_settings(self.true_base)
            return settings | named, signature
        if location is not None:
            settings |= {BASE_KEY: location.name, "revision": location.revision}
        return settings, next((x.signature for x in self._adapters if x.signature), None)

    def _targets(self) -> Json:
        """The inputs' short names for their modules, where those say all."""
        targets: set[str] = set()
        for adapter in self._adapters:
            own = adapter.settings.get("target_modules")
            if not isinstance(own, list) or is_limited(adapter):
                return {}
            targets.update(map(str, own))
        return {"target_modules": sorted(targets)}

    def _stored(self) -> Checkpoint:
        """The side files, and the header's metadata."""
        model, first = self._model, self._adapters[0].stored
        files = model.files  # without a base, all that there are came with the adapters
        if self.true_base is self._base:
            files = files_for_adapter(model, self._base, ())
        if LABELS in first.files or "id2label" in (first.config or {}):
            files = {**files, LABELS: first.files.get(LABELS) or write_json(first.config)}
        metadata = combined(adapter.stored.metadata for adapter in self._adapters)
        # The writer keeps the short names of the modules only if it writes just these tensors.
        tensors = {name: x for adapter in self._adapters for name, x in adapter.stored.items()}
        return Checkpoint(
            tensors, files=files, name=model.name, inputs=model.inputs, metadata=metadata
        )

    def _whole(self, name: str) -> LazyTensor:
        """Factors on the same weight stay apart from it, as they are in the inputs.

        It is never rounded to 16 bits, which would take much of its change away.
        """
        total = sum_of({x: w for x, w in self._terms(name).items() if self._is_whole(x)})
        return unrounded(total)

    def _is_whole(self, x: LazyTensor) -> bool:
        return x in self._of_base or x in self._held_whole

    def _terms(self, name: str) -> Terms:
        return terms_of(self._model[name], self._of_base, self._copies)


def modules_on(models: Mapping[Checkpoint, Adapter]) -> dict[str, str] | None:
    """The module behind each changed weight of these bases with adapters.

    None unless every module is a LoRA with a whole weight to itself.
    """
    modules: dict[str, str] = {}
    for model, adapter in models.items():
        waiting = {
            (change.a, change.b): module
            for module, change in adapter.changes.items()
            if isinstance(change, LoraChange)
        }
        if len(waiting) < len(adapter.changes):
            return None
        for name, tensor in model.items():
            if isinstance(tensor, LowRankWeight) and (tensor.a, tensor.b) in waiting:
                modules.setdefault(name, waiting.pop((tensor.a, tensor.b)))
        if waiting:
            return None
    return modules
