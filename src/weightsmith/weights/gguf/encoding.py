"""Writing a tensor in one of GGUF's types, piece by piece and on all threads."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from weightsmith.diagnostics.errors import InputError, NonFiniteError
from weightsmith.runtime.fs.files import Handle
from weightsmith.weights.engine.engine import running
from weightsmith.weights.engine.evaluating import write_tensor
from weightsmith.weights.engine.steps import rounded
from weightsmith.weights.engine.sweeps import split
from weightsmith.weights.gguf.blocks import BlockType
from weightsmith.weights.gguf.packing import pack
from weightsmith.weights.io.formats.format import Place
from weightsmith.weights.kernels.grids import Grid, Margins
from weightsmith.weights.tensor.dtypes import Array, DType
from weightsmith.weights.tensor.files import Extent
from weightsmith.weights.tensor.lazy import LazyTensor
from weightsmith.weights.tensor.structure import View

_LARGEST_PIECE = 1 << 18  # elements; more would not stay in the cache
_BYTES_PER_ELEMENT = 32  # of a thread's share; half of that is left to the sweeps that fill a piece
_SECONDS_PER_ELEMENT = 7e-9  # roughly, with the C kernels
_LEAST_IMPORTANCE = 1e-8  # of the largest, so that a column which was never used still counts


def _one_end(first: float, last: float, count: int) -> Margins:
    return tuple((float(margin), 0.0) for margin in np.linspace(first, last, count))


# The margins were tuned on a language model's weights. More of them gain little.
_BOTH_ENDS = tuple((low, high) for low in (-0.6, -0.2, 0.2, 0.6) for high in (-0.6, -0.2, 0.2, 0.6))
GRIDS = {
    BlockType.Q4_0: Grid(32, 1, -8, 7, _one_end(-0.8, 1.6, 7)),
    BlockType.Q5_0: Grid(32, 1, -16, 15, _one_end(-0.8, 1.6, 7)),
    BlockType.Q8_0: Grid(32, 1, -127, 127, _one_end(0, 2, 3)),
    BlockType.Q4_1: Grid(32, 1, 0, 15, _BOTH_ENDS),
    BlockType.Q5_1: Grid(32, 1, 0, 31, _BOTH_ENDS),
    BlockType.Q4_K: Grid(32, 8, 0, 15, _BOTH_ENDS, largest_scale=63),
    BlockType.Q5_K: Grid(32, 8, 0, 31, _BOTH_ENDS, largest_scale=63),
    BlockType.Q6_K: Grid(16, 16, -32, 31, _one_end(-0.4, 6.8, 10), largest_scale=127),
}


@dataclass(frozen=True)
class EncodedPlace(Place):
    """Where a tensor is written as `kind`.

    `importance` says how much an error in each column counts. It has one row, or one for each
    matrix of a stack of experts.
    """

    kind: BlockType
    importance: LazyTensor | None = None

    @property
    def nbytes(self) -> int:
        return self.kind.nbytes(self.tensor.size)

    @property
    def stored_as(self) -> str:
        return str(self.kind)

    @property
    def encoding_seconds(self) -> float:
        return 0.0 if self.kind.dtype else self.tensor.size * _SECONDS_PER_ELEMENT

    def write(self, handle: Handle, wrote: Callable[[int], None]) -> None:
        into = Extent(handle, self.offset, self.kind.block_bytes)
        if self.kind.dtype:
            write_tensor(_converted(self.tensor, self.kind.dtype), into, wrote)
        elif self.tensor.size:
            self._quantise(into, wrote)

    def _quantise(self, into: Extent, wrote: Callable[[int], None]) -> None:
        kind, grid = self.kind, GRIDS[self.kind]
        assert self.tensor.shape[-1] % kind.block == 0, "rows must be whole blocks"
        weights_of = self._error_weights()

        def encode(blocks: range) -> None:
            with engine.borrow([4 * len(blocks) * kind.block]) as (memory,):
                values = memory.view(np.float32)
                read(blocks.start * kind.block, values)
                self._check_range(values, grid)
                values = values.reshape(-1, kind.block)
                data = pack(kind, engine.backend.fit_grid(grid, values, weights_of(blocks)))
            into.write(blocks.start, data)
            wrote(data.nbytes)

        with running() as engine:
            read = _converted(self.tensor, DType.float32).open()
            piece = min(_LARGEST_PIECE, engine.share // _BYTES_PER_ELEMENT) // kind.block
            engine.workers.map(encode, split(range(self.tensor.size // kind.block), piece))

    def _error_weights(self) -> Callable[[range], Array | None]:
        """A function that gives the importance of each element of some blocks."""
        if self.importance is None:
            return lambda blocks: None
        width, block = self.tensor.shape[-1], self.kind.block
        rows = self.importance.numpy().reshape(-1, width)
        # Only their ratios matter, and at this size no sum overflows.
        rows /= np.maximum(rows.max(axis=1, keepdims=True), np.finfo(np.float32).tiny)
        table = np.maximum(rows, _LEAST_IMPORTANCE).reshape(-1, block)
        per_row, per_matrix = width // block, self.tensor.size // len(rows) // block

        def weights_of(blocks: range) -> Array:
            numbers = np.arange(blocks.start, blocks.stop)
            return table.take(numbers // per_matrix * per_row + numbers % per_row, axis=0)

        return weights_of

    def _check_range(self, values: Array, grid: Grid) -> None:
        largest = np.maximum(values.max(), -values.min())
        if not np.isfinite(largest):
            raise NonFiniteError(
                f"It holds a NaN or an infinity, which {self.kind} cannot store. Mend the model, "
                "or write it as F32 or BF16."
            )
        if largest > grid.reach:
            raise InputError(
                f"It holds a value of size {largest:.3g}, but the 16-bit scales of {self.kind} "
                f"reach only {grid.reach:.3g}. Check the weights, or write them as F32 or BF16."
            )


def _converted(tensor: LazyTensor, dtype: DType) -> LazyTensor:
    """The tensor's values, as it would store them, in another type.

    The view has a computed tensor rounded to its own type first. So merging straight to GGUF
    gives the same weights as saving the merge and converting that.
    """
    if tensor.dtype is dtype:
        return tensor
    return rounded(View(tensor, tensor.shape), dtype)
