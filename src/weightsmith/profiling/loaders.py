"""A loader's passes, as the loop that consumes them sees it, and the costs of its batches."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from time import perf_counter, process_time
from typing import TYPE_CHECKING, Any

from weightsmith.profiling.faults import guarded, leave_out_frame
from weightsmith.profiling.fetches import SLOWEST, Cost, FetchTimer
from weightsmith.profiling.machine import Usage, usage

if TYPE_CHECKING:
    from weightsmith.profiling.recorder import Recorder

MOST_REPLAYED = 512  # the latest batches, whose costs are kept one by one
_MOST_STAGES = 64
_PEEK = 2  # batches


class Sums:
    """Since the loader's settings last changed. `Replay` in `document.py` explains each."""

    def __init__(self) -> None:
        self.passes = self.batches = self.starts = self.stops = self.costs = self.boots = 0
        self.start_seconds = self.launch_seconds = self.stop_seconds = 0.0
        self.wait_seconds = self.wait_cpu = 0.0
        self.gap_seconds = self.gap_cpu = self.gap_queued = self.gap_process_cpu = 0.0
        self.cost_cpu = self.cost_idle = self.cost_queued = self.handover_cpu = 0.0
        self.boot_cpu = self.boot_idle = self.first_seconds = 0.0


class LoaderLog:
    """`trains` is whether the loop's steps wait for it. None is not known yet."""

    def __init__(self, name: str, recorder: Recorder, trains: bool | None) -> None:
        self.name = name
        self.recorder, self.timeline = recorder, recorder.timeline
        self.timer = FetchTimer()  # for batches that are made in this process
        self.trains = trains
        self.describe: Callable[[int], str] = "sample {}".format
        self.facts: dict[str, Any] = {}  # its settings, where it has workers to set
        self.votes = 0
        self.worker_cpu = 0.0
        self._first_step: int | None = None  # the steps done when it was first used
        self._stages: dict[str, list[float]] = {}
        self._detailed = self._inspected = 0
        self._contents = [0, 0, 0, 0]
        self._slowest: dict[int, tuple[float, str]] = {}
        self._forget()

    def _forget(self) -> None:
        self.batches = self.passes = 0
        self.seconds = self.startup_seconds = self.end_seconds = 0.0
        self._latest = 0, 0.0  # the steps done at the latest wait, and the seconds before those
        self.restart()

    def restart(self) -> None:
        """Leave what came before out of predictions."""
        self.sums = Sums()
        self.sums.passes = min(self.passes, 1)  # the one in progress
        self.gaps: deque[float] = deque(maxlen=MOST_REPLAYED)
        self._works: deque[float] = deque(maxlen=MOST_REPLAYED)

    def configure(self, **facts: Any) -> None:
        """`settings`, `start_method`, and anything else of `Loader` in `document.py`."""
        if self.facts.get("settings", facts.get("settings")) != facts.get("settings"):
            self.restart()
        self.facts = facts

    def begin(self) -> Pass:
        if 0 < self.batches <= _PEEK and self.trains is None:
            self._forget()  # a look at a batch, before the training
        if self._first_step is None:
            self._first_step = self.recorder.steps_done
        return Pass(self)

    def add_seconds(self, seconds: float, steps: int) -> None:
        if steps != self._latest[0]:
            self._latest = steps, self.seconds
        self.seconds += seconds

    def seconds_after(self, steps: int) -> float:
        return self.seconds - self._latest[1] if self._latest[0] == steps else 0.0

    def add_cost(self, cost: Cost, in_worker: bool) -> None:
        process, started, wall, cpu, queued, other_cpu, boot, slowest, stages, contents = cost
        sums, idle = self.sums, max(wall - cpu - queued, 0.0)
        if boot:
            sums.boots += 1
            sums.boot_cpu += boot[0]
            sums.first_seconds += cpu + idle
        else:
            self._works.append(cpu + idle)
        sums.costs += 1
        sums.cost_cpu += cpu
        sums.cost_idle += idle
        sums.cost_queued += queued
        if in_worker:
            sums.handover_cpu += other_cpu
            self.worker_cpu += cpu + other_cpu
            self.recorder.timeline.add_event((self.name, f"worker {process}", started, wall))
        for seconds, index in slowest:
            self._add_slow(seconds, index)
        if stages:
            self._detailed += 1
            for name, (wall, cpu) in stages.items():
                if name in self._stages or len(self._stages) < _MOST_STAGES:
                    own = self._stages.setdefault(name, [0.0, 0.0])
                    own[:] = own[0] + wall, own[1] + min(cpu, wall)
        self.add_contents(contents)

    def add_contents(self, contents: tuple[int, ...] | None) -> None:
        if contents:
            self._inspected += 1
            self._contents = [a + b for a, b in zip(self._contents, contents, strict=True)]

    def _add_slow(self, seconds: float, index: int) -> None:
        slowest = self._slowest
        floor = min(slowest.values())[0] if len(slowest) >= SLOWEST else 0
        if seconds > max(floor, slowest.get(index, (0,))[0]):
            slowest[index] = seconds, self.describe(index)[-200:]
            if len(slowest) > SLOWEST:
                del slowest[min(slowest, key=slowest.__getitem__)]

    def record(self, steps: int) -> dict[str, Any]:
        tensors, size, places, padded = self._contents
        first, last = self._first_step or 0, self._latest[0]
        inspected = max(self._inspected, 1)
        stages = self._stages.copy().items()
        return self.facts | {
            "name": self.name,
            "trains": bool(self.trains),
            "in_loop": bool(self.trains) or (last > 0 and first < steps),
            "passes": self.passes,
            "batches": self.batches,
            "startup_seconds": self.startup_seconds,
            "wait_seconds": max(self.seconds - self.startup_seconds - self.end_seconds, 0),
            "end_seconds": self.end_seconds,
            "stages": [
                {"name": name, "wall": wall / self._detailed, "cpu": cpu / self._detailed}
                for name, (wall, cpu) in stages
            ],
            "slowest": [
                {"sample": sample, "index": index, "seconds": seconds}
                for index, (seconds, sample) in sorted(
                    self._slowest.copy().items(), key=lambda item: -item[1][0]
                )
            ],
            "padding": padded / places if places else None,
            "replay": vars(self.sums)
            | {"gaps": list(self.gaps.copy()), "works": list(self._works.copy())}
            | {"tensors": tensors / inspected, "batch_bytes": size / inspected},
        }


