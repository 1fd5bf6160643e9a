"""The totals of named intervals, thread by thread. Their size depends on the names alone."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable
from math import exp, log
from time import perf_counter
from typing import Any

from weightsmith.profiling.devices import DeviceTimer

CAUSES = ("compute", "data", "checkpoint", "evaluation", "logging", "communication")
OTHER = "other"  # the time in no span
MOST_NAMES, OTHER_NAMES = 1000, "other names"
MOST_EVENTS = 20_000  # for the trace: the first half of them, and the latest
MOST_OPEN = 10_000
_BUCKETS_PER_E = 32  # so a percentile is within 1.6%
_SHORTEST = 1e-9

Event = tuple[str, str, float, float]  # a name, a thread, a start and a length


class Totals:
    __slots__ = ("buckets", "calls", "depth", "name", "own", "seconds", "summed")

    def __init__(self, name: str) -> None:
        self.name = name
        self.calls = self.depth = 0
        self.seconds = 0.0  # a span within one of its own name adds nothing
        self.summed = 0.0
        self.own = 0.0  # while it was the innermost
        self.buckets: dict[int, int] = {}

    def count(self, seconds: float) -> None:
        self.calls += 1
        self.summed += seconds
        bucket = int(log(seconds / _SHORTEST + 1) * _BUCKETS_PER_E)
        self.buckets[bucket] = self.buckets.get(bucket, 0) + 1

    def include(self, other: Totals) -> None:
        self.calls += other.calls
        self.seconds += other.seconds
        self.summed += other.summed
        self.own += other.own
        for bucket, count in other.buckets.copy().items():
            self.buckets[bucket] = self.buckets.get(bucket, 0) + count

    def row(self) -> dict[str, Any]:
        row = {"name": self.name, "calls": self.calls, "seconds": max(self.seconds, 0)}
        row["own_seconds"] = max(self.own, 0)
        if buckets := sorted(self.buckets.copy().items()):
            row["mean"] = mean = self.summed / max(self.calls, 1)
            total = sum(count for _, count in buckets)
            for name, share in ("p50", 0.5), ("p90", 0.9), ("p99", 0.99):
                row[name] = mean if len(buckets) == 1 else _percentile(buckets, share * total)
        return row


def _percentile(buckets: list[tuple[int, int]], place: float) -> float:
    for bucket, count in buckets:
        if (place := place - count) <= 0 or bucket == buckets[-1][0]:
            break
    return (exp((bucket + 0.5) / _BUCKETS_PER_E) - 1) * _SHORTEST


# An open span: its totals, its start, its cause, and its own and all caused time at its start.
Frame = tuple[Totals, float, str | None, float, float]


class Track:
    """One thread's spans. Each moment is the own time of the one that was opened last."""

    def __init__(self, timeline: Timeline) -> None:
        self.thread = threading.current_thread()
        self.label = self.thread.name
        self.rest = Totals(OTHER)
        self.totals: dict[str, Totals] = {}
        self.mark = perf_counter()
        self.stack: list[Frame] = [(self.rest, self.mark, None, 0.0, 0.0)]
        self.causes: dict[str, float] = {}  # without the time of other causes within
        self.caused = 0.0
        self._timeline = timeline

    def open(self, name: str, cause: str | None = None, now: float = 0.0) -> None:
        totals, stack = self.totals.get(name) or self._new(name), self.stack
        if device := self._timeline.device:
            device.begin(totals.name)
        now = now or perf_counter()
        stack[-1][0].own += now - self.mark
        self.mark = now
        totals.depth += 1
        stack.append((totals, now, cause, totals.own, self.caused))
        if len(stack) > MOST_OPEN:  # started again and again, and never stopped
            stack.pop(1)[0].depth -= 1

    def close(
        self, name: str, now: float = 0.0, rename: str | None = None, is_call: bool = True
    ) -> bool:
        """End the latest span of that name, and say whether there was one."""
        now = now or perf_counter()
        if (frame := self._pop(name, now)) is None:
            return False
        totals, started, cause, own, caused = frame
        seconds, timeline = max(now - started, 0.0), self._timeline
        if timeline.device:
            timeline.device.end(totals.name)
        if rename:
            moved, totals.own = totals.own - own, own
            totals = self.totals.get(rename) or self._new(rename)
            totals.own += moved
        if is_call:
            totals.count(seconds)
        else:  # the second part of one
            totals.summed += seconds
        if not totals.depth:
            totals.seconds += seconds
        if cause:
            alone = max(seconds - (self.caused - caused), 0.0)
            self.causes[cause] = self.causes.get(cause, 0.0) + alone
            self.caused += alone
        timeline.add_event((totals.name, self.label, started, seconds))
        return True

    def discard(self, name: str) -> None:
        """End a span as if it had not been opened."""
        if frame := self._pop(name, perf_counter()):
            totals, _, _, own, _ = frame
            self.stack[-1][0].own += totals.own - own
            totals.own = own
            if self._timeline.device:
                self._timeline.device.end(totals.name, keep=False)

    def charge(self, name: str, seconds: float) -> None:
        """Give to a name a part of the innermost span that was measured in another way."""
        totals = self.totals.get(name) or self._new(name)
        self.stack[-1][0].own -= seconds
        totals.own += seconds
        totals.seconds += seconds
        totals.count(seconds)

    def is_open(self, name: str) -> bool:
        return (totals := self.totals.get(name)) is not None and totals.depth > 0

    def rest_until(self, now: float) -> float:
        """The time in no span."""
        return self.rest.own + (now - self.mark if len(self.stack) == 1 else 0.0)

    def _pop(self, name: str, now: float) -> Frame | None:
        stack = self.stack
        totals = self.totals.get(name) or self.totals.get(OTHER_NAMES)
        if totals is None or not totals.depth:
            return None
        stack[-1][0].own += now - self.mark
        self.mark = now
        totals.depth -= 1
        if stack[-1][0] is totals:
            return stack.pop()
        places = [n for n, frame in enumerate(stack) if frame[0] is totals]
        return stack.pop(places[-1]) if places else None

    def _new(self, name: str) -> Totals:
        name = name if self._timeline.admits(name) else OTHER_NAMES
        return self.totals.setdefault(name, Totals(name))


