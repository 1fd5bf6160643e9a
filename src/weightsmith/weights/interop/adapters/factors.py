"""Lazy tensors that rearrange or combine an adapter's factors."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from weightsmith.weights.engine.steps import typed, unrounded
from weightsmith.weights.engine.sweeps import split
from weightsmith.weights.tensor.arrays import boxes
from weightsmith.weights.tensor.dtypes import Array, DType, decode
from weightsmith.weights.tensor.lazy import LazyTensor, Reader, Shape
from weightsmith.weights.tensor.structure import Concatenated, View

_CHUNK = 1 << 18  # elements that are read at once
_WIDE_ROW = 1 << 12  # from this length on, it is quicker to read only a part of each row


def as_matrix(shape: Shape) -> tuple[int, int]:
    """A convolution's kernel counts among the columns."""
    return shape[0], math.prod(shape[1:])


def reshaped(tensor: LazyTensor, shape: Shape) -> LazyTensor:
    if tensor.shape == shape:
        return tensor
    return View(tensor, shape)


def rows_of(tensor: LazyTensor, rows: range) -> LazyTensor:
    return View(tensor, (len(rows), *tensor.shape[1:]), rows.start * as_matrix(tensor.shape)[1])


def stacked(parts: Sequence[LazyTensor], shape: Shape) -> LazyTensor:
    """These tensors end to end, in float32 if their types differ."""
    if len({part.dtype for part in parts}) > 1:
        parts = [typed(part, DType.float32) for part in parts]
    return View(Concatenated(parts), shape)


def scaled(tensor: LazyTensor, scale: float) -> LazyTensor:
    """The product in float32 at least, since 16 bits would round it."""
    if scale == 1:
        return tensor
    return unrounded(tensor) * scale


class Zeros(LazyTensor):
    def open(self) -> Reader:
        return lambda _, out: out.fill(0)


class Transposed(LazyTensor):
    """The transpose of a matrix, read a few of its rows at a time."""

    def __init__(self, matrix: LazyTensor) -> None:
        super().__init__(as_matrix(matrix.shape)[::-1], matrix.dtype, [matrix])

    @property
    def origin(self) -> str:
        return self.inputs[0].origin

    def open(self) -> Reader:
        read_matrix, width = self.inputs[0].open(), self.shape[0]

        def tile(rows: range, columns: slice) -> Array:
            if width < _WIDE_ROW or columns.stop - columns.start == width:
                values = np.empty(len(rows) * width, self.dtype.storage)
                read_matrix(rows.start * width, values)
                return values.reshape(-1, width)[:, columns]
            values = np.empty((len(rows), columns.stop - columns.start), self.dtype.storage)
            for row, run in zip(rows, values, strict=True):
                read_matrix(row * width + columns.start, run)
            return values

        def read(start: int, out: Array) -> None:
            for down, across in boxes(self.shape, start, start + len(out)):
                length = across.stop - across.start
                count = (down.stop - down.start) * length
                part, out = out[:count].reshape(-1, length), out[count:]
                for span in split(range(length), max(1, _CHUNK // width)):
                    rows = range(across.start + span.start, across.start + span.stop)
                    part[:, span.start : span.stop] = tile(rows, down).T

        return read


class KroneckerProduct(LazyTensor):
    """Each element of `outer` times the whole of `inner`, both seen as matrices."""

    def __init__(self, outer: LazyTensor, inner: LazyTensor, shape: Shape) -> None:
        super().__init__(shape, DType.float32, [outer, inner])

    @property
    def origin(self) -> str:
        return f"{self.inputs[0].origin}, or the factor that goes with it,"

    def open(self) -> Reader:
        outer, inner = self.inputs
        read_outer, read_inner = outer.open(), inner.open()
        height, width = inner.shape[0], as_matrix(self.shape)[1]

        def read(start: int, out: Array) -> None:
            while len(out):
                row, column = divmod(start, width)
                block, first = divmod(row, height)
                wanted = math.ceil((column + len(out)) / width)
                count = min(wanted, height - first, max(1, _CHUNK // width))
                weights = _read_rows(outer, read_outer, block, 1)
                rows = _read_rows(inner, read_inner, first, count)
                values = (weights[:, :, None] * rows[:, None, :]).reshape(-1)[column:][: len(out)]
                out[: len(values)] = values
                start, out = start + len(values), out[len(values) :]

        return read


class TuckerFactor(LazyTensor):
    """A convolution's core, [rank, rank, *kernel], joined with the factor of its inputs."""

    def __init__(self, core: LazyTensor, inputs: LazyTensor) -> None:
        shape = (core.shape[0], inputs.shape[1], *core.shape[2:])
        super().__init__(shape, DType.float32, [core, inputs])

    @property
    def origin(self) -> str:
        return f"{self.inputs[0].origin}, or the factor that goes with it,"

    def open(self) -> Reader:
        core, inputs = self.inputs
        read_core, width = core.open(), as_matrix(self.shape)[1]
        rank = inputs.shape[0]
        by_input = _read_rows(inputs, inputs.open(), 0, rank).T

        def read(start: int, out: Array) -> None:
            while len(out):
                row, column = divmod(start, width)
                kernels = _read_rows(core, read_core, row, 1).reshape(rank, -1)
                values = np.einsum("ir,rk->ik", by_input, kernels).reshape(-1)[column:][: len(out)]
                out[: len(values)] = values
                start, out = start + len(values), out[len(values) :]

        return read


def _read_rows(tensor: LazyTensor, read: Reader, first: int, count: int) -> Array:
    width = as_matrix(tensor.shape)[1]
    stored = np.empty(count * width, tensor.dtype.storage)
    read(first * width, stored)
    return np.asarray(decode(stored, tensor.dtype), np.float32).reshape(count, width)
