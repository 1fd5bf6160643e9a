"""`ws.train`: from a config to a finished run."""

from __future__ import annotations

import hashlib
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

import torch

from weightsmith.config.components import Component, check_block, described
from weightsmith.config.composing import Source, compose
from weightsmith.config.spec import validate
from weightsmith.data.loader import Batches
from weightsmith.data.randomness import Stream, derive
from weightsmith.data.splits import Phase, is_in_memory
from weightsmith.errors import InputError, warn
from weightsmith.evaluation.fitting import prepare_head
from weightsmith.models.devices import seeder
from weightsmith.models.family import Family
from weightsmith.models.heads import HeadMode
from weightsmith.models.keys import build_family
from weightsmith.profilers.profiler import Profiler
from weightsmith.profiling.spans import span
from weightsmith.tasks.metrics import is_higher_better
from weightsmith.tasks.task import Task
from weightsmith.training import OPTIMIZERS, bad_samples
from weightsmith.training.checkpoints.changes import check_alike, check_changes
from weightsmith.training.checkpoints.keeper import Keeper, machine
from weightsmith.training.checkpoints.store import Store, Stored
from weightsmith.training.checks import check_run
from weightsmith.training.folder import (
    CHECKPOINTS,
    METRICS,
    MODEL,
    check_folder,
    export,
    locked,
    refuse_to_replace,
)
from weightsmith.training.loop import Loop
from weightsmith.training.memory import Halving
from weightsmith.training.metrics import MetricsFile, tensorboard_writer
from weightsmith.training.optimizers import Updater, build_optimizers
from weightsmith.training.parallel.joining import device_for, joined
from weightsmith.training.parallel.ranks import Ranks
from weightsmith.training.parallel.spreading import mode_for, spread
from weightsmith.training.progress import Progress, summary
from weightsmith.training.run import Run
from weightsmith.training.scheduling import Schedule
from weightsmith.training.settings import Mode, TrainConfig
from weightsmith.training.signals import Interruption
from weightsmith.training.stepping import Stepper
from weightsmith.training.stopping import EarlyStopping, Limits
from weightsmith.training.timing import cadences, profile_written


def train(
    config: Source | None = None,
    /,
    *overrides: str,
    out: str | os.PathLike[str],
    quiet: bool = False,
    **keys: Any,
) -> Run:
    """Train a model in the folder `out`, or go on from the latest checkpoint there.

    `config` is a YAML file or a mapping. `keys` are laid over it, and may be live objects: a model,
    a task, hooks. Then come `overrides`, such as `"optimizer.lr=1e-4"`. On SIGTERM or Ctrl-C it
    saves, and then lets the signal take its course. Under torchrun, every rank calls it.
    """
    run = run_training(config, overrides, keys, Path(out).expanduser(), quiet)
    if not quiet and run.stop_reason and not run.rank:
        print("\n".join(summary(run)))
    return run


def run_training(
    source: Source | TrainConfig | None,
    overrides: Sequence[str],
    keys: dict[str, Any],
    folder: Path,
    quiet: bool,
    profiler: Profiler | None = None,
) -> Run:
    profiler, interruption = profiler or Profiler(), Interruption()
    profiler._recorder.sees_merges = False
    with joined() as ranks, ExitStack() as outer, profiler, ExitStack() as resources:
        quiet, interruption.waits_for_ranks = quiet or ranks.rank > 0, ranks.count > 1
        with span("set-up"):
            if isinstance(source, TrainConfig):
                config, where = source, "device"
            else:
                document = compose({} if source is None else source, keys, overrides=overrides)
                config, where = validate(TrainConfig, document), document.where("device")
            _check_early(config, where, ranks)
            ranks.first(lambda: check_folder(folder))
            parts = _parts(config, folder, profiler, resources, ranks)
            loop, stored = _assemble(config, parts, interruption, resources, quiet)
        outer.enter_context(interruption.deferring())
        run = loop.run
        resources.enter_context(ranks.ending_together())
        resources.enter_context(profile_written(run))
        try:
            with span("set-up"):
                for line in *run.task._description(), *run._mode.description():
                    loop.progress.say(line)
                loop.progress.start()
            run._emit("on_train_start")
            if stored:
                loop.keeper.restore_hooks(stored)
                loop.progress.say(f"Resuming from step {run.step:,}.")
            with span("loop"):
                has_ended = loop.train()
            if has_ended:
                run._emit("on_train_end")
                ranks.first(lambda: _export(parts.family, loop))
            else:
                run.stop_reason = None
                loop.progress.say(f"Saved step {run.step:,}. The same command goes on from there.")
        except BaseException as error:
            run.error = error
            _tell_hooks(run)
            raise
        bad_samples.report(run)
    return run


