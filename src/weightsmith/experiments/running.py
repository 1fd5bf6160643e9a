"""An experiment's stages, in order."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import cache, cached_property, partial
from typing import Any

from weightsmith.calibration.entries import listed, method_of
from weightsmith.calibration.lab import Lab
from weightsmith.data.splits import Phase
from weightsmith.errors import InputError, WeightsmithError, WeightsmithNote, counted, listing, warn
from weightsmith.evaluation.bench import Heads, Observed
from weightsmith.evaluation.task_setups import blaming
from weightsmith.experiments.checks import check
from weightsmith.experiments.data_use import row_facts, with_account
from weightsmith.experiments.experts import Trainees
from weightsmith.experiments.keeping import StoreKeeper
from weightsmith.experiments.keys import Keys
from weightsmith.experiments.merges import Planner
from weightsmith.experiments.preview import preview
from weightsmith.experiments.reading import Experiment
from weightsmith.experiments.shipping import files_for_use, usable
from weightsmith.experiments.store import Store, packed, unpacked
from weightsmith.merging.inspection import similarity
from weightsmith.merging.methods import METHODS, with_data
from weightsmith.models.ensemble import Ensemble
from weightsmith.models.heads import FittedHead
from weightsmith.reports.files import write_results
from weightsmith.reports.results import BASE, EXPERTS, ModelFacts, Results, Similarity, StageTime
from weightsmith.tasks.outside import LmEval
from weightsmith.tasks.task import Task
from weightsmith.tuning.fusing import Fuser, Fusion
from weightsmith.tuning.judging import TrialJob
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.formats.side_files import SideFiles, content
from weightsmith.weights.output.layout import RECIPE
from weightsmith.weights.shelf import Reuse, reusing

# Has other processes call a `Runner`'s method with each item, on a kind of device.
Spread = Callable[[Callable[..., Any], Sequence[Any], str], Iterator[tuple[Any, Any]]]


class Runner:
    def __init__(self, experiment: Experiment, store: Store, quiet: bool) -> None:
        self._experiment, self._store, self._quiet = experiment, store, quiet
        self._bench, self._models = experiment.bench, experiment.bench.models
        self._keys = Keys(experiment, store)
        self._trainees = Trainees(experiment, store, self._keys)
        self._planner = Planner(experiment)
        self._observed: dict[str, Observed] = {}
        self._rows: dict[str, dict[str, Any]] = {}  # what is known of each besides its scores
        self._failures: dict[str, str] = {}
        self._ensembles: list[str] = []
        self._taken: set[str] = set()  # the trained models that the pool has
        self._spread: Spread | None = None
        self._searching: tuple[str, Fuser, Reuse] | None = None  # that a worker last helped

    def preview(self) -> list[str]:
        return preview(self._check(), self._trainees)

    def _check(self) -> dict[str, Fuser]:
        experiment, store = self._experiment, self._store
        counts = counted(len(self._bench.tasks), "task"), counted(len(experiment.merges), "merge")
        store.say(f"Checking {' and '.join(counts)}.")
        keeper = StoreKeeper(store, self._keys, {})
        return check(experiment, store, self._trainees, self._planner, keeper)

    def fingerprint(self) -> str:
        return self._keys.of_all()

    def run(self, started: float, spread: Spread | None = None) -> Results:
        experiment, store = self._experiment, self._store
        fusers, self._spread = self._check(), spread
        store.stages.append(StageTime(kind="check", name="", seconds=time.perf_counter() - started))
        with store.opened():
            self._train_all()
            self._elsewhere(Runner._make_head, list(self._bench.tasks))
            given = [BASE, *filter(self._models.__contains__, self._heads)]
            self._elsewhere(Runner._score_given, given, "Scored {}")
            for name in given:
                self._score_given(name)
            inputs = self._inputs
            # A search is led from here, and gives out its trials.
            whole = [name for name, fuser in fusers.items() if not fuser.judge]
            failed = self._elsewhere(Runner._try_row, whole, "Merged and scored {}")
            for name in experiment.merges:
                if cause := failed.get(name) or self._try_row(name):
                    self._fail(name, cause)
            write_results(results := self._results(inputs), store.folder)
        current = {store.place("merges", name) for name in experiment.merges}
        if old := sorted(set(store.folder.glob("merges/[!.]*")) - current):
            warn(
                f"These are of earlier runs, and may be out of date: {listing(old)}.",
                WeightsmithNote,
            )
        return results

    def take_trained(self) -> None:
        """Use the models that other processes have trained so far."""
        for trainee in self._trainees:
            if trainee.name not in self._taken and (model := trainee.found(self._models.base)):
                self._taken.add(trainee.name)
                self._models._set(trainee.name, model)

    def _elsewhere(
        self, stage: Callable[[Runner, Any], Any], items: Sequence[str], done: str = ""
    ) -> dict[str, Any]:
        """Have any cluster do a stage for each item, so that it is found done."""
        results, config = {}, self._experiment.config
        device = config.training({}).device if stage is Runner._train else config.evaluate.device
        for item, results[item] in self._spread(stage, items, device) if self._spread else ():
            if done and not results[item]:
                self._store.say(
                    f"{done.format(item)} on the cluster ({len(results)} of {len(items)})."
                )
        return results

    def _train_all(self) -> None:
        store, trainees = self._store, self._trainees
        for kind in "pretrain", "train":
            group = [x for x in trainees if (x.name == BASE) == (kind == "pretrain")]
            base = self._models.base
            pending = [x.name for x in group if not x.found(base)]
            done = self._elsewhere(Runner._train, pending, "Trained {}")
            for trainee in group:
                what = f"{trainee.name} ({trainees.index(trainee) + 1} of {len(trainees)})"
                if trainee.name not in done:
                    store.say(
                        f"{'Training' if trainee.name in pending else 'Already trained:'} {what}."
                    )
                elif not trainee.found(base):
                    raise WeightsmithError(
                        f"The cluster has trained {trainee.name}, but {trainee.folder} does not "
                        "hold that model here. Check that all machines share this folder."
                    )
                self._train(trainee.name)
                store.note(kind, trainee.name, self._keys.training(trainee.name, base))

    def _train(self, name: str) -> None:
        trainee = next(x for x in self._trainees if x.name == name)
        if name in self._taken:
            return
        if not (model := trainee.found(self._models.base)):
            self._bench.release()
            with blaming(name):
                model = trainee.train(self._models, self._quiet)
        self._taken.add(name)
        self._models._set(name, model)

    @cached_property
    def _heads(self) -> Heads:
        return self._bench.heads(self._bench.tasks, self._made_head)

    @cached_property
    def _inputs(self) -> dict[str, Checkpoint]:
        return {name: self._mergeable(name) for name in self._experiment.models}

    @cached_property
    def _files(self) -> SideFiles:
        return files_for_use(self._experiment, self._heads)

    def _make_head(self, name: str) -> None:
        self._bench.heads([name], self._made_head)

    def _made_head(self, name: str) -> FittedHead:
        def make() -> bytes:
            self._store.say(f"Making the head for {name}.")
            return self._bench.task_heads.made(name).to_bytes()

        data = self._store.data("head", name, self._keys.head(name), make)
        return FittedHead.from_bytes(data, f"The head for {name}")

    def _score_given(self, name: str) -> None:
        if name == BASE:
            self._score(BASE, self._models.base, self._heads)
        else:
            self._score(EXPERTS, self._models[name], {name: self._heads[name]})

    def _score(self, row: str, checkpoint: Checkpoint, heads: Heads) -> None:
        self._observe(row, checkpoint, heads, partial(self._bench.scorer.use, checkpoint))
        if row != EXPERTS:
            self._rows.setdefault(row, {})["hash"] = self._store.digest(checkpoint)

    def _score_ensemble(self, row: str, fuser: Fuser, heads: Heads) -> None:
        method, scorer = method_of(fuser.plan), self._bench.scorer
        assert isinstance(method, with_data.Ensemble)
        members = [self._models[name] for name in listed(fuser.entry, fuser.lab.models)]
        joined = partial(Ensemble, weights=method.weight, combine=method.combine)
        own = method, [*map(self._store.digest, members)]
        self._observe(row, members[0], heads, partial(scorer.use_together, members, joined), own)
        self._rows[row] = {"method": fuser.entry["merge_method"]}
        self._ensembles.append(row)

    def _observe(
        self, row: str, weights: Checkpoint, heads: Heads, use: Callable[[], None], *others: Any
    ) -> None:
        """`others` is all else that the row's scores depend on."""
        store, bench = self._store, self._bench

        @cache
        def begin() -> None:
            what = f"the expert for {next(iter(heads))}" if row == EXPERTS else row
            store.say(f"Scoring {what}.")
            use()

        def observe(name: str) -> bytes:
            begin()
            return packed(bench.observe(name, weights, heads[name]))

        observed, first = dict(self._observed.get(row, {})), len(store.stages)
        for name, head in heads.items():
            # What a user's own `evaluate` reads is not known, so it runs each time.
            afresh = type(bench.tasks[name].task).evaluate not in (Task.evaluate, LmEval.evaluate)
            key = self._keys.score(name, weights, head, *others)
            observed[name] = unpacked(store.data("score", row, key, partial(observe, name), afresh))
        store.join_stages(first)
        self._observed[row] = observed

    def _mergeable(self, name: str) -> Checkpoint:
        """A recipe must name its inputs, in one layout. Others are written out under inputs/."""
        checkpoint, family = self._models[name], self._bench.scorer.family
        fits = family.is_stored_as if name == BASE else family.merges_with
        if not self._experiment.merges or (checkpoint.locations and fits(checkpoint)):
            return checkpoint
        path = self._store.place("inputs", name)
        write = partial(self._models.save, name, path, overwrite=True)
        return self._store.written_model("copy", name, self._keys.copy(checkpoint), path, write)[0]

    def _try_row(self, name: str) -> str | None:
        """Return why it failed, if it did."""
        try:
            self._make_row(name)
        except Exception as error:  # noqa: BLE001 - a plugin's method may raise anything
            return str(error) if isinstance(error, WeightsmithError) else repr(error)
        return None

    def _fuser(self, name: str) -> tuple[Fuser, StoreKeeper]:
        bench, keeper = self._bench, StoreKeeper(self._store, self._keys, self._heads)
        lab = Lab(bench.scorer, self._heads, self._inputs, bench.seed)
        return self._planner.fuser(name, lab, keeper), keeper

    def _make_row(self, name: str) -> None:
        fuser, keeper = self._fuser(name)
        if fuser.method is with_data.Ensemble:
            self._score_ensemble(name, fuser, self._heads)
            return
        if fuser.judge and self._spread:
            fuser.judge.elsewhere = partial(self._give_out, self._spread, name)
        with reusing() if fuser.judge else nullcontext():
            fusion, seconds = self._fuse(name, fuser, keeper)
            merged = self._merge(name, fusion, self._inputs, self._files)
        self._rows[name] |= row_facts(fusion) | {"method": fuser.entry["merge_method"]}
        self._rows[name]["seconds"] += seconds
        self._score(name, merged, self._heads)

    def _give_out(self, spread: Spread, name: str, trials: Sequence[TrialJob]) -> None:
        jobs = [(name, trial) for trial in trials]
        for _ in spread(Runner._try_trial, jobs, self._experiment.config.evaluate.device):
            pass

    def _try_trial(self, job: tuple[str, TrialJob]) -> None:
        name, trial = job
        if self._searching is None or self._searching[0] != name:
            self._searching = name, self._fuser(name)[0], Reuse()
        _, fuser, reuse = self._searching
        assert fuser.judge is not None
        with reusing(reuse):
            fuser.judge.measure(trial)

    def _fuse(self, name: str, fuser: Fuser, keeper: StoreKeeper) -> tuple[Fusion, float]:
        started, fusion = keeper.clock(), fuser.fuse(name)
        doubts = list(fusion.doubts)
        if fusion.has_validated and self._bench.settings.split is Phase.VALID:
            doubts.append("It was chosen on the split that it is scored on, which flatters it.")
        for doubt in doubts:
            self._planner.flag(name, doubt)
        if not fusion.inputs and not fusion.search:
            return fusion, 0
        seconds, cached = keeper.clock() - started, not keeper.has_computed
        seconds = keeper.value(keeper.key_of_all(), lambda: seconds).value  # as it first was
        self._store.stages.append(StageTime(kind="tune", name=name, seconds=seconds, cached=cached))
        return fusion, seconds

    def _merge(
        self, name: str, fusion: Fusion, inputs: Mapping[str, Checkpoint], files: SideFiles
    ) -> Checkpoint:
        store, path = self._store, self._store.place("merges", name)
        start = plan = self._planner.plan(name, inputs, fusion.recipe)
        if fusion.refined is not None:
            copied = {"merge_method": "passthrough", "models": [{"model": fusion.refined}]}
            plan = self._planner.quiet_plan(name, inputs, copied)
        result, (stage,) = with_account(plan.checkpoint, start.checkpoint, fusion), plan.stages
        merged = usable(self._bench.scorer.family, result, files)
        recipe, method = content(merged.record[RECIPE]), stage.stage.recipe.merge_method
        digests = [*map(store.digest, stage.cast.checkpoints)]

        def write() -> None:
            store.say(f"Merging {name}.")
            merged.save(path, overwrite=True)

        key = store.key("merge", recipe, digests, files, METHODS[method])
        checkpoint, seconds = store.written_model("merge", name, key, path, write)
        self._rows[name] = {
            "seconds": seconds,
            "recipe": str((path / RECIPE).relative_to(store.folder)),
            "recipe_text": recipe.decode(),
        }
        return checkpoint

    def _fail(self, name: str, cause: str) -> None:
        if (folder := self._store.place("merges", name)).exists():
            cause += f" Do not use what is in {folder}."
        self._failures[name] = cause
        self._store.say(f"The merge {name} failed. The others go on.")

    def _similarity(self, inputs: Mapping[str, Checkpoint]) -> Similarity | None:
        base, *experts = inputs.values()
        key = self._store.key("similarity", [*map(self._store.digest, inputs.values())])
        with suppress(InputError):  # models with no tensor in common cannot be compared
            if len(experts) > 1:
                data = self._store.data(
                    "compare", EXPERTS, key, lambda: json.dumps(similarity(base, experts)).encode()
                )
                return Similarity(experts=list(inputs)[1:], **json.loads(data))
        return None

    def _results(self, inputs: Mapping[str, Checkpoint]) -> Results:
        results = self._bench.results(self._observed, self._ensembles)
        facts = {
            "name": self._experiment.name,
            "rows": [row.model_copy(update=self._rows.get(row.name, {})) for row in results.rows],
            "failures": self._failures,
            "flags": [*results.flags, *self._planner.flags.values()],
            "models": {name: self._facts(self._models[name]) for name in inputs},
            "similarity": self._similarity(inputs),
            "curves": {trainee.name: trainee.curves() for trainee in self._trainees},
            "stages": self._store.stages,
        }
        return results.model_copy(update=facts)

    def _facts(self, model: Checkpoint) -> ModelFacts:
        places = (f"{x.name}@{x.revision}" if x.revision else model.name for x in model.locations)
        source = "+".join(dict.fromkeys(places)) or model.name
        return ModelFacts(source=source, hash=self._store.digest(model))
