"""`ws.train`: from a config to a finished run."""

from __future__ import annotations

import hashlib
import itertools
import os
import re
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

import torch

from weightsmith.config.components import check_block, described
from weightsmith.config.composing import Source, compose
from weightsmith.config.spec import validate
from weightsmith.data.loader import Batches
from weightsmith.data.randomness import Stream, derive
from weightsmith.data.splits import Phase, is_in_memory
from weightsmith.errors import InputError, warn
from weightsmith.evaluation.fitting import prepare_head
from weightsmith.models.devices import find_device, seeder
from weightsmith.models.family import Family
from weightsmith.models.heads import HeadMode
from weightsmith.models.keys import build_family
from weightsmith.profilers.profiler import Profiler
from weightsmith.profiling.spans import span
from weightsmith.tasks.metrics import is_higher_better
from weightsmith.tasks.task import Task
from weightsmith.training import OPTIMIZERS, bad_samples
from weightsmith.training.checkpoints.changes import check_changes
from weightsmith.training.checkpoints.keeper import Keeper, machine
from weightsmith.training.checkpoints.store import Store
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
from weightsmith.training.metrics import MetricsFile, tensorboard_writer
from weightsmith.training.optimizers import Updater, build_optimizers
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
    saves, and then lets the signal take its course.
    """
    run = run_training(config, overrides, keys, Path(out).expanduser(), quiet)
    if not quiet and run.stop_reason:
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
    with ExitStack() as outer, profiler, ExitStack() as resources:
        with span("set-up"):
            if isinstance(source, TrainConfig):
                config, where = source, "device"
            else:
                document = compose({} if source is None else source, keys, overrides=overrides)
                config, where = validate(TrainConfig, document), document.where("device")
            _check_early(config, where)
            check_folder(folder)
            family, loop, stored = _assemble(
                config, folder, profiler, interruption, resources, quiet
            )
        outer.enter_context(interruption.deferring())
        run = loop.run
        resources.enter_context(profile_written(run))
        try:
            with span("set-up"):
                for line in run.task._description():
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
                if not loop.keeper.is_finished():
                    with span("export"):
                        export(family, folder)
                        loop.keeper.mark_finished()
            else:
                run.stop_reason = None
                loop.progress.say(f"Saved step {run.step:,}. The same command goes on from there.")
        except BaseException as error:
            run.error = error
            _tell_hooks(run)
            raise
        bad_samples.report(run)
    return run


def _tell_hooks(run: Run) -> None:
    """One hook's failure must hide neither the first error nor the other hooks' turn."""
    for call in run._calls["on_failure"]:
        try:
            call(run)
        except Exception as error:  # noqa: BLE001
            warn(f"An `on_failure` hook failed too: {type(error).__name__}: {error}")


def check_training(config: TrainConfig) -> None:
    """Build every part of a run, and read any data that is in memory, but train nothing."""
    _check_early(config, "device")
    with ExitStack() as resources:
        plain = config.model_copy(update={"head": HeadMode.TRAINED})
        parts = _parts(plain, Path(), Profiler(), resources)
        for hook in parts.run._hooks:
            if isinstance(hook, EarlyStopping):
                hook.on_train_start(parts.run)
        for phase, loader in parts.loaders.items():
            # Preparing every image would take as long as an epoch.
            is_quick = is_in_memory(getattr(parts.run.task.data, phase, None))
            is_quick = is_quick and parts.family.inputs.processor is None
            for _ in itertools.islice(loader.epoch(0), None if is_quick else 1):
                pass


def _check_early(config: TrainConfig, where: str) -> None:
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError("This version trains in one process. Start it without torchrun.")
    try:
        find_device(config.device)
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


def _parts(config: TrainConfig, folder: Path, profiler: Profiler, resources: ExitStack) -> _Parts:
    device = find_device(config.device)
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
    updaters = _updaters(config, family.module, *lengths, higher_is_better=monitor[1])
    optimizers = {updater.name or "main": updater.optimizer for updater in updaters}
    run = task.run = Run(
        folder, family.module, task, optimizers, device, [task, *handlers, *hooks], profiler
    )
    run._monitor = monitor
    profiler._recorder.cadences = cadences(config)
    check_run(run, config, updaters, hooks)
    return _Parts(run, family, loaders, limits, updaters, handlers)


def _assemble(
    config: TrainConfig,
    folder: Path,
    profiler: Profiler,
    interruption: Interruption,
    resources: ExitStack,
    quiet: bool,
) -> tuple[Family, Loop, Any]:
    """Build every part, and only then touch the folder."""
    run, family, loaders, limits, updaters, handlers = _parts(config, folder, profiler, resources)
    task, device = run.task, run.device
    model = torch.compile(family.module) if config.compile else family.module
    stepper = Stepper(run, model, updaters, handlers, config.precision)
    header = {
        "config": described(config),
        "facts": _facts(config, task, family, loaders[Phase.TRAIN], updaters),
        "machine": machine(device),
    }
    store = Store(folder / CHECKPOINTS)
    shared = set(family.module.parameters()) - set(family.head_parameters())
    reloaded = set() if family.adapter is None else shared
    keeper = Keeper(run, stepper, store, config.checkpoint, header, reloaded)

    resources.enter_context(locked(folder, folder / CHECKPOINTS))
    if stored := store.latest():
        check_changes(folder, stored.header, keeper.header)
        keeper.restore(stored)
    else:
        refuse_to_replace(folder, [MODEL])
    kept = stored.header["metrics_bytes"] if stored else 0
    metrics = MetricsFile(folder / METRICS, kept, run.step, config.log.tensorboard)
    resources.enter_context(closing(metrics))
    progress = resources.enter_context(closing(Progress(run, limits, quiet)))
    loop = Loop(run, config, loaders, stepper, limits, keeper, metrics, progress, interruption)
    return family, loop, stored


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
    model: torch.nn.Module,
    total_steps: int | None,
    steps_per_epoch: int | None,
    higher_is_better: bool,
) -> list[Updater]:
    components = config.optimizers or {"": config.optimizer or check_block(OPTIMIZERS, "adamw")}
    updaters = build_optimizers(components, model)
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
        "the data's checksum": task.data.checksum() if task.data else None,
        "the live model's layers": _layers(family.module) if config.model.is_live else None,
        "the labels": described(family.head.labels) if family.head else None,
        "the schedule's length": lengths[0] if len(lengths) == 1 else lengths,
        "the optimizer's settings": [described(getattr(x, "defaults", None)) for x in live] or None,
    }