def _export(family: Family, loop: Loop) -> None:
    if not loop.keeper.is_finished():
        with span("export"):
            export(family, loop.run.folder)
            loop.keeper.mark_finished()


def _tell_hooks(run: Run) -> None:
    """One hook's failure must hide neither the first error nor the other hooks' turn."""
    for call in run._calls["on_failure"]:
        try:
            call(run)
        except Exception as error:  # noqa: BLE001
            warn(f"An `on_failure` hook failed too: {type(error).__name__}: {error}")


def check_training(config: TrainConfig) -> None:
    """Build every part of a run, and read any data that is in memory, but train nothing."""
    _check_early(config, "device", Ranks())
    with ExitStack() as resources:
        plain = config.model_copy(update={"head": HeadMode.TRAINED})
        parts = _parts(plain, Path(), Profiler(), resources, Ranks())
        for hook in parts.run._hooks:
            if isinstance(hook, EarlyStopping):
                hook.on_train_start(parts.run)
        for phase, loader in parts.loaders.items():
            # Preparing every image would take as long as an epoch.
            is_quick = is_in_memory(getattr(parts.run.task.data, phase, None))
            is_quick = is_quick and parts.family.inputs.processor is None
            for _ in itertools.islice(loader.epoch(0), None if is_quick else 1):
                pass


def _check_early(config: TrainConfig, where: str, ranks: Ranks) -> None:
    try:
        device_for(config.device, ranks)
    except InputError as error:
        raise InputError(f"{where}: {error}") from error
    if config.log.tensorboard:
        tensorboard_writer()


class _Parts(NamedTuple):
    run: Run
    family: Family
    loaders: dict[Phase, Batches]
    limits: Limits
    updaters: list[Updater]
    handlers: list[Any]
    layers: str | None  # how a live model printed, before any of its weights were given away


def _parts(
    config: TrainConfig, folder: Path, profiler: Profiler, resources: ExitStack, ranks: Ranks
) -> _Parts:
    device = device_for(config.device, ranks)
    task, family = _task_and_family(config, device)
    scores_itself = type(task).evaluate is not Task.evaluate and task.data is None
    loaders: dict[Phase, Batches] = {}
    for phase in [Phase.TRAIN] if scores_itself else filter(task._has, Phase):
        loader = task._loader(phase, config.loaders.of(phase), config.seed, device)
        loaders[phase] = resources.enter_context(closing(loader))
    handlers = [handler.build() for handler in config.gradient_handlers]
    hooks = [hook.build() for hook in config.hooks]
    limits = Limits(
        config.stop,
        loaders[Phase.TRAIN],
        config.loaders.train.step_size,
        can_stop_itself=any(isinstance(hook, EarlyStopping) for hook in hooks),
    )
    monitor = _monitor(config, task)
    lengths = limits.total_steps, loaders[Phase.TRAIN].steps
    layers = _layers(family.module) if config.model.is_live else None
    mode = mode_for(config, family.module, ranks)
    run = task.run = Run(folder, mode, task, device, [task, *handlers, *hooks], profiler)
    components = config.optimizers or {"": config.optimizer or check_block(OPTIMIZERS, "adamw")}
    if mode.splits_model:
        build_optimizers(components, family.module)  # freezes what is to be, before that is fixed
    spread(run, config, loaders)
    updaters = _updaters(config, components, run, *lengths, higher_is_better=monitor[1])
    run.optimizers = {updater.name or "main": updater.optimizer for updater in updaters}
    run._monitor = monitor
    profiler._recorder.cadences = cadences(config)
    check_run(run, config, updaters, hooks)
    return _Parts(run, family, loaders, limits, updaters, handlers, layers)


