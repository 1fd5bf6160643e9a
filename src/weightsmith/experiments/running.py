"""An experiment's stages, in order."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

from weightsmith.errors import InputError, Problems, WeightsmithError, counted
from weightsmith.evaluation.data_checks import check_data
from weightsmith.evaluation.pool import Observed, blaming, built_task
from weightsmith.experiments import merges
from weightsmith.experiments.experts import Trainee, task_identity
from weightsmith.experiments.keys import identity
from weightsmith.experiments.pools import Pools, place_of_expert
from weightsmith.experiments.store import Store, packed, refuse_inputs, unpacked
from weightsmith.merging.inspection import similarity
from weightsmith.merging.methods import METHODS
from weightsmith.models.heads import FittedHead, HeadMode
from weightsmith.reports.files import write_results
from weightsmith.reports.results import BASE, EXPERTS, ModelFacts, Results, Similarity, StageTime
from weightsmith.tasks.task import Task
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.formats.side_files import content
from weightsmith.weights.output.layout import RECIPE


class Runner:
    def __init__(self, pools: Pools, store: Store, quiet: bool) -> None:
        self._pools, self._store, self._quiet = pools, store, quiet
        self._models, self._tasks, self._settings = pools.models, pools.tasks, pools.settings
        self._merges = [name for name, entry in pools.settings.merges.items() if entry is not None]
        self._experts = [self._trainee("train", name) for name in pools.to_train()]
        self._pretraining = [self._trainee("pretrain", BASE)] if pools.settings.pretrain else []
        self._planner = merges.Planner(pools)
        self._rows: dict[str, dict[str, Any]] = {}  # what is known of each besides its scores

    def run(self, started: float) -> Results:
        store = self._store
        self._check()
        store.stages.append(StageTime(kind="check", name="", seconds=time.perf_counter() - started))
        with store.opened():
            self._train()
            self._find_heads()
            observed = {BASE: self._score(BASE, self._models.base, self._tasks)}
            for name in (name for name in self._tasks if name in self._models):
                own = self._score(EXPERTS, self._models[name], [name])
                observed[EXPERTS] = {**observed.get(EXPERTS, {}), **own}
            inputs = {name: self._mergeable(name) for name in self._names()}
            files, failures = merges.files_for_use(self._pools), {}
            for name in self._merges:
                try:
                    observed[name] = self._score(
                        name, self._merge(name, inputs, files), self._tasks
                    )
                except Exception as error:  # noqa: BLE001 - a plugin's method may raise anything
                    kind = (
                        "" if isinstance(error, WeightsmithError) else f"{type(error).__name__}: "
                    )
                    failures[name] = f"{kind}{error}"
                    store.say(f"The merge {name} failed. The others go on.")
            results = self._results(observed, inputs, failures)
            write_results(results, store.folder)
        return results

    def _names(self) -> list[str]:
        """The base, then the experts in the order of the file."""
        trained = {trainee.name for trainee in self._experts}
        listed = dict.fromkeys([*self._tasks, *self._models])
        return [BASE, *(name for name in listed if name in trained or name in self._models)]

    def _trainee(self, kind: str, name: str) -> Trainee:
        settings, store = self._settings, self._store
        if kind == "train":
            entry, task, facts = settings.tasks[name], self._tasks[name], self._tasks._facts[name]
        else:
            with blaming("of `pretrain`"):
                entry, task = settings.pretrain, built_task(settings.pretrain.task, settings.seed)
                facts = check_data(task, settings.evaluate.split)
        folder = store.place(EXPERTS, name) if kind == "train" else store.folder / BASE
        return Trainee(
            kind, name, folder, entry, task, settings.training(entry.train), facts.hashes
        )

    def _model_identity(self, for_training: bool = False) -> Any:
        """How the models are built and fed, wherever the base lies."""
        component = self._tasks._component
        if component.is_live:
            return [identity(type(x)) for x in component.entry.modules()], repr(component.entry)
        return identity(
            component, without={"path", "start_from", *([] if for_training else ["lora"])}
        )

    def _training_key(self, trainee: Trainee) -> str:
        base = self._store.digest(self._models.base)
        return trainee.key(self._store, [base, self._model_identity(for_training=True)])

    def _check(self) -> None:
        """All that can fail without training or merging."""
        store, tasks, document = self._store, self._tasks, self._pools.document
        store.say(
            f"Checking {counted(len(tasks), 'task')} and {counted(len(self._merges), 'merge')}."
        )
        problems = Problems()
        try:
            family = tasks._scorer.family
        except InputError as error:
            where = document.where("model" if self._settings.model else "base")
            raise InputError(
                *(x if x.startswith(where) else f"{where}: {x}" for x in error.problems)
            ) from error
        with problems.collecting():
            tasks._check()
        base, trained = self._models.base, [trainee.name for trainee in self._experts]
        real = {name: self._models[name] for name in self._models}
        for name, expert in real.items():
            with problems.collecting(document.where(*place_of_expert(self._settings, name))):
                key = store.key("fits", store.digest(expert), store.digest(base))
                if not store.record(key):
                    tasks._scorer.use(expert)
                    store.remember(key, True)
        for name in [] if problems else (name for name in tasks if name not in trained):
            with problems.collecting(), blaming(name):
                is_made = tasks._mode(name) is not HeadMode.TRAINED
                if tasks._needs_head(name) and not tasks._experts_head(name) and not is_made:
                    tasks._borrowed_head(name, {BASE: self._models._entry(BASE)})
        real = real if family.is_stored_as(base) else {}
        real = {name: expert for name, expert in real.items() if family.merges_with(expert)}
        trial = {x: real.get(x) or replace(base, name=x, locations=()) for x in self._names()}
        inputs = {path for x in (base, *self._models.values()) for path in x.inputs}
        for name in self._merges:
            with problems.collecting():
                inputs |= self._planner.plan(name, trial, is_trial=True).checkpoint.inputs
        replaced = [trainee.folder for trainee in (*self._pretraining, *self._experts)]
        replaced += [store.place("merges", name) for name in self._merges]
        refuse_inputs([*replaced, store.folder / "inputs", store.cache], inputs)
        problems.raise_any()
        for trainee in self._pending():
            with problems.collecting(), blaming(trainee.name):
                trainee.check(self._models)
        problems.raise_any()

    def _pending(self) -> list[Trainee]:
        """Those that have yet to be trained."""
        template = self._models._entry(BASE)
        for trainee in self._pretraining:
            if not (base := trainee.found(self._store, self._training_key(trainee))):
                return [trainee, *self._experts]
            self._models._set(BASE, base)
        pending = [x for x in self._experts if not x.found(self._store, self._training_key(x))]
        self._models._entries[BASE] = template
        return pending

    def _train(self) -> None:
        trainees = [*self._pretraining, *self._experts]
        for number, trainee in enumerate(trainees, 1):
            key, what = self._training_key(trainee), f"{trainee.name} ({number} of {len(trainees)})"
            if trainee.found(self._store, key):
                self._store.say(f"Already trained: {what}.")
            else:
                self._store.say(f"Training {what}.")
                self._tasks._release()
            with blaming(trainee.name):
                model = trainee.run(self._store, key, self._models, self._quiet)
            self._models._set(trainee.name, model)

    def _task_identity(self, name: str, *splits: str) -> Any:
        task, hashes = self._tasks[name], self._tasks._facts[name].hashes
        present = [split for split in splits if getattr(task.data, split, None) is not None]
        return task_identity(self._settings.tasks[name], task, [*map(hashes.get, present)])

    def _find_heads(self) -> None:
        store, tasks = self._store, self._tasks

        def made(name: str) -> bytes:
            store.say(f"Making the head for {name}.")
            head = tasks._made_head(name)
            assert head is not None
            return head.to_bytes()

        for name in filter(tasks._needs_head, tasks):
            with blaming(name):
                if (
                    not tasks._experts_head(name)
                    and (mode := tasks._mode(name)) != HeadMode.TRAINED
                ):
                    task = self._task_identity(name, "train", "valid")
                    model = [store.digest(self._models.base), self._model_identity()]
                    key = store.key("head", mode, model, task, tasks._scorer.wanted(name))
                    data = store.data("head", name, key, partial(made, name))
                    tasks._heads[name] = FittedHead.from_bytes(data, f"The head for {name}")
        tasks._lend_heads({})

    def _score(self, row: str, checkpoint: Checkpoint, names: Iterable[str]) -> Observed:
        store, tasks, scoring = self._store, self._tasks, self._settings.evaluate

        @cache
        def use() -> None:
            store.say(f"Scoring {row if row != EXPERTS else f'the expert for {name}'}.")
            tasks._scorer.use(checkpoint)

        def observe(name: str) -> bytes:
            use()
            return packed(tasks._observe_task(name, checkpoint, tasks._heads[name]))

        observed, first = {}, len(store.stages)
        for name in names:
            task, head = tasks[name], tasks._heads[name]
            # What a user's own `evaluate` reads is not known, so it runs each time.
            is_opaque = type(task).evaluate is not Task.evaluate and task._kind != "lm_eval"
            key = store.key(
                "score",
                [store.digest(checkpoint), self._model_identity(), head and head.to_bytes()],
                self._task_identity(name, scoring.split),
                [
                    getattr(task, "labels", None),
                    identity(tasks._loaders[name].of(scoring.split).collate),
                ],
                [scoring.precision, self._settings.seed],
            )
            observed[name] = unpacked(
                store.data("score", row, key, partial(observe, name), is_opaque)
            )
        store.join_stages(first)
        if row != EXPERTS:
            self._rows.setdefault(row, {})["hash"] = store.digest(checkpoint)
        return observed

    def _mergeable(self, name: str) -> Checkpoint:
        """A recipe must name its inputs, in one layout. Others are written out under inputs/."""
        store, checkpoint, family = self._store, self._models[name], self._tasks._scorer.family
        fits = family.is_stored_as if name == BASE else family.merges_with
        if not self._merges or (checkpoint.locations and fits(checkpoint)):
            return checkpoint
        path = store.place("inputs", name)
        key = store.key("input", store.digest(checkpoint), self._model_identity())
        write = partial(self._models.save, name, path, overwrite=True)
        return store.written_model("copy", name, key, path, write)[0]

    def _merge(
        self, name: str, inputs: dict[str, Checkpoint], files: dict[str, bytes]
    ) -> Checkpoint:
        store, path = self._store, self._store.place("merges", name)
        plan = self._planner.plan(name, inputs)
        merged, (stage,) = merges.usable(self._pools, name, plan.checkpoint, files), plan.stages
        recipe, method = content(merged.record[RECIPE]), stage.stage.recipe.merge_method
        digests = [store.digest(model.checkpoint) for model in stage.cast.everyone]
        key = store.key("merge", recipe, digests, files, METHODS[method])

        def write() -> None:
            store.say(f"Merging {name}.")
            merged.save(path, overwrite=True)

        checkpoint, seconds = store.written_model("merge", name, key, path, write)
        self._rows[name] = {
            "method": method,
            "seconds": seconds,
            "recipe": str((path / RECIPE).relative_to(store.folder)),
            "recipe_text": recipe.decode(),
        }
        return checkpoint

    def _similarity(self, inputs: dict[str, Checkpoint]) -> Similarity | None:
        base, *experts = inputs.values()
        key = self._store.key("similarity", [*map(self._store.digest, inputs.values())])
        with suppress(InputError):  # models with no tensor in common cannot be compared
            if len(experts) > 1:
                data = self._store.data(
                    "compare", EXPERTS, key, lambda: json.dumps(similarity(base, experts)).encode()
                )
                return Similarity(experts=list(inputs)[1:], **json.loads(data))
        return None

    def _results(
        self, observed: dict[str, Observed], inputs: dict[str, Checkpoint], failures: dict[str, str]
    ) -> Results:
        results, store = self._tasks._results(observed), self._store
        models = {name: self._models[name] for name in inputs}
        facts = {
            "name": self._pools.name,
            "rows": [row.model_copy(update=self._rows.get(row.name, {})) for row in results.rows],
            "failures": failures,
            "flags": [*results.flags, *self._planner.flags.values()],
            "models": {
                name: ModelFacts(source=_source(x), hash=store.digest(x))
                for name, x in models.items()
            },
            "similarity": self._similarity(inputs),
            "curves": {x.name: x.curves() for x in (*self._pretraining, *self._experts)},
            "stages": store.stages,
        }
        return results.model_copy(update=facts)


def _source(checkpoint: Checkpoint) -> str:
    places = (
        f"{x.name}@{x.revision}" if x.revision else checkpoint.name for x in checkpoint.locations
    )
    return "+".join(dict.fromkeys(places)) or checkpoint.name
