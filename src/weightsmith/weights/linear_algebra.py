"""Singular vectors by way of Gram matrices in float64, which is quicker than a whole SVD.

Directions that are within rounding of zero are left out. An SVD would fill them in at random.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from weightsmith.weights.dtypes import Array

_SMALLEST = 2e-6  # of the largest singular value
_BLOCK = 1024  # rows
_SKETCHED_FROM, _SKETCH = 1024, 272  # a side, and the width that finds ranks of up to 256


class Factors(NamedTuple):
    """The matrix is `left * values @ right.T`. The largest value comes first."""

    left: Array
    values: Array
    right: Array

    def matrix(self) -> Array:
        return np.asarray((self.left * self.values) @ self.right.T)


def leading(matrix: Array, floor: float = 0, count: int | None = None) -> Factors:
    """The `count` largest singular triples, or all, among those above the `floor`."""
    if matrix.shape[0] < matrix.shape[1]:
        left, values, right = leading(matrix.T, floor, count)
        return Factors(right, values, left)
    if sketch := _of_low_rank(matrix, floor):
        left, values, right = leading(sketch[1], floor, count)
        return Factors(sketch[0] @ left, values, right)
    values, right = (x.astype(matrix.dtype) for x in _spectrum(matrix, floor, count))
    return Factors(matrix @ (right / values), values, right)


def orthonormal(vectors: Array) -> Array:
    """The nearest matrix whose columns are orthonormal, or as many of them as can be."""
    values, right = _spectrum(vectors, 0, None)
    return np.asarray(vectors @ ((right / values) @ right.T).astype(vectors.dtype))


def joined(parts: list[Factors]) -> Factors:
    return Factors(*map(np.hstack, zip(*parts, strict=True)))


def factoring_operations(rows: int, columns: int) -> float:
    """What `leading` takes, in float32 operations' worth of time."""
    small, large = sorted((rows, columns))
    return 4 * large * small**2 + 22 * small**3


def _spectrum(matrix: Array, floor: float, count: int | None) -> tuple[Array, Array]:
    gram = np.zeros((matrix.shape[1],) * 2)
    for start in range(0, len(matrix), _BLOCK):
        block = matrix[start : start + _BLOCK]
        if not (is_used := block.any(axis=1)).all():  # as most of an embedding's change is not
            block = block[is_used]
        block = block.astype(np.float64)
        gram += block.T @ block
    squares, vectors = np.linalg.eigh(gram)
    values = np.sqrt(np.maximum(squares[::-1], 0))
    rank = np.count_nonzero(values > max(floor, _SMALLEST * values.max(initial=0)))
    return values[:rank][:count], vectors[:, ::-1][:, :rank][:, :count]


def _of_low_rank(matrix: Array, floor: float) -> tuple[Array, Array] | None:
    """An orthonormal basis and the matrix in it, if a random sketch misses only rounding."""
    if (side := matrix.shape[1]) < _SKETCHED_FROM:
        return None
    probes = np.random.default_rng(0).standard_normal((side, _SKETCH)).astype(matrix.dtype)
    basis = np.linalg.qr(matrix @ probes)[0]
    within, missed = basis.T @ matrix, 0.0
    allowed = 2 * floor * math.sqrt(side) + _SMALLEST * np.linalg.norm(within)
    for start in range(0, len(matrix), _BLOCK):
        rest = matrix[start : start + _BLOCK] - basis[start : start + _BLOCK] @ within
        if (missed := math.hypot(missed, np.linalg.norm(rest))) > allowed:
            return None
    return basis, within
