"""The learning rate's factor at a `step` of `total`. Both count from the end of the warm-up."""

from __future__ import annotations

import math
from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat


def constant(step: int) -> float:
    """The optimizer's own rate."""
    return 1.0


def linear(step: int, total: int, final: NonNegativeFloat = 0) -> float:
    """A straight line down to the factor `final`."""
    return polynomial(step, total, 1, final)


def polynomial(
    step: int, total: int, power: PositiveFloat = 2, final: NonNegativeFloat = 0
) -> float:
    """The share of the steps that is left, to a `power`, down to the factor `final`."""
    return final + (1 - final) * math.pow(max(0, 1 - step / total), power)


def cosine(step: int, total: int, final: NonNegativeFloat = 0) -> float:
    """Half a cosine wave, down to the factor `final`."""
    return _wave(1, final, step / total)


def multi_step(step: int, milestones: list[NonNegativeInt], gamma: PositiveFloat = 0.1) -> float:
    """Multiplied by `gamma` at each of the steps in `milestones`."""
    return gamma ** sum(step >= milestone for milestone in milestones)


def one_cycle(
    step: int,
    total: int,
    rise: Annotated[float, Field(gt=0, lt=1)] = 0.3,
    initial: NonNegativeFloat = 0.04,
    final: NonNegativeFloat = 4e-6,
) -> float:
    """From the factor `initial` up to 1 over the share `rise` of the steps, then to `final`."""
    peak = rise * total - 1
    if step < peak:
        return _wave(initial, 1, step / peak)
    return _wave(1, final, (step - peak) / (total - 1 - peak))


def _wave(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * min(1, progress))) / 2