class Timeline:
    def __init__(self) -> None:
        self.device: DeviceTimer | None = None
        self._own = threading.local()
        self._lock = threading.RLock()
        self._tracks: list[Track] = []
        self._of_ended_threads: dict[str, Totals] = {}
        self._names: set[str] = set()
        self._first_events: list[Event] = []
        self._events: deque[Event] = deque(maxlen=MOST_EVENTS // 2)

    def track(self) -> Track:
        """The calling thread's."""
        try:
            track: Track = self._own.track
        except AttributeError:
            track = self._own.track = Track(self)
            with self._lock:
                for ended in [x for x in self._tracks[1:] if _is_spent(x)]:
                    _add_up(self._of_ended_threads, ended.totals.values())
                    self._tracks.remove(ended)
                self._tracks.append(track)
        return track

    def tracks(self) -> list[Track]:
        """The first is of the thread that came first."""
        return self._tracks.copy()

    def admits(self, name: str) -> bool:
        self.device = self.device or DeviceTimer.for_torch()
        if len(self._names) < MOST_NAMES:
            self._names.add(name)
        return name in self._names

    def add_event(self, event: Event) -> None:
        if len(self._first_events) < MOST_EVENTS // 2:
            self._first_events.append(event)
        else:
            self._events.append(event)

    def events(self) -> list[Event]:
        return [*self._first_events, *self._events.copy()]

    def rows(self, now: float) -> list[dict[str, Any]]:
        """The totals over all threads. Spans that are still open count up to now."""
        merged: dict[str, Totals] = {}
        with self._lock:
            _add_up(merged, self._of_ended_threads.values())
            for track in self._tracks:
                frames, mark = track.stack[1:], track.mark
                _add_up(merged, track.totals.copy().values())
                for totals, started, *_ in {frame[0]: frame for frame in frames[::-1]}.values():
                    merged[totals.name].seconds += now - started
                if frames:
                    merged[frames[-1][0].name].own += now - mark
        rows = [totals.row() for totals in merged.values() if totals.calls or totals.seconds]
        means = self.device.means() if self.device else {}
        for row in rows:
            if row["name"] in means:
                row["device_seconds"] = means[row["name"]] * row["calls"]
        return rows


def _is_spent(track: Track) -> bool:
    return len(track.stack) == 1 and not track.thread.is_alive()


def _add_up(sums: dict[str, Totals], parts: Iterable[Totals]) -> None:
    for part in parts:
        sums.setdefault(part.name, Totals(part.name)).include(part)
