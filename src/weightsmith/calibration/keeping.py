"""What calibration and tuning need of an experiment's memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from weightsmith.weights.checkpoint import Checkpoint

STATISTICS, REFINED = "statistics", "refined"  # folders


class Kept(NamedTuple):
    value: Any
    seconds: float  # when it was computed


class Keeper(Protocol):
    """Nothing is computed twice, also after a kill."""

    def key(self, tasks: Iterable[str], *parts: Any) -> str:
        """It covers those tasks' training and validation data. Models count by their weights."""

    def has(self, key: str) -> bool: ...

    def value(self, key: str, compute: Callable[[], Any]) -> Kept:
        """For plain data."""

    def model(
        self, key: str, kind: str, name: str, make: Callable[[], tuple[Checkpoint, Any]]
    ) -> tuple[Checkpoint, Any]:
        """For weights, which are saved, and plain data about them."""

    def say(self, line: str) -> None: ...
