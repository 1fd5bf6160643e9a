"""The same numbers in a type that the kernels compute on, and back."""

from __future__ import annotations

import numpy as np

from weightsmith.weights.tensor.dtypes import Array, DType, decode
from weightsmith.weights.tensor.lazy import LazyTensor, Reader


class _Recoded(LazyTensor):
    @property
    def origin(self) -> str:
        return self.inputs[0].origin


class Widened(_Recoded):
    """Narrow floats in float32, which holds them exactly."""

    def __init__(self, narrow: LazyTensor) -> None:
        super().__init__(narrow.shape, DType.float32, [narrow])

    def open(self) -> Reader:
        read_narrow, dtype = self.inputs[0].open(), self.inputs[0].dtype

        def read(start: int, out: Array) -> None:
            read_narrow(start, stored := np.empty(len(out), dtype.storage))
            out[:] = decode(stored, dtype)

        return read


class RealPairs(_Recoded):
    """Complex numbers as their real and imaginary parts, along a new last axis."""

    def __init__(self, numbers: LazyTensor) -> None:
        super().__init__((*numbers.shape, 2), DType.float32, [numbers])

    def open(self) -> Reader:
        read_numbers = self.inputs[0].open()

        def read(start: int, out: Array) -> None:
            first, skipped = divmod(start, 2)
            read_numbers(first, numbers := np.empty((skipped + len(out) + 1) // 2, np.complex64))
            out[:] = numbers.view(np.float32)[skipped : skipped + len(out)]

        return read


class ComplexNumbers(_Recoded):
    """The inverse of `RealPairs`, for pairs in float32."""

    def __init__(self, pairs: LazyTensor) -> None:
        super().__init__(pairs.shape[:-1], DType.complex64, [pairs])

    def open(self) -> Reader:
        read_pairs = self.inputs[0].open()
        return lambda start, out: read_pairs(2 * start, out.view(np.float32))
