"""How much work each phase has done, and how fast."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(slots=True)
class Timer:
    """Totals over all resumed runs. For an evaluation, an epoch is one whole pass."""

    steps: int = 0
    samples: int = 0
    tokens: int = 0
    epochs: int = 0
    seconds: float = 0.0
    last_step_seconds: float = 0.0
    seconds_in_whole_epochs: float = 0.0

    def add_step(self, seconds: float, samples: int, tokens: int) -> None:
        self.steps += 1
        self.samples += samples
        self.tokens += tokens
        self.seconds += seconds
        self.last_step_seconds = seconds

    def end_epoch(self) -> None:
        self.epochs += 1
        self.seconds_in_whole_epochs = self.seconds

    @property
    def steps_per_second(self) -> float:
        return self.steps / self.seconds if self.seconds else 0.0

    @property
    def samples_per_second(self) -> float:
        return self.samples / self.seconds if self.seconds else 0.0

    @property
    def steps_per_hour(self) -> float:
        return 3600 * self.steps_per_second

    @property
    def samples_per_hour(self) -> float:
        return 3600 * self.samples_per_second

    @property
    def seconds_per_epoch(self) -> float | None:
        return self.seconds_in_whole_epochs / self.epochs if self.epochs else None
