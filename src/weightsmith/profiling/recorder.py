"""All that one process records: its spans, its steps and its loaders."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any

from weightsmith.profiling import faults, machine, spans
from weightsmith.profiling.devices import DeviceTimer
from weightsmith.profiling.loaders import LoaderLog, Pass
from weightsmith.profiling.spans import Span
from weightsmith.profiling.steps import StepLog
from weightsmith.profiling.timeline import OTHER, Timeline

MOST_LOADERS, OTHER_LOADERS = 32, "other loaders"
EVALUATION = "evaluation"
_DEVICE_STEP = "\0step"  # from a batch's arrival to its step's end

after_each_step: list[Callable[[], None]] = []  # for the profilers that work by steps


def step_ended() -> None:
    for call in after_each_step:
        call()


class Recorder:
    """A loader trains if the model learns from its batches. A pass over another evaluates."""

    def __init__(self) -> None:
        self.cadences: dict[str, tuple[str, float]] = {}  # a cause's config key, and its value
        self.sees_merges = True  # a training run's loading and saving need no such detail
        self._depth = 0
        if not spans.running:
            faults.forget()
        self.reset()

    def reset(self) -> None:
        self.timeline = Timeline()
        self.loaders: dict[str, LoaderLog] = {}
        self.steps: StepLog | None = None
        self.steps_done = 0
        self.suspect: object = None  # what may be an evaluation in progress
        self.has_batch = False  # since the last step
        self._feeders: list[LoaderLog] = []
        self._by_batch: StepLog | None = None  # the steps of a loop that tells of none
        self._fresh: list[Pass] = []  # undecided, and with a batch since the last progress
        self._latest: Pass | None = None
        self._rest: float | None = None  # the time in no span, while it is stopped
        self._identity = machine.rank_and_size()
        self._threads: int | None = None
        self._began = 0.0
        if self._depth:
            self._began = self.timeline.track().mark

    def __enter__(self) -> Recorder:
        """Receive what `span` emits. Only the outermost block starts and stops."""
        self._depth += 1
        if self._depth == 1:
            self.timeline.track()
            first = self.timeline.tracks()[0]
            if len(first.stack) == 1:
                first.mark = perf_counter()
            first.rest.own = first.rest.own if self._rest is None else self._rest
            self._rest, self._began = None, self._began or first.mark
            spans.running.append((threading.get_ident(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self._depth:
            self.end_evaluation()
            spans.running[:] = [each for each in spans.running if each[1] is not self]
            tracks = self.timeline.tracks()
            self._rest = tracks[0].rest_until(perf_counter()) if tracks else 0.0
            self._look_around()

    @property
    def is_running(self) -> bool:
        return self._depth > 0

    @property
    def rank(self) -> int:
        return self._identity[0]

    @property
    def ranks(self) -> int:
        return self._identity[1]

    def span(self, name: str, cause: str | None = None) -> Span:
        return Span(name, self, cause)

    def loader(self, name: str, trains: bool | None = None) -> LoaderLog:
        if name not in self.loaders and len(self.loaders) >= MOST_LOADERS:
            name, trains = OTHER_LOADERS, False
        if name not in self.loaders:
            self.loaders[name] = log = LoaderLog(name, self, trains)
            self._feeders += [log] if trains else []
        return self.loaders[name]

    def begin_loop(self, now: float = 0.0) -> StepLog:
        """It began with the pass that gave the latest batch, or else now."""
        track, source = self.timeline.track(), self._latest
        now = now or perf_counter()
        start = (source.started, source.rest_before) if source else (now, track.rest_until(now))
        self._by_batch = None
        self._look_around()
        self.steps = StepLog(track, *start, self._feeders)
        return self.steps

    def progress(self) -> None:
        """The model has learnt from the latest batches."""
        if self.suspect:
            self.suspect = None
            self._suspected_on.discard(EVALUATION)
        while self._fresh:
            each = self._fresh.pop()
            log = each.log
            if log.trains is None and not each.is_over:
                log.votes += 1
                if each is self._latest or (log.votes >= 3 and 2 * log.votes > log.batches):
                    log.trains = True
                    self._feeders.append(log)

    @faults.guarded
    def step(self) -> None:
        if self._fresh or self.suspect:
            self.progress()
        steps = self.steps or self._first_loop()
        steps.step(perf_counter())
        self.steps_done = steps.count
        if self.has_batch and self.timeline.device:
            self.timeline.device.end(_DEVICE_STEP)
        self.has_batch = False
        if not steps.count & (steps.count - 1):
            self._look_around()
        if after_each_step:
            step_ended()

    def pass_began(self, each: Pass) -> None:
        if each.log.trains:
            self.end_evaluation()
            if self.steps is None:
                self._latest = each
                self.begin_loop()
        else:
            self.suspect_evaluation(each)

    def batch_delivered(self, each: Pass, now: float) -> None:
        log = each.log
        if log.trains is not False:
            self._latest = each
            if log.trains is None and each not in self._fresh:
                self._fresh = [*self._fresh[-MOST_LOADERS:], each]
            if log.trains and not self.has_batch:
                self.has_batch = True
                if self.timeline.device:
                    self.timeline.device.begin(_DEVICE_STEP)
        if self.steps is None:
            self._count_batch(each, now)

    def pass_ended(self, each: Pass) -> None:
        if self.suspect is each:
            self.end_evaluation()

    def suspect_evaluation(self, sign: object) -> None:
        """Open a span that is dropped if the model learns before it ends."""
        track = self.timeline.track()
        if self.steps and track is self.steps.track and not track.is_open(EVALUATION):
            self.suspect, self._suspected_on = sign, track
            track.open(EVALUATION, EVALUATION)

    def end_evaluation(self) -> None:
        if self.suspect:
            self.suspect = None
            self._suspected_on.close(EVALUATION)

    def record(self) -> dict[str, Any]:
        """Plain values, as `Process` in `document.py` describes them."""
        now, tracks = perf_counter(), self.timeline.tracks()
        self._identity = max(self._identity, machine.rank_and_size(), key=lambda x: x[1])
        rows = self.timeline.rows(now)
        rest = self._rest
        if rest is None and tracks:
            rest = tracks[0].rest_until(now) if self._depth else tracks[0].rest.own
        own = sum(x.own for x in tracks[0].totals.copy().values()) if tracks else 0.0
        own += now - tracks[0].mark if tracks and len(tracks[0].stack) > 1 else 0.0
        rest = max(rest or 0.0, 0.0)
        wall = max([own + rest, *(row["own_seconds"] for row in rows if not self._began)])
        steps = self.steps if self.steps and self.steps.count else self._by_batch
        loop = steps.record() if steps else {}
        every = loop.pop("every", {})
        loaders = [log.record(loop.get("steps", 0)) for log in self.loaders.copy().values()]
        for loader in loaders if steps and steps is self._by_batch else ():
            loader |= {"trains": True, "in_loop": True}
        device = self.timeline.device.means() if self.timeline.device else {}
        return loop | {
            "rank": self.rank,
            "ranks": self.ranks,
            "cores": machine.usable_cores(),
            "cores_key": machine.cores_key(),
            "threads": self._threads,
            "resident_bytes": machine.resident_bytes(),
            "wall_seconds": wall,
            "spans": [*rows, {"name": OTHER, "calls": 0, "seconds": rest, "own_seconds": rest}],
            "cadences": {cause: self._cadence(cause, count) for cause, count in every.items()},
            "loaders": [loader for loader in loaders if loader["passes"]],
            "device_step_seconds": device.get(_DEVICE_STEP),
            "faults": faults.found(),
        }

    def _cadence(self, cause: str, steps: float) -> dict[str, Any]:
        key, value = self.cadences.get(cause, (None, None))
        return {"steps": steps, "key": key, "value": value}

    def _first_loop(self) -> StepLog:
        if self._latest or not self._began:
            return self.begin_loop()
        self.steps = StepLog(self.timeline.track(), self._began, 0.0, self._feeders)
        return self.steps

    def _count_batch(self, each: Pass, now: float) -> None:
        if self._by_batch is None:
            self._all: list[LoaderLog] = []
            track = self.timeline.track()
            self._by_batch = StepLog(track, each.started, each.rest_before, self._all)
        if each.log not in self._all:
            self._all.append(each.log)
        self._by_batch.step(now)

    def _look_around(self) -> None:
        """A process group or a device may come after the start, and go before the end."""
        self._identity = max(self._identity, machine.rank_and_size(), key=lambda x: x[1])
        self._threads = machine.torch_threads()
        self.timeline.device = self.timeline.device or DeviceTimer.for_torch()


os.register_at_fork(after_in_child=spans.running.clear)
os.register_at_fork(after_in_child=after_each_step.clear)
