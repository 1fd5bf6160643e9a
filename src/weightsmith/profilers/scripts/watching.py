"""The recording within a script's process. It leaves copies on disk, in case that is killed."""

from __future__ import annotations

import _thread
import marshal
import os
import random
import sys
import time
import weakref
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import Any

from weightsmith.profilers.dataloaders import Probe
from weightsmith.profilers.extras import Extras, Window
from weightsmith.profilers.scripts.stacks import StackSamples, sampled_row
from weightsmith.profiling.faults import guarded
from weightsmith.profiling.loaders import LoaderLog, Pass
from weightsmith.profiling.recorder import EVALUATION, MOST_LOADERS, Recorder
from weightsmith.profiling.steps import StepLog
from weightsmith.profiling.timeline import CAUSES, OTHER, Track

VARIABLE = "WEIGHTSMITH_PROFILE"  # holds the launcher's plan, as JSON
BEFORE, AFTER, BACKWARD, OPTIMIZER = "before the loop", "after the loop", "backward", "optimizer"
_SOONEST, _LATEST = 0.008, 0.1  # seconds between samples: at first, and in a long loop
_SAMPLES_WANTED = 300


class Watch:
    """Steps end with an optimizer's step, or where there is none, with each backward pass."""

    def __init__(self, plan: dict[str, Any], is_script: bool) -> None:
        self.plan = plan
        self._is_script = is_script  # and not a process that the script started
        self._process = os.getpid()
        self.recorder = Recorder().__enter__()
        self.import_seconds: float | None = None
        self._track = self.recorder.timeline.track()
        self._samples = StackSamples()
        self._is_awake = self._is_done = False
        self._writing = _thread.allocate_lock()
        self._extras: Extras | None = None
        self._probes: weakref.WeakKeyDictionary[Any, Probe] = weakref.WeakKeyDictionary()
        self._known: list[tuple[LoaderLog, Any, Any]] = []  # with a signature and its loader
        self._by_backward: StepLog | None = None
        self._backward_track: Track | None = None
        self._optimizers: list[int] = []  # the one that ends steps, and others since its turn
        self._optimizer_depth = 0
        if is_script:
            self._track.rest.own += max(perf_counter() - self.plan["launched"], 0)
            self.wake()

    def wake(self) -> None:
        """Only a process that does something of interest is recorded."""
        if not self._is_awake:
            self._is_awake = True
            _thread.start_new_thread(self._keep_watch, ())  # unseen by `threading`
            if self.plan["kinds"]:
                self._extras = Extras(self.plan["kinds"], Window(*self.plan["window"]))
                self._extras.start(self.plan["name"])

    @guarded
    def begin(self, name: str, cause: str | None) -> bool:
        """Open a span, unless one of that name is open."""
        track = self.recorder.timeline.track()
        if is_new := not track.is_open(name):
            track.open(name, cause)
        return is_new

    @guarded
    def end(self, name: str) -> None:
        self.recorder.timeline.track().close(name)

    @guarded
    def before_backward(self) -> bool:
        """Say whether this pass is timed: one within another is not."""
        recorder, track = self.recorder, self.recorder.timeline.track()
        if self._backward_track and self._backward_track.is_open(BACKWARD):
            return False
        recorder.progress()
        if recorder.steps is None:
            self.wake()
            self._samples.begin_loop()
            recorder.begin_loop()
            self._by_backward = None if self._optimizers else recorder.steps
        if recorder.steps_done < 4 or not recorder.steps_done % 16:
            self._samples.note_loop()
        self._backward_track = track
        track.open(BACKWARD)
        return True

    @guarded
    def after_backward(self) -> None:
        self.end(BACKWARD)
        if self._by_backward:
            self.recorder.step()

    @guarded
    def before_optimizer(self, optimizer: object) -> bool:
        """Say whether this step is timed: one within a wrapper's is not."""
        track = self.recorder.timeline.track()
        if self._optimizer_depth and _steps_on_stack() > 1:
            self._optimizer_depth += 1
            return False
        if self._optimizer_depth:  # an exception ended the last one
            track.close(OPTIMIZER)
        self._optimizer_depth = 1
        self.wake()
        if self._by_backward:  # those were parts of the first step
            self._by_backward.start_counting_again()
            self._by_backward, self.recorder.steps_done = None, 0
        if not self._optimizers or id(optimizer) in self._optimizers[1:]:
            self._optimizers = [id(optimizer)]
        track.open(OPTIMIZER)
        return True

    @guarded
    def after_optimizer(self, optimizer: object) -> None:
        self._optimizer_depth -= 1
        if self._optimizer_depth == 0:
            self.recorder.timeline.track().close(OPTIMIZER)
            if id(optimizer) == self._optimizers[0]:
                del self._optimizers[1:]
                self.recorder.step()
            else:
                self._optimizers = [*self._optimizers[:64], id(optimizer)]

    @guarded
    def in_closure(self, is_inside: bool) -> None:
        """A closure runs the forward and backward passes, which are not the optimizer's work."""
        track = self.recorder.timeline.track()
        if is_inside:
            track.discard(OPTIMIZER)
        else:
            track.open(OPTIMIZER)

    @guarded
    def mode_set(self, module: object, is_training: bool) -> None:
        recorder = self.recorder
        if not is_training and not recorder.suspect and not recorder.has_batch:
            recorder.suspect_evaluation(id(module))
        elif is_training and recorder.suspect == id(module):
            recorder.end_evaluation()

    @guarded
    def begin_pass(self, loader: Any, has_gradients: bool) -> tuple[Probe, Pass]:
        track = self.recorder.timeline.track()
        self.wake()
        is_evaluation = track.is_open(EVALUATION) and not self.recorder.suspect
        may_train = has_gradients and not is_evaluation and track is self._track
        log = self._log_of(loader, may_train)
        return self._probes.setdefault(loader, Probe()), log.begin()

    def finish(self) -> None:
        if self._is_awake and not self._is_done and self._process == os.getpid():
            self._is_done = True
            if self._extras:
                self._extras.stop()
            self.recorder.__exit__()
            self._write(with_events=True)
            if self._extras and (self._is_script or self.recorder.steps_done):
                lines = self._extras.write(Path(self.plan["out"]), self.recorder.rank)
                self._write(with_events=False, lines=lines)

    def _log_of(self, loader: Any, may_train: bool) -> LoaderLog:
        """A loader that is made anew for each pass, alike and in the same place, is one loader."""
        frame = sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__", "").startswith("weightsmith."):
            frame = frame.f_back
        kinds = type(loader.dataset), type(loader.sampler), loader.batch_size
        signature = may_train, *kinds, frame.f_code, frame.f_lineno
        for number, (log, other, owner) in enumerate(self._known):
            if other[0] == may_train and (
                owner() is loader or (not owner() and other == signature)
            ):
                self._known[number] = log, other, weakref.ref(loader)
                return log
        names = (x for x, value in vars(sys.modules["__main__"]).copy().items() if value is loader)
        name = stem = next(names, type(loader.dataset).__name__)
        for number in range(2, MOST_LOADERS + 2):
            name = f"{stem} {number}" if name in self.recorder.loaders else name
        log = self.recorder.loader(name, None if may_train else False)
        self._known = [*self._known[:MOST_LOADERS], (log, signature, weakref.ref(loader))]
        return log

    def _keep_watch(self) -> None:
        began, sleep, jitter = perf_counter(), time.sleep, random.Random(0).uniform
        saved = traced = saving = tracing = 0.0
        while not self._is_done:
            steps = self.recorder.steps
            age = perf_counter() - (steps.started if steps else began)
            pause = min(max(age / _SAMPLES_WANTED, _SOONEST), _LATEST) * jitter(0.5, 1.5)
            due = perf_counter() + pause
            sleep(pause)
            # The loop changes what is read here, and the next turn will do.
            with suppress(Exception):
                self._samples.take(
                    steps.track if steps else self._track, due, steps.count if steps else 0
                )
                # A thousandth of the time goes to each copy, and more only while the run is young.
                if due - saved > max(min(1000 * saving, age / 4), 0.05) and not self._is_done:
                    with_events = due - traced > max(min(1000 * tracing, age), 0.5)
                    spent = time.thread_time()
                    self._write(with_events)
                    saved, spent = due, time.thread_time() - spent
                    traced, tracing = (due, spent) if with_events else (traced, tracing)
                    saving = saving if with_events else spent

    def _write(self, with_events: bool, lines: list[str] | None = None) -> None:
        with self._writing, suppress(OSError):
            state = {"is_script": self._is_script, "is_whole": self._is_done, "lines": lines or []}
            parts: dict[str, Any] = {"record": self._record() | state}
            parts |= {"events": self.recorder.timeline.events()} if with_events else {}
            for kind, value in parts.items():
                path = os.path.join(self.plan["folder"], f"{self._process}.{kind}")
                with open(f"{path}-partial", "wb") as file:
                    file.write(marshal.dumps(value))
                os.replace(f"{path}-partial", path)

    def _record(self) -> dict[str, Any]:
        """The recorder's, with the time in no span shared out."""
        record, loop = self.recorder.record(), self.recorder.steps
        record["import_seconds"] = self.import_seconds
        *rows, rest = record["spans"]
        seconds, count = rest["own_seconds"], loop.count if loop else 0
        if loop and count and loop.track is self._track:
            outside = {BEFORE: loop.rest_before, AFTER: max(seconds - loop.rest_at_end, 0)}
            rows += [{"name": name, "seconds": x, "own_seconds": x} for name, x in outside.items()]
            seconds = max(seconds - sum(outside.values()), 0)
        shares = self._samples.shares(count)
        for name, share in shares.items():
            rows.append(sampled_row(name, share * seconds))
            if name in CAUSES and count:
                hooked = record["causes"].get(name, 0)
                record["causes"][name] = hooked + share * seconds
                if share * seconds > hooked and (every := self._samples.rhythm(name)):
                    record["cadences"][name] = {"steps": every}
        left = 0.0 if shares else seconds
        return record | {"spans": [*rows, {"name": OTHER, "seconds": left, "own_seconds": left}]}


def _steps_on_stack() -> int:
    frame, count = sys._getframe(), 0
    while frame := frame.f_back:  # type: ignore[assignment]
        is_torchs = frame.f_globals.get("__name__") == "torch.optim.optimizer"
        count += is_torchs and frame.f_code.co_name == "wrapper"
    return count
