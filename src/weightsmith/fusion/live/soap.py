"""SOAP (Vyas et al., 2024): Adam, along the principal axes of each matrix's gradients.

A layer's inputs vary far more in some directions than in others. Adam scales each weight by itself
and cannot see that, so it takes several times as many steps to fit the teachers.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

_FIRST_DECAY, _SECOND_DECAY, _AXES_DECAY = 0.9, 0.99, 0.98
_EPSILON = 1e-8
_RENEWAL = 20  # updates between two searches for the axes
_LONGEST_SIDE = 1024  # Turning a longer one would cost more than the gradient did.
_LARGEST_MATRIX = 1 << 22  # elements. Larger ones are mostly embeddings, of which few rows change.


class Soap:
    """A convolution counts as a matrix with a row for each filter. Vectors and large matrices get
    plain Adam. The tensors must be contiguous."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._matrices = [_TurnedMatrix(x) for x in tensors if _turned_sides(x)]
        others = [x for x in tensors if not _turned_sides(x)]
        betas = _FIRST_DECAY, _SECOND_DECAY
        self._adam = torch.optim.Adam([{"params": others}], betas=betas, eps=_EPSILON, fused=True)

    def update(self, rate: float) -> None:
        """Move each tensor that has a `grad`. None of them may require one."""
        self._adam.param_groups[0]["lr"] = rate
        self._adam.step()
        for matrix in self._matrices:
            matrix.update(rate)


def axes_size(tensor: torch.Tensor) -> int:
    """The elements that are kept for it beside Adam's: each side's axes and Gram matrix."""
    return sum(2 * length**2 for length in _turned_sides(tensor).values())


def _turned_sides(tensor: torch.Tensor) -> dict[int, int]:
    """Their lengths, by side."""
    if tensor.ndim < 2 or not 0 < tensor.numel() <= _LARGEST_MATRIX:
        return {}
    shape = len(tensor), tensor.numel() // len(tensor)
    # The axes of a side take its length squared, which is too much beside a thin matrix.
    longest = min(_LONGEST_SIDE, 2 * min(shape))
    return {side: length for side, length in enumerate(shape) if 1 < length <= longest}


def _turned(values: torch.Tensor, side: int, axes: torch.Tensor) -> torch.Tensor:
    """Their coordinates along the columns of `axes`."""
    if side == 0:
        return axes.T @ values
    return values @ axes


class _TurnedMatrix:
    """Adam's two moments are kept in the turned coordinates."""

    def __init__(self, weight: torch.Tensor) -> None:
        self._weight, self._updates, self._has_axes = weight, 0, False
        self._mean = torch.zeros_like(weight).flatten(1)
        self._square = torch.zeros_like(self._mean)
        self._axes = {side: torch.eye(n).to(weight) for side, n in _turned_sides(weight).items()}
        self._grams = {side: torch.zeros_like(axes) for side, axes in self._axes.items()}

    def update(self, rate: float) -> None:
        if self._weight.grad is None:
            return
        gradient = self._weight.grad.flatten(1)
        for side, gram in self._grams.items():
            rows = gradient.movedim(side, 0)
            gram.addmm_(rows, rows.T, beta=_AXES_DECAY)
        if not self._has_axes:
            # The first gradient only shows the axes. Along them it is diagonal, and Adam would
            # blow up the rounding errors beside that diagonal.
            self._renew_axes()
            return
        self._updates += 1
        if self._updates % _RENEWAL == 0:
            self._renew_axes()

        for side, axes in self._axes.items():
            gradient = _turned(gradient, side, axes)
        self._mean.lerp_(gradient, 1 - _FIRST_DECAY)
        self._square.lerp_(gradient.square_(), 1 - _SECOND_DECAY)
        spread = (self._square / (1 - _SECOND_DECAY**self._updates)).sqrt_().add_(_EPSILON)
        change = self._mean / spread
        for side, axes in self._axes.items():
            change = _turned(change, side, axes.T)
        self._weight.flatten(1).sub_(change, alpha=rate / (1 - _FIRST_DECAY**self._updates))

    def _renew_axes(self) -> None:
        for side, gram in self._grams.items():
            # In float32 the search can fail on a matrix of low rank, and Apple's GPUs lack it.
            axes = torch.linalg.eigh(gram.cpu().double()).eigenvectors.to(gram)
            rotation = self._axes[side].T @ axes
            self._mean = _turned(self._mean, side, rotation)
            self._square = _turned(self._square, side, rotation.square())
            self._axes[side] = axes
        self._has_axes = True
