"""Tensors of short codes with a scale for each block, decoded to float32 as they are read."""

from __future__ import annotations

import threading
from collections.abc import Callable

import numpy as np

from weightsmith.weights.tensor.dtypes import Array, DType, decode
from weightsmith.weights.tensor.lazy import LazyTensor, Reader, Shape

GROUP = 32  # the MXFP4 numbers that share a scale
BAND_BYTES = 1 << 20  # of codes, that a thread holds of a matrix that it reads turned round

_STEP = 1 << 16  # elements that are decoded at once
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
_BYTES = np.arange(256)
# What a byte stands for, as an MXFP4 scale and as two numbers. The low half comes first.
_POWERS = decode(_BYTES.astype(np.uint8), DType.float8_e8m0fnu)
_E2M1_PAIRS = np.stack([_E2M1[_BYTES & 15], _E2M1[_BYTES >> 4]], axis=1)

Runs = Callable[[int, int], Array]  # gives what lies from a start to a stop


def _bytes_of(tensor: LazyTensor) -> Runs:
    read, size = tensor.open(), tensor.dtype.itemsize

    def run(start: int, stop: int) -> Array:
        first, skipped = divmod(start, size)
        read(first, stored := np.empty(-(-stop // size) - first, tensor.dtype.storage))
        return stored.view(np.uint8)[skipped : skipped + stop - start]

    return run


def _floats_of(tensor: LazyTensor) -> Runs:
    read = tensor.open()

    def run(start: int, stop: int) -> Array:
        read(start, stored := np.empty(stop - start, tensor.dtype.storage))
        return decode(stored, tensor.dtype).astype(np.float32, copy=False)

    return run


def _reader(table: Array, codes: Runs, scales: Runs, block: int, offset: float = 0) -> Reader:
    """`table` has a row for each value of a byte, with the numbers that it stands for."""
    per_byte = table.shape[1]

    def read(start: int, out: Array) -> None:
        for done in range(0, len(out), _STEP):
            part = out[done : done + _STEP]
            low, high = start + done, start + done + len(part)
            numbers = table.take(codes(low // per_byte, -(-high // per_byte)), axis=0).reshape(-1)
            first, last = low // block, -(-high // block)
            edges: Array = np.clip(np.arange(first, last + 1) * block, low, high)
            with np.errstate(over="ignore", invalid="ignore"):  # the engine reports these
                factors = scales(first, last).repeat(np.diff(edges))
                np.multiply(numbers[low % per_byte :][: len(part)], factors, out=part)
                if offset:
                    part += np.float32(offset)

    return read


class _Coded(LazyTensor):
    def __init__(self, shape: Shape, codes: LazyTensor, scales: LazyTensor, *others: LazyTensor):
        super().__init__(shape, DType.float32, [codes, scales, *others])

    @property
    def origin(self) -> str:
        return self.inputs[0].origin


class Blockwise(_Coded):
    """bitsandbytes' `table[code] * scale + offset`. With a table of 16, a byte has two codes."""

    def __init__(
        self,
        shape: Shape,
        codes: LazyTensor,
        table: LazyTensor,
        scales: LazyTensor,
        block: int,
        offset: float = 0,
    ) -> None:
        super().__init__(shape, codes, scales, table)
        self._block, self._offset = block, offset

    def open(self) -> Reader:
        codes, scales, stored_table = self.inputs
        levels = _floats_of(stored_table)(0, stored_table.size)
        table = levels[:, None]
        if len(levels) == 16:  # the high half comes first
            table = np.stack([levels[_BYTES >> 4], levels[_BYTES & 15]], axis=1)
        return _reader(table, _bytes_of(codes), _floats_of(scales), self._block, self._offset)


class Mxfp4(_Coded):
    """Four-bit floats, with a power of two for each `GROUP` of them."""

    def open(self) -> Reader:
        codes, scales = map(_bytes_of, self.inputs)
        return _reader(_E2M1_PAIRS, codes, lambda start, stop: _POWERS[scales(start, stop)], GROUP)


class TurnedMxfp4(_Coded):
    """A stack of MXFP4 matrices, each transposed.

    A row takes one number from every stored row. So each thread keeps the codes of a band of rows.
    """

    def open(self) -> Reader:
        codes, scales = map(_bytes_of, self.inputs)
        _, rows, width = self.shape
        height = GROUP * max(1, 2 * BAND_BYTES // (GROUP * width))
        held = threading.local()

        def band(matrix: int, top: int) -> tuple[Array, Array]:
            if getattr(held, "place", None) != (matrix, top):
                held.place, bottom = None, min(top + height, rows)
                held.band = (
                    _columns(codes, matrix, (width, rows // 2), top // 2, bottom // 2),
                    _columns(scales, matrix, (width, rows // GROUP), top // GROUP, bottom // GROUP),
                )
                held.place = matrix, top
            return held.band[0], held.band[1]

        def read(start: int, out: Array) -> None:
            while len(out):
                line, column = divmod(start, width)
                matrix, row = divmod(line, rows)
                own_codes, own_scales = band(matrix, row - row % height)
                count, row = min(len(out), width - column), row % height
                wanted = slice(column, column + count)
                numbers = _E2M1_PAIRS[:, row % 2].take(own_codes[row // 2, wanted])
                with np.errstate(over="ignore", invalid="ignore"):
                    np.multiply(
                        numbers, _POWERS.take(own_scales[row // GROUP, wanted]), out[:count]
                    )
                start, out = start + count, out[count:]

        return read


def _columns(stored: Runs, matrix: int, shape: tuple[int, int], left: int, right: int) -> Array:
    """Some columns of one in a stack of matrices of bytes, as rows."""
    rows, width = shape
    turned, step = np.empty((right - left, rows), np.uint8), max(1, BAND_BYTES // (4 * width))
    for top in range(0, rows, step):
        bottom = min(top + step, rows)
        lines = stored((matrix * rows + top) * width, (matrix * rows + bottom) * width)
        turned[:, top:bottom] = lines.reshape(-1, width)[:, left:right].T
    return turned
