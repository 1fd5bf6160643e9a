"""Losses of an output and a target."""

from __future__ import annotations

from typing import Annotated, Any

import torch
from pydantic import Field, PositiveFloat
from torch.nn import functional

from weightsmith.config.libraries import classes_in


def from_torch() -> dict[str, Any]:
    return classes_in(torch.nn, torch.nn.modules.loss._Loss)


def cross_entropy(
    logits: torch.Tensor,
    target: torch.Tensor,
    label_smoothing: Annotated[float, Field(ge=0, le=1)] = 0,
) -> torch.Tensor:
    """For classes. To weigh them, use `CrossEntropyLoss` and its `weight`."""
    return functional.cross_entropy(logits, target, label_smoothing=label_smoothing)


def mse(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """The mean squared error."""
    return functional.mse_loss(output, target)


def mae(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """The mean absolute error."""
    return functional.l1_loss(output, target)


def huber(output: torch.Tensor, target: torch.Tensor, delta: PositiveFloat = 1) -> torch.Tensor:
    """Squared for errors below `delta`, and linear above."""
    return functional.huber_loss(output, target, delta=delta)
