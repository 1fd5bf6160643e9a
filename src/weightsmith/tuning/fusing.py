"""From any merge entry of an experiment to an ordinary recipe, and perhaps refined weights."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from weightsmith.calibration.batchnorm import norm_layers
from weightsmith.calibration.calibrator import Calibrator, needs_inputs
from weightsmith.calibration.entries import listed, method_of
from weightsmith.calibration.keeping import Entry, Keeper, Planning
from weightsmith.calibration.lab import Lab
from weightsmith.calibration.outputs import has_classes
from weightsmith.calibration.settings import Distillation
from weightsmith.data.splits import Phase
from weightsmith.errors import InputError, listing
from weightsmith.merging.methods import METHODS
from weightsmith.merging.methods.method import Base
from weightsmith.merging.methods.with_data import AdaMerging, Auto, Ensemble, GreedySoup
from weightsmith.merging.planning.plan import Plan
from weightsmith.models.ensemble import shares
from weightsmith.reports.results import BASE, Search
from weightsmith.tuning.auto import USUAL_SECONDS, find_best
from weightsmith.tuning.judging import Judge
from weightsmith.tuning.searching import search
from weightsmith.tuning.settings import MergeKeys
from weightsmith.tuning.soup import greedy_soup
from weightsmith.tuning.space import Space, Values
from weightsmith.weights.checkpoint import Checkpoint

_CHOOSERS = Auto, GreedySoup
_REFUSED: dict[type, tuple[str, ...]] = {
    Auto: ("search", "distill"),
    Ensemble: ("search", "distill", "batchnorm"),
    GreedySoup: ("search",),
}
_UNUSED: dict[type, set[str]] = {  # keys of `tuning`
    Auto: {"sampler", "trials", "at_once"},
    GreedySoup: {"sampler", "trials", "at_once", "seconds"},
}


@dataclass
class Fusion:
    recipe: Entry  # an ordinary one
    settled: Entry  # that makes the same merge with no search and no clock
    refined: Checkpoint | None = None  # from that recipe's weights
    search: Search | None = None
    inputs: int = 0  # the most training inputs of a task that were used
    has_validated: bool = False
    doubts: list[str] = field(default_factory=list)


class Fuser:
    """Making one checks the entry, and uses no data."""

    def __init__(
        self, entry: Entry, keys: MergeKeys, lab: Lab, keeper: Keeper, planning: Planning
    ) -> None:
        self.entry, self.keys, self.lab = entry, keys, lab
        self.method = METHODS[entry["merge_method"]]
        for key in _REFUSED.get(self.method, ()):
            if getattr(keys, key):
                raise InputError(f"{entry['merge_method']} takes no `{key}`. Remove it.")
        self.space = Space(entry, keys.search, lab.models) if keys.search else None
        calibrator = Calibrator(lab, keeper, planning, keys, ())
        extremes = map(self.space.entry, self.space.extremes()) if self.space else [entry]
        self.plan: Plan = next(reversed([*map(calibrator.outline, extremes)]))
        cast = self.plan.stages[-1].cast.checkpoints
        experts = [name for name, x in lab.models.items() if x in cast and name != BASE]
        is_open = self.method is Auto and "batchnorm" not in keys.model_fields_set
        if is_open and norm_layers(lab.module) and self._can_feed(experts):
            self.keys = keys.model_copy(update={"batchnorm": True})
        self.calibrator = replace(calibrator, keys=self.keys, experts=experts)
        self.judge = None
        if self.space or self.method in _CHOOSERS:
            self.judge = Judge(self.calibrator, keys.tuning)
        self._check()

    @property
    def uses_inputs(self) -> bool:
        if self.method is Auto:
            return self._can_feed(self.calibrator.experts)
        return needs_inputs(self.entry) or self.keys.batchnorm or self.keys.distill is not None

    def doubts(self) -> Iterator[str]:
        given = self.keys.model_fields_set
        if "tuning" in given and not self.judge:
            yield "`tuning` has no effect without `search`."
        unused = _UNUSED.get(self.method, set()) & self.keys.tuning.model_fields_set
        for key in sorted(unused):
            yield f"`tuning.{key}` has no effect on {self.entry['merge_method']}."
        if self.method is Ensemble and "tensors" in self.entry:
            yield "`tensors` has no effect on an ensemble."
        gathers = needs_inputs(self.entry) or self.keys.batchnorm or self.method is Auto
        if "calibration" in given and not gathers:
            yield "`calibration` has no effect, as this method gathers no statistics."
        if self.judge and not self.keys.tuning.objective:
            judged = self.lab.with_split(Phase.VALID)
            if rest := [
                x for x in self.calibrator.experts if x in self.lab.tasks and x not in judged
            ]:
                yield f"It is chosen without {listing(rest)}, for want of a validation split."
        if self.method is Auto and not self.uses_inputs:
            yield "It cannot distil, as not every expert's task has training inputs."

    def fuse(self, name: str) -> Fusion:
        """It is quicker within `reusing`, if it searches."""
        return self._auto(name) if self.method is Auto else self._fuse(name)

    def _fuse(self, name: str) -> Fusion:
        entry, record, doubts, judge = self.entry, None, [], self.judge
        if judge and self.space:
            chosen = search(self.space, judge, self.keys.tuning, self.lab.seed)
            entry, doubts = chosen.entry, [*judge.doubts(chosen)]
            doubts += self._edges(self.space, chosen.values)
            record = judge.record(self.space.strategy(self.keys.tuning)[0], chosen)
        elif judge:
            chosen = greedy_soup(entry, listed(entry, self.lab.models), judge)
            entry, record = chosen.entry, judge.record("greedy", chosen)
            doubts = [*judge.doubts(chosen)]
        refined, done = None, None
        if self.keys.batchnorm or self.keys.distill:
            refined, done = self.calibrator.refined(name, entry, self.keys.distill)
        return replace(self._fusion(entry, refined, done), search=record, doubts=doubts)

    def _auto(self, name: str) -> Fusion:
        assert self.judge is not None
        seconds, calibrator = self.keys.tuning.seconds or USUAL_SECONDS, self.calibrator
        found = find_best(name, self.entry, calibrator, self.judge, seconds, self.uses_inputs)
        entry, refined = found.start.entry, found.refined
        if self.keys.batchnorm and refined is None:
            refined = calibrator.refined(name, entry, None)[0]
        fusion = self._fusion(entry, refined, found.distill)
        if any(needs_inputs(x.entry) for x in self.judge.candidates if x.entry):
            fusion.inputs = max(fusion.inputs, self._inputs(self.keys.calibration.samples))
        doubts = [*self.judge.doubts(found.start), *found.doubts]
        return replace(fusion, search=self.judge.record("auto", found.chosen), doubts=doubts)

    def _fusion(
        self, entry: Entry, refined: Checkpoint | None, done: Distillation | None
    ) -> Fusion:
        keys, settled, counts = self.keys, dict(entry), [done.samples if done else 0]
        if needs_inputs(entry) or keys.batchnorm:
            settled["calibration"] = keys.calibration.model_dump()
            counts.append(keys.calibration.samples)
        if keys.batchnorm:
            settled["batchnorm"] = True
        if done:
            settled["distill"] = done.model_dump(exclude_none=True)
        has_validated = self.judge is not None and not keys.tuning.objective
        recipe = self.calibrator.ordinary(entry)
        return Fusion(recipe, settled, refined, None, self._inputs(max(counts)), has_validated)

    def _inputs(self, most: int) -> int:
        lessons = self.lab.lessons(self.calibrator.experts) if most else ()
        return max((self.lab.size(task, most) for _, task in lessons), default=0)

    def _edges(self, space: Space, values: Values) -> Iterator[str]:
        found = []
        for name, beyond in space.edges(values):
            with suppress(InputError):  # the method allows no more
                self.calibrator.outline(space.entry(beyond))
                found.append(f"{name} ({values[name]})")
        if found:
            yield (
                f"The best {listing(found)} is at the edge of its range, so a better one may lie "
                "beyond. Widen the range."
            )

    def _can_feed(self, experts: Sequence[str]) -> bool:
        with suppress(InputError):
            return bool(self.lab.lessons(experts))
        return False

    def _check(self) -> None:
        keys, lab = self.keys, self.lab
        if self.method._needs_data:
            listed(self.entry, lab.models)
            if self.method.base is Base.ORDINARY and self.entry.get("base_model"):
                raise InputError(
                    f"{self.entry['merge_method']} takes no `base_model`. To have the base take "
                    "part, list it under `models`."
                )
        if self.method is Ensemble and isinstance(method := method_of(self.plan), Ensemble):
            shares(method.weight, method.combine)
        if self.space:
            self.space.learn_layers(self.plan)
            self.space.strategy(keys.tuning)
        if keys.batchnorm and not norm_layers(lab.module):
            raise InputError("The model has no BatchNorm layer. Remove `batchnorm`.")
        if self.uses_inputs and not (lessons := lab.lessons(self.calibrator.experts)):
            raise InputError("This merge has no expert to learn from. Name one in its `models`.")
        if self.method is AdaMerging:
            method_of(self.plan)
            if others := [task for _, task in lessons if not has_classes(lab.tasks[task])]:
                raise InputError(
                    f"adamerging needs classes or tokens, and {listing(others)} has none. Use "
                    "`distill`, or `search` with `by: expert`."
                )
