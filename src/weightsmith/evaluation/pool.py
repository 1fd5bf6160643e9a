"""`ws.TaskPool`."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from weightsmith.config.choices import unknown
from weightsmith.config.components import checked
from weightsmith.config.documents import Document
from weightsmith.config.spec import validate
from weightsmith.data.randomness import Stream, derive, seed_host
from weightsmith.data.settings import Loaders
from weightsmith.errors import InputError, Problems, WeightsmithNote, warn
from weightsmith.evaluation.comparing import Comparison, Scored, provenance, scored
from weightsmith.evaluation.data_checks import DataFacts, check_data
from weightsmith.evaluation.heads import head_mode
from weightsmith.evaluation.observing import Scorecard
from weightsmith.evaluation.predictor import head_file
from weightsmith.evaluation.scorer import Scorer
from weightsmith.evaluation.settings import Scoring
from weightsmith.models.entries import Entry
from weightsmith.models.heads import FittedHead, HeadMode
from weightsmith.models.pool import ModelPool
from weightsmith.reports.results import BASE, EXPERTS, Flag, Results
from weightsmith.tasks import TASKS
from weightsmith.tasks.metrics import Observations
from weightsmith.tasks.outside import FunctionTask
from weightsmith.tasks.task import Task
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.formats.side_files import content

Observed = Mapping[str, Observations]  # by task


class TaskPool(Mapping[str, Task]):
    """Named tasks, on which any model of a pool's family can be scored.

    Each is a `ws.Task`, a `{type: ...}` block, or a function from a live model to a score or to a
    score for each sample. A task's expert is the pool's model of the same name, and gives it its
    head. With no such head, `head` makes one on the base: `zero_shot` or `frozen_probe`.
    `settings` are those of an experiment's `evaluate` key.
    """

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(
        self,
        tasks: Mapping[str, Any],
        models: ModelPool,
        *,
        head: str | None = None,
        seed: int = 0,
        **settings: Any,
    ) -> None:
        if not tasks:
            raise InputError("There are no tasks. Name one at least.")
        self._models, self._seed = models, seed
        self._settings = validate(Scoring, Document(settings, "ws.TaskPool"))
        self._modes: dict[str, HeadMode | None] = dict.fromkeys(tasks, head and HeadMode(head))  # type: ignore[arg-type]
        self._loaders: dict[str, Loaders] = defaultdict(Loaders)
        self._heads: dict[str, FittedHead | None] = {}
        self._references: dict[str, Observed] = {}
        self._tasks: dict[str, Task] = {}
        self._facts: dict[str, DataFacts] = {}
        problems = Problems()
        for name, task in tasks.items():
            with problems.collecting(), blaming(name):
                self._tasks[name] = built_task(task, seed)
                self._facts[name] = check_data(self._tasks[name], self._settings.split)
        problems.raise_any()
        for flag in self._data_flags():
            warn(flag.text)

    def __getitem__(self, name: str) -> Task:
        if name not in self._tasks:
            raise KeyError(str(unknown("task", name, self._tasks)))
        return self._tasks[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tasks)

    def __len__(self) -> int:
        return len(self._tasks)

    def evaluate(self, models: Mapping[str, Any] | None = None, /, **named: Any) -> Results:
        """Score models by name, beside the base and the experts. Each is anything that a model
        pool takes; a lazy merge is computed straight into the one live model."""
        entries = {name: Entry.of(model) for name, model in {**(models or {}), **named}.items()}
        for name in entries.keys() & {BASE, EXPERTS}:
            raise InputError(f"{name!r} is the name of a reference row. Choose another.")
        weights = {name: self._models._weights_of(entry) for name, entry in entries.items()}
        self._check()
        self._lend_heads(entries)
        if not self._references:
            self._references = {BASE: self._observe(self._models.base, self)}
        experts = dict(self._references.get(EXPERTS, {}))
        for name in self._with_experts() - experts.keys():
            experts |= self._observe(self._models[name], [name])
        self._references |= {EXPERTS: experts} if experts else {}
        rows = {name: self._observe(x, self, has_own_heads=True) for name, x in weights.items()}
        return self._results(self._references | rows)

    @cached_property
    def _scorer(self) -> Scorer:
        heads = (
            task._head(is_needed=self._models._builder.takes_heads) for task in self._tasks.values()
        )
        self._component = self._models._builder.settle(head := next(filter(None, heads), None))
        family = self._models._family(head)
        return Scorer(family, self._tasks, self._settings, self._loaders, self._seed)

    def _release(self) -> None:
        """Let go of the live model, until it is needed again."""
        vars(self).pop("_scorer", None)

    def _check(self) -> None:
        scorer, problems = self._scorer, Problems()
        for name in self:
            with problems.collecting(), blaming(name):
                scorer.check(name)
                self._mode(name)
        problems.raise_any()

    def _mode(self, name: str) -> HeadMode:
        if self._tasks[name].data is None:
            return HeadMode.TRAINED
        return head_mode(self._scorer.family, self._tasks[name], self._modes[name])

    def _with_experts(self) -> set[str]:
        return {name for name in self if name in self._models}

    def _saved_head(self, name: str, entry: Entry) -> FittedHead | None:
        """The head for a task that came with a model."""
        found = self._named_head(name, self._models._weights_of(entry))
        found = found or entry.saved_head(self._scorer.family)
        wanted = self._scorer.wanted(name)
        return found.named_for(wanted) if found and wanted else found

    def _named_head(self, name: str, checkpoint: Checkpoint) -> FittedHead | None:
        """From the heads that a merge of an experiment has."""
        if (file := checkpoint.files.get(head_file(name))) is None:
            return None
        found = FittedHead.from_bytes(content(file), f"{checkpoint.name}/{head_file(name)}")
        return found.named_for(wanted) if (wanted := self._scorer.wanted(name)) else found

    def _needs_head(self, name: str) -> bool:
        family = self._scorer.family
        is_apart = family.backbone is not family.module
        return bool(family.head_tensors()) and bool(self._scorer.wanted(name) or not is_apart)

    def _experts_head(self, name: str) -> FittedHead | None:
        has_one = name in self._models and self._needs_head(name)
        return self._saved_head(name, self._models._entry(name)) if has_one else None

    def _made_head(self, name: str) -> FittedHead | None:
        if (mode := self._mode(name)) is HeadMode.TRAINED:
            return None
        self._scorer.use(self._models.base)
        return self._scorer.made_head(name, mode)

    def _lend_heads(self, entries: Mapping[str, Entry]) -> None:
        """Each task takes its expert's head, or a made one, or else one that a model came with."""
        problems = Problems()
        for name in [name for name in self if name not in self._heads]:
            with problems.collecting(), blaming(name):
                head = self._experts_head(name) if self._needs_head(name) else None
                lenders = {**entries, BASE: self._models._entry(BASE)}
                if self._needs_head(name) and not (head := head or self._made_head(name)):
                    head = self._borrowed_head(name, lenders)
                self._heads[name] = head
        problems.raise_any()

    def _borrowed_head(self, name: str, lenders: Mapping[str, Entry]) -> FittedHead:
        for entry in lenders.values():
            if head := self._named_head(name, self._models._weights_of(entry)):
                return head
        # With several tasks, a model's one head may have the right labels and another meaning.
        for lender, entry in lenders.items() if len(self) == 1 else ():
            if head := self._saved_head(name, entry):
                warn(f"Every model is scored with the head of {lender}.", WeightsmithNote)
                return head
        raise InputError(
            "There is no head to score it with. Name the task's `expert`, or a run that has "
            "trained it, or set `head: frozen_probe` to fit one on the base."
        )

    def _observe(
        self, checkpoint: Checkpoint, names: Sequence[str] | TaskPool, has_own_heads: bool = False
    ) -> Observed:
        self._scorer.use(checkpoint)
        observed = {}
        for name in names:
            with blaming(name):
                is_own = has_own_heads and self._heads[name]
                own = self._named_head(name, checkpoint) if is_own else None
            observed[name] = self._observe_task(name, checkpoint, own or self._heads[name])
        return observed

    def _observe_task(self, name: str, in_use: Checkpoint, head: FittedHead | None) -> Observations:
        with blaming(f"{name}, with {in_use.name}"):
            observed = self._scorer.observe(name, head)
            Scorecard(self[name]).scores(observed)  # a model that has no score fails here
        return observed

    def _results(self, observed: Mapping[str, Observed]) -> Results:
        """A task that has no expert has the base in its place."""
        cards = {name: Scorecard(task) for name, task in self.items()}
        rows: dict[str, dict[str, Scored]] = {}
        for row, own in observed.items():
            rows[row] = {
                name: scored(cards[name], own[name], self._settings.resamples, self._seed)
                if name in own
                else rows[BASE][name]
                for name in self
            }
        comparison = Comparison(rows, cards, set(observed.get(EXPERTS, ())))
        return Results(
            split=str(self._settings.split),
            seed=self._seed,
            resamples=self._settings.resamples,
            ranked_by="mean" if comparison.has_mean else "relative",
            relative_to=comparison.relative_to,
            best=next(iter(comparison.ranked), None),
            rows=comparison.rows(),
            tasks={
                name: facts.model_copy(update={"hashes": self._facts[name].hashes})
                for name, facts in comparison.tasks.items()
            },
            flags=[*self._data_flags(), *comparison.flags()],
            **provenance(),
        )

    def _data_flags(self) -> Iterator[Flag]:
        for name, facts in self._facts.items():
            for doubt in facts.doubts:
                yield Flag(kind="data", task=name, text=f"{name}: {doubt}")


def built_task(given: Any, seed: int) -> Task:
    seed_host(derive(seed, Stream.SET_UP, 0))
    task = checked(TASKS, given).build()
    if isinstance(task, Task):
        return task
    if callable(task) and not inspect.isclass(task):
        return FunctionTask(task)
    raise InputError(f"A task is a `ws.Task`, a block or a function, not a {type(task).__name__}.")


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Say which task a fault is of."""
    try:
        yield
    except InputError as error:
        raise type(error)(*(f"The task {name}: {text}" for text in error.problems)) from error
