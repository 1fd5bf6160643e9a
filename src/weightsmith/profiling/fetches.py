"""What making a batch costs, measured where it is made: in a worker, or in the main process."""

from __future__ import annotations

import heapq
import operator
import os
from collections.abc import Callable, Sequence
from time import perf_counter, process_time, thread_time
from typing import Any, NamedTuple

from weightsmith.profiling.contents import Contents, contents_of
from weightsmith.profiling.faults import guarded
from weightsmith.profiling.machine import usage
from weightsmith.profiling.transforms import Transforms

READING, COLLATION = "reading", "collation"
SLOWEST = 5  # samples that are named
_DETAIL_SHARE = 0.002  # of the time, at most, goes to timing each stage
_CALL_SECONDS, _DETAIL_SECONDS = 3e-6, 1e-4  # what that costs for each timed call, and each batch
_FIRST_DETAILED = 3


class Cost(NamedTuple):
    """Of one batch. It holds only plain values, as it goes from process to process."""

    process: int
    started: float
    wall: float
    cpu: float
    queued: float
    other_cpu: float  # of a worker since its last batch: mostly handing that over
    boot: tuple[float, float] | None  # a worker's CPU and queued time before its first batch
    slowest: list[tuple[float, int]]  # seconds and index
    stages: dict[str, tuple[float, float]] | None  # wall and CPU time, for some batches
    contents: Contents | None


class FetchTimer:
    """Every batch and sample is timed whole. Stages are timed as often as that is cheap."""

    def __init__(self, in_worker: bool = False) -> None:
        self._home = 0 if in_worker else os.getpid()
        self._process = 0
        self.is_detailed = False

    def __getstate__(self) -> dict[str, Any]:
        return {"_home": self._home, "_process": 0, "is_detailed": False}

    @guarded
    def begin(self, *owners: Any) -> None:
        """`owners` are searched for transforms."""
        self._start = usage()
        if self._process != (process := os.getpid()):
            self._process, self._batches, self._detail_at = process, 0, 0.0
            self._floors = [0.0] * SLOWEST
            self._process_cpu = process_time()
            self._transforms = Transforms()
        self._slowest: list[tuple[float, int]] = []
        self.is_detailed = self._batches < _FIRST_DETAILED or self._start[0] >= self._detail_at
        if self.is_detailed:
            self._stages: dict[str, list[float]] = {}
            self._within = [0.0, 0.0]  # the wall and CPU time of all stages so far
            self._calls = 0
            self._transforms.swap(owners, self.timed)

    def timed(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function, as a stage of this batch. Its time leaves out the stages within it."""
        if not self.is_detailed:
            return function
        own, within = self._stages.setdefault(name, [0.0, 0.0]), self._within

        def call(*arguments: Any, **keywords: Any) -> Any:
            cpu, wall = thread_time() - within[1], perf_counter() - within[0]
            try:
                return function(*arguments, **keywords)
            finally:
                wall, cpu = perf_counter() - within[0] - wall, thread_time() - within[1] - cpu
                own[:] = own[0] + wall, own[1] + cpu
                within[:] = within[0] + wall, within[1] + cpu
                self._calls += 1

        return call

    @guarded
    def samples(self, indices: Sequence[Any], ticks: list[float]) -> None:
        """`ticks` are the times before the first sample and after each."""
        floors = self._floors
        if ticks[-1] - ticks[0] <= floors[0]:
            return
        lengths = list(map(operator.sub, ticks[1:], ticks))
        if not self._batches:
            lengths[0] = 0  # it pays for whatever is done once
        if max(lengths) > floors[0]:
            for seconds, place in heapq.nlargest(
                SLOWEST, zip(lengths, range(len(lengths)), strict=True)
            ):
                if seconds > floors[0] and hasattr(indices[place], "__index__"):
                    heapq.heapreplace(floors, seconds)
                    self._slowest.append((seconds, operator.index(indices[place])))

    @guarded
    def abandon(self) -> None:
        """End a batch, whether it was made or not."""
        if self.is_detailed:
            self.is_detailed = False
            self._transforms.restore()

    @guarded
    def end(self, batch: Any) -> Cost:
        (now, cpu, queued), start = usage(), self._start
        wall, cpu, queued = now - start[0], cpu - start[1], queued - start[2]
        stages = contents = boot = None
        other_cpu = 0.0
        if self.is_detailed:
            self.abandon()
            stages = {READING: (max(wall - self._within[0], 0), max(cpu - self._within[1], 0))}
            stages |= {name: (x[0], x[1]) for name, x in self._stages.items() if x[0]}
            contents = contents_of(batch)
            self._detail_at = now + (_DETAIL_SECONDS + self._calls * _CALL_SECONDS) / _DETAIL_SHARE
        if self._process != self._home:
            boot = None if self._batches else (self._process_cpu, start[2])
            before, self._process_cpu = self._process_cpu, process_time()
            other_cpu = max(self._process_cpu - before - cpu, 0)
        self._batches += 1
        times = start[0], wall, cpu, queued, other_cpu
        return Cost(self._process, *times, boot, self._slowest, stages, contents)