class Pass:
    """One run through a loader. Its owner tells it each event, and calls the loader in between."""

    def __init__(self, log: LoaderLog) -> None:
        self.stops_workers = False  # at its end
        self.collect: Callable[[], None] | None = None  # brings in the workers' costs
        self.go_on_in(log)

    def go_on_in(self, log: LoaderLog) -> Pass:
        """Begin, or begin again in the log of a profiler that was reset."""
        if hasattr(self, "log"):
            log.describe, log.facts = self.log.describe, self.log.facts
        self.log: LoaderLog = log
        self.is_over = False
        self._recorder = recorder = log.recorder
        self._name, self._startup = f"{log.name} data", f"{log.name} start-up"
        self._delivered: Usage | None = None
        self._batches = 0
        self._launched = self._ready = self._boot_idle = 0.0
        track = recorder.timeline.track()
        self.started = perf_counter()
        self.rest_before = track.rest_until(self.started)
        log.passes += 1
        log.sums.passes += 1
        recorder.pass_began(self)
        return self

    def take(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Time a call that gives the next batch."""
        is_timed = not self.is_over
        if is_timed:
            self.asking()
        try:
            batch = function(*arguments)
        except BaseException as error:
            if is_timed:
                self.ended(is_over=isinstance(error, StopIteration))
            leave_out_frame(error)
            raise
        if is_timed:
            self.delivered()
        return batch

    @guarded
    def asking(self) -> None:
        """The loop wants an iterator, a batch or the end."""
        recorder = self._recorder
        if recorder.suspect and self.log.trains:
            recorder.end_evaluation()
        self._asked = self._end_gap()
        self._track = recorder.timeline.track()
        self._track.open(self._name, None, self._asked[0])

    @guarded
    def opened(self, starts_workers: bool) -> None:
        """The iterator is made."""
        now = perf_counter()
        if starts_workers:
            self.launched()
        self._track.close(self._name, now, self._startup)
        self._count_startup(now - self._asked[0], starts_workers)

    def launched(self) -> None:
        """New workers were started."""
        self._launched, self._ready = (now := perf_counter()), 0.0
        self.log.sums.starts += 1
        self.log.sums.launch_seconds += now - self._asked[0]

    @guarded
    def add_cost(self, cost: Cost, in_worker: bool) -> None:
        self.log.add_cost(cost, in_worker)
        if cost.boot and self._launched:
            self._ready = self._ready or cost.started
            idle = cost.started - self._launched - sum(cost.boot)
            self.log.sums.boot_idle += max(idle - self._boot_idle, 0)
            self._boot_idle = max(idle, self._boot_idle)

    @guarded
    def delivered(self) -> None:
        log, sums, (asked, cpu, _) = self.log, self.log.sums, self._asked
        if self.collect and not self._batches % 8:
            self.collect()
        self._delivered = now = usage()
        self._process_cpu = process_time()
        self._batches += 1
        log.batches += 1
        sums.batches += 1
        if self._ready > 0:  # until then no worker had begun its first batch
            ready, self._ready = min(max(self._ready, asked), now[0]), -1.0
            self._track.close(self._name, max(ready, self._track.mark), self._startup, False)
            self._track.open(self._name, None, self._track.mark)
            self._count_startup(ready - asked, True)
            asked, cpu = ready, now[1]
        self._track.close(self._name, now[0])
        sums.wait_seconds += now[0] - asked
        sums.wait_cpu += now[1] - cpu
        log.add_seconds(now[0] - asked, self._recorder.steps_done)
        self._recorder.batch_delivered(self, now[0])

    @guarded
    def ended(self, is_over: bool = True) -> None:
        """There was no batch to give, or the loader raised, and may go on."""
        log, now = self.log, perf_counter()
        self._track.close(self._name, now, f"{log.name} end")
        seconds = now - self._asked[0]
        log.end_seconds += seconds
        log.add_seconds(seconds, self._recorder.steps_done)
        if self.stops_workers and is_over:
            log.sums.stops += 1
            log.sums.stop_seconds += seconds
        else:
            log.sums.wait_seconds += seconds
        if is_over:
            self.finish()

    @guarded
    def finish(self) -> None:
        """The loop is done with its last batch."""
        self._end_gap()
        if self.collect:
            self.collect()
        self.is_over = True
        self._recorder.pass_ended(self)

    def _end_gap(self) -> Usage:
        now, since, self._delivered = usage(), self._delivered, None
        if since:
            sums, seconds = self.log.sums, now[0] - since[0]
            queued = min(max(now[2] - since[2], 0.0), seconds)
            sums.gap_seconds += seconds
            sums.gap_cpu += max(now[1] - since[1], 0.0)
            sums.gap_queued += queued
            sums.gap_process_cpu += process_time() - self._process_cpu
            self.log.gaps.append(seconds - queued)
        return now

    def _count_startup(self, seconds: float, of_workers: bool) -> None:
        log = self.log
        log.startup_seconds += seconds
        log.add_seconds(seconds, self._recorder.steps_done)
        if of_workers:
            log.sums.start_seconds += seconds
        else:
            log.sums.wait_seconds += seconds
