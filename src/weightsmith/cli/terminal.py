"""Messages and progress, on standard error. Text from files never acts on the terminal."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from weightsmith.config.sizes import format_size
from weightsmith.errors import WeightsmithNote
from weightsmith.text import harmless

Progress = Callable[[int, int], None]

_COLOURS = {"error": 31, "warning": 33, "note": 36}
_SECONDS_BETWEEN_LINES = 10


def say(kind: str, message: str) -> None:
    label = f"{kind}:"
    if sys.stderr.isatty() and not os.environ.get("NO_COLOR"):
        label = f"\x1b[1;{_COLOURS[kind]}m{label}\x1b[0m"
    print(label, harmless(message), file=sys.stderr)


def show(lines: list[str]) -> None:
    """Print a result on standard output, whatever its encoding."""
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines:
        print(harmless(line).encode(encoding, "backslashreplace").decode(encoding))


def tell(lines: list[str]) -> None:
    """Print on standard error, where standard output belongs to something else."""
    for line in lines:
        print(harmless(line), file=sys.stderr)


def show_warning(quiet: bool) -> Callable[..., None]:
    said: set[str] = set()

    def display(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        if str(message) in said:
            return
        said.add(str(message))
        if not issubclass(category, WeightsmithNote):
            say("warning", str(message))
        elif not quiet:
            say("note", str(message))

    return display


@contextmanager
def progress_display(activity: str, quiet: bool) -> Iterator[Progress | None]:
    """A bar on a terminal, and otherwise a line now and then."""
    if quiet:
        yield None
    elif sys.stderr.isatty():
        with _bar(activity) as update:
            yield update
    else:
        yield _lines(activity)


def _lines(activity: str) -> Progress:
    started = last = time.monotonic()

    def update(done: int, total: int) -> None:
        nonlocal started, last
        now = time.monotonic()
        if not done:
            started = last = now
        elif now - last >= _SECONDS_BETWEEN_LINES:
            last, left = now, (now - started) * (total - done) / done
            line = f"{activity}: {format_size(done)} of {format_size(total)}, {left:.0f} s left"
            print(line, file=sys.stderr)

    return update


@contextmanager
def _bar(activity: str) -> Iterator[Progress]:
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn(activity),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
        console=Console(stderr=True),
        transient=True,
    )
    task = bar.add_task(activity)
    last = 0.0

    def update(done: int, total: int) -> None:
        nonlocal last
        if time.monotonic() - last > 0.05:
            last = time.monotonic()
            bar.update(task, completed=done, total=total)
            bar.start()  # only now, as downloads come first and draw their own bars

    try:
        yield update
    finally:
        bar.stop()
