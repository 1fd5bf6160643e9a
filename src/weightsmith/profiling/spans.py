"""Named intervals. Every part emits them, and reports only read them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from time import perf_counter

from weightsmith.text import table

_current: ContextVar[Profile | None] = ContextVar("profile", default=None)
_UNWATCHED = nullcontext()


class Span:
    """The totals for one name, and the context manager that adds to them."""

    __slots__ = ("_open", "calls", "own_seconds")

    def __init__(self, open_spans: list[float]) -> None:
        self.calls = 0
        self.own_seconds = 0.0  # without the spans within
        self._open = open_spans

    def __enter__(self) -> None:
        self._open += perf_counter(), 0.0  # the start, and the time spent in spans within

    def __exit__(self, *exception: object) -> None:
        stack = self._open
        within = stack.pop()
        elapsed = perf_counter() - stack.pop()
        stack[-1] += elapsed
        self.own_seconds += elapsed - within
        self.calls += 1


class Profile:
    """The spans of one thread. Its size depends on the number of names alone."""

    def __init__(self) -> None:
        self.spans: dict[str, Span] = {}
        self.seconds = 0.0
        self._open = [0.0]

    def span(self, name: str) -> Span:
        return self.spans.get(name) or self.spans.setdefault(name, Span(self._open))

    @contextmanager
    def recording(self) -> Iterator[Profile]:
        """Receive what `span` emits within the block."""
        token, started = _current.set(self), perf_counter()
        try:
            yield self
        finally:
            self.seconds += perf_counter() - started
            _current.reset(token)

    def summary(self) -> list[str]:
        """A table of own times, the longest first. They add up to the time recorded."""
        spans = sorted(self.spans.items(), key=lambda item: -item[1].own_seconds)
        rows = [["Where the time went", "Seconds", "Share", "Calls", "ms each"]]
        for name, each in spans:
            if each.calls:
                counts = f"{each.calls:,}", f"{1000 * each.own_seconds / each.calls:,.3f}"
                rows.append([name, *self._cells(each.own_seconds), *counts])
        rest = self.seconds - sum(each.own_seconds for _, each in spans)
        rows += [["other", *self._cells(rest), "", ""], ["all", *self._cells(self.seconds), "", ""]]
        return table(rows, indent="", right_from=1)

    def _cells(self, seconds: float) -> list[str]:
        return [f"{seconds:,.2f}", f"{seconds / (self.seconds or 1):.1%}"]


def span(name: str) -> AbstractContextManager[None]:
    """Time a `with` block under a name, if a profile is recording."""
    profile = _current.get()
    return _UNWATCHED if profile is None else profile.span(name)