def _assemble(
    config: TrainConfig,
    parts: _Parts,
    interruption: Interruption,
    resources: ExitStack,
    quiet: bool,
) -> tuple[Loop, Stored | None]:
    """Build the last parts, and only then touch the folder."""
    run, family, loaders, limits, updaters, handlers, layers = parts
    folder, ranks, halving = run.folder, run._mode.ranks, Halving(run, loaders)
    stepper = Stepper(run, config, updaters, handlers, halving)
    header = {
        "config": described(config),
        "facts": _facts(config, run.task, family, loaders[Phase.TRAIN], updaters)
        | {"the live model's layers": layers},
        "machine": machine(run.device, ranks.count),
    }
    store = Store(folder / CHECKPOINTS)
    shared = set(family.module.parameters()) - set(family.head_parameters())
    reloaded = set() if family.adapter is None else shared
    keeper = Keeper(run, stepper, store, config.checkpoint, header, reloaded)
    check_alike(ranks.each(keeper.header))

    def open_folder() -> Stored | None:
        resources.enter_context(locked(folder, folder / CHECKPOINTS))
        if stored := store.latest():
            check_changes(folder, stored.header, keeper.header)
        else:
            refuse_to_replace(folder, [MODEL])
        return stored

    if stored := ranks.first(open_folder):
        keeper.restore(stored)
    metrics, kept = None, stored.header["metrics_bytes"] if stored else 0
    if not run.rank:
        metrics = MetricsFile(folder / METRICS, kept, run.step, config.log.tensorboard)
        resources.enter_context(closing(metrics))
    progress = resources.enter_context(closing(Progress(run, limits, quiet)))
    loop = Loop(
        run, config, loaders, stepper, limits, keeper, metrics, progress, interruption, halving
    )
    return loop, stored


def _task_and_family(config: TrainConfig, device: torch.device) -> tuple[Task, Family]:
    seed = seeder(device)
    seed(derive(config.seed, Stream.SET_UP, 0))
    task = config.task.build()
    if not isinstance(task, Task):
        raise InputError(f"A task is a subclass of `ws.Task`, not a {type(task).__name__}.")
    with config.task.blamed():
        if not task._has(Phase.TRAIN):
            raise InputError("The data has no training split. Add one, named train.")
        head = task._head(is_needed=not config.model.is_live and config.model.takes("head"))
    seed(derive(config.seed, Stream.SET_UP, 1))  # the same start, whatever the task drew
    family = build_family(config.model, head)
    family.module.to(device).train()
    if config.activation_checkpointing:
        family.checkpoint_activations()
    with config.task.blamed():
        task._attach(family, device)
        prepare_head(family, task, config.head, config.loaders, config.seed, device)
    return task, family


def _updaters(
    config: TrainConfig,
    components: Mapping[str, Component],
    run: Run,
    total_steps: int | None,
    steps_per_epoch: int | None,
    higher_is_better: bool,
) -> list[Updater]:
    updaters = build_optimizers(components, run.model, run._mode.wrapper)
    for updater, component in zip(updaters, components.values(), strict=True):
        if scheduler := getattr(component.settings, "scheduler", None) or config.scheduler:
            with scheduler.blamed():
                updater.schedule = Schedule(
                    scheduler, updater.inner, total_steps, steps_per_epoch, higher_is_better
                )
    return updaters


def _monitor(config: TrainConfig, task: Task) -> tuple[str, bool]:
    """The score's name, and whether higher is better."""
    name, mode = (
        (config.evaluate.monitor or task.monitor).removeprefix("valid/"),
        config.evaluate.mode,
    )
    known = {metric.name: metric.higher_is_better for metric in task._metrics}
    return f"valid/{name}", mode is Mode.MAX if mode else known.get(name, is_higher_better(name))


def _layers(model: torch.nn.Module) -> str:
    text = re.sub(r"0x[0-9a-f]+", "", repr(model))  # without addresses
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _facts(
    config: TrainConfig, task: Task, family: Family, loader: Batches, updaters: Sequence[Updater]
) -> dict[str, Any]:
    """What the config does not show, but a resumed run must find as it was."""
    lengths = [updater.schedule.length for updater in updaters if updater.schedule]
    live = [c.entry for c in (config.optimizer, *config.optimizers.values()) if c and c.is_live]
    return {
        "the training data's size": loader.samples,
        # These keys are stored. A reworded one would not be compared with an older checkpoint's.
        "the data's checksum": task.data.checksum() if task.data else None,
        "the labels": described(family.head.labels) if family.head else None,
        "the schedule's length": lengths[0] if len(lengths) == 1 else lengths,
        "the optimizer's settings": [described(getattr(x, "defaults", None)) for x in live] or None,
    }
