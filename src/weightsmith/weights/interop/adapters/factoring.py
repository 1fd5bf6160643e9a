"""The best low-rank factors of a matrix: from its rows, or from factors that it already has."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from weightsmith.diagnostics.errors import InputError
from weightsmith.weights.engine.engine import current_engine
from weightsmith.weights.engine.steps import rounded
from weightsmith.weights.engine.sweeps import split
from weightsmith.weights.interop.adapters.factors import as_matrix
from weightsmith.weights.tensor.dtypes import Array, DType, decode, encode
from weightsmith.weights.tensor.lazy import LazyTensor, Shape

_BLOCK = 1 << 19  # elements; fixed, as the order of the sums must not depend on the limits
_OVERSAMPLING = 16
_POWER_ITERATIONS = 3
ROUNDING = 2**-22  # what a few steps in float32 may change, relative to their operands


@dataclass(frozen=True)
class LowRankFactors:
    """`left @ right` is close to the matrix. Norms are Frobenius norms."""

    left: Array
    right: Array
    squares: Array  # of the singular values that the factors stand for, largest first
    residual: float

    @property
    def rank(self) -> int:
        return len(self.squares)

    @property
    def norm(self) -> float:
        return math.sqrt(self.residual**2 + self.squares.sum())

    def cut_to(self, rank: int) -> LowRankFactors:
        residual = math.sqrt(self.residual**2 + self.squares[rank:].sum())
        return LowRankFactors(self.left[:, :rank], self.right[:rank], self.squares[:rank], residual)

    def rank_for(self, residual: float) -> int:
        """The lowest rank that misses no more than this, or else the present one."""
        missed = self.residual**2 + np.cumsum(self.squares[::-1])[::-1]
        return max(1, int(np.count_nonzero(missed > residual**2)))


def workspace_bytes(shape: Shape, rank: int) -> int:
    rows, columns = as_matrix(shape)
    width = min(rank + _OVERSAMPLING, rows, columns)
    return 8 * rows * rank + 4 * rows * width + 40 * columns * width + 12 * max(_BLOCK, columns)


def factorize(matrix: LazyTensor, rank: int) -> LowRankFactors | None:
    """Randomised SVD by subspace iteration, in four sweeps. None if the matrix is zero."""
    (rows, columns), read = as_matrix(matrix.shape), rounded(matrix, DType.float32).open()
    width, height = min(rank + _OVERSAMPLING, rows, columns), max(1, _BLOCK // columns)
    buffer = np.empty((min(height, rows), columns), np.float32)

    def blocks() -> Iterator[tuple[slice, Array]]:
        for span in split(range(rows), height):
            current_engine().workers.map(len, [])  # leaves if the run was stopped
            read(span.start * columns, buffer[: len(span)].reshape(-1))
            yield slice(span.start, span.stop), buffer[: len(span)]

    basis = np.random.default_rng(0).standard_normal((columns, width), np.float32)
    for _ in range(_POWER_ITERATIONS):
        image = np.zeros((columns, width))
        for _, block in blocks():
            image += block.T @ (block @ basis)
        if not image.any():
            return None
        basis = np.linalg.qr(image)[0].astype(np.float32)

    projected, gram = np.empty((rows, width), np.float32), np.zeros((width, width))
    outside = 0.0  # measured, as a difference of norms would be all rounding when it is small
    for span, block in blocks():
        part = projected[span] = block @ basis
        gram += part.T.astype(np.float64) @ part
        block -= part @ basis.T
        outside += float(np.einsum("ij,ij->i", block, block).sum(dtype=np.float64))
    squares, directions = np.linalg.eigh(gram)
    squares, kept = np.maximum(squares[::-1], 0), directions[:, ::-1][:, :rank]
    # Each factor gets the root of a singular value, which suits further training.
    roots = np.maximum(squares[:rank], 1e-24 * squares[0]) ** 0.25
    left, right = np.zeros((rows, rank), np.float32), np.zeros((rank, columns), np.float32)
    left[:, : len(roots)] = projected @ (kept / roots).astype(np.float32)
    right[: len(roots)] = (kept * roots).T @ basis.T
    held = np.pad(squares[:rank], (0, rank - len(roots)))
    return LowRankFactors(left, right, held, math.sqrt(outside + squares[rank:].sum()))


def joining_bytes(shape: Shape, rank: int) -> int:
    """What `joined` needs, where the ranks add up to `rank`."""
    return 8 * rank * sum(as_matrix(shape)) + 64 * rank**2 + 24 * _BLOCK


def joined(products: Sequence[tuple[float, Array, Array]]) -> LowRankFactors | None:
    """The SVD of the sum of `weight * left @ right`, at its true rank. None if the sum is zero.

    Side by side, the factors are those of the sum. With `left = Q R` and `right.T = P S`, the sum
    has the singular values of the small `R @ S.T`, so the matrix itself is never formed.
    """
    lefts = [left for _, left, _ in products]
    rights = [right.T for _, _, right in products]
    weights = np.concatenate([np.full(len(right), weight) for weight, _, right in products])
    of_left, of_right = _triangle(lefts) * weights, _triangle(rights)
    u, values, vt = np.linalg.svd(of_left @ of_right.T, full_matrices=False)
    # Where terms cancel, what is left of them is the rounding of their stored factors.
    sizes = np.linalg.norm(of_left, axis=0) * np.linalg.norm(of_right, axis=0)
    rank = int(np.count_nonzero(values > ROUNDING * sizes.max()))
    if not rank:
        return None
    roots = np.sqrt(values[:rank])
    left = _times(lefts, weights[:, None] * (of_right.T @ vt[:rank].T) / roots)
    right = _times(rights, of_left.T @ u[:, :rank] / roots)
    return LowRankFactors(left, right.T, values[:rank] ** 2, 0.0)


def rounding_error(factors: LowRankFactors, dtype: DType) -> float:
    """The norm of what the product changes by, when both factors are rounded to this type.

    With errors `dl` and `dr`, that is `dl @ (right + dr) + left @ dr`. It is again a product of two
    narrow matrices, whose norm follows from their Gram matrices.
    """
    if dtype.itemsize >= 4:
        return 0.0
    of_left, of_right = np.zeros((2, 2 * factors.rank, 2 * factors.rank))
    for block, error in _with_errors(factors.left, dtype):
        both = np.concatenate([error, block], axis=1)
        of_left += both.T @ both
    for block, error in _with_errors(factors.right.T, dtype):
        both = np.concatenate([block + error, error], axis=1)
        of_right += both.T @ both
    return math.sqrt(max(0.0, float(np.vdot(of_left, of_right))))


def _with_errors(factor: Array, dtype: DType) -> Iterator[tuple[Array, Array]]:
    for span in split(range(len(factor)), max(1, _BLOCK // (8 * factor.shape[1]))):
        block = factor[span.start : span.stop].astype(np.float64)
        stored = decode(encode(block.reshape(-1), dtype), dtype)
        if not np.isfinite(stored).all():
            raise InputError(f"Its factors are too large for {dtype}. Use bfloat16 or float32.")
        yield block, stored.reshape(block.shape) - block


def _rows_of(parts: Sequence[Array]) -> Iterator[tuple[slice, Array]]:
    """Matrices side by side, in float64, a few rows at a time."""
    height = max(1, _BLOCK // sum(part.shape[1] for part in parts))
    for span in split(range(len(parts[0])), height):
        rows = slice(span.start, span.stop)
        yield rows, np.concatenate([part[rows] for part in parts], axis=1, dtype=np.float64)


def _triangle(parts: Sequence[Array]) -> Array:
    """The R of their QR decomposition."""
    triangle = np.empty((0, sum(part.shape[1] for part in parts)))
    for _, block in _rows_of(parts):
        triangle = np.asarray(np.linalg.qr(np.concatenate([triangle, block]), mode="r"))
    return triangle


def _times(parts: Sequence[Array], matrix: Array) -> Array:
    result = np.empty((len(parts[0]), matrix.shape[1]), np.float32)
    for rows, block in _rows_of(parts):
        result[rows] = block @ matrix
    return result
