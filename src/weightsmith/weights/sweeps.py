"""A sweep reads its inputs once, block by block, and runs one program on each block."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from weightsmith.errors import NonFiniteError
from weightsmith.weights.dtypes import RESULT_TYPES, Array, decode
from weightsmith.weights.engine import current_engine, running
from weightsmith.weights.expressions import Sink, store, translate
from weightsmith.weights.kernels.backend import named_backend
from weightsmith.weights.kernels.program import FORMATS, TOTALS_PER_BUFFER, Memory, Op
from weightsmith.weights.tensor import LazyTensor, Reader

# A piece is what one thread takes at a time. Its sums are kept apart and added in order, so its
# size must depend on nothing but the tensor.
GRAINS_PER_PIECE = 128
_FLOAT64 = np.dtype(np.float64)


class Block(NamedTuple):
    """The outcome for one block. Its arrays are used again for the next."""

    start: int
    size: int
    buffers: Sequence[Array]  # one for each sink
    totals: Array  # a row for each sink, summed over the blocks so far


class Sweep:
    """Feeds sinks whose operands all have one size. `row` asks for blocks of whole rows."""

    def __init__(self, sinks: Sequence[Sink], row: int = 1) -> None:
        self._engine = engine = current_engine()
        self._sinks = sinks
        self.size = sinks[0].operands[0].size
        self.program, self._sources = program, sources = translate(sinks, row)
        self._readers = [source.open() for source in sources]
        backend = named_backend("numpy") if program.real.itemsize == 8 else engine.backend
        self._bind = backend.compile(program)
        self._scratch_bytes = backend.scratch_bytes(program)

        grain_bytes = max(1, sum(self._buffer_bytes(program.grain)))
        # A source may run a sweep of its own, in the same thread's share.
        block_bytes = min(engine.settings.block_bytes, engine.share // 3)
        grains = min(max(1, block_bytes // grain_bytes), GRAINS_PER_PIECE)
        self.block_size = program.grain << (grains.bit_length() - 1)
        purpose = f"Working on rows of {program.row:,} elements from {len(sources)} tensors"
        engine.require(grain_bytes + self._scratch_bytes, purpose)

    @property
    def pieces(self) -> list[range]:
        return split(range(self.size), self.program.grain * GRAINS_PER_PIECE)

    def blocks(self, span: range) -> Iterator[Block]:
        """Run on a span of whole rows."""
        with self._workspace(min(self.block_size, len(span))) as run:
            for part in split(span, self.block_size):
                yield run([part])

    def scattered(self, spans: Sequence[range]) -> Iterator[Block]:
        """Run on short spans as if they were adjacent. Positions are off, so it only estimates."""
        together = max(1, self.block_size // len(spans[0]))
        with self._workspace(together * len(spans[0])) as run:
            for first in range(0, len(spans), together):
                yield run(spans[first : first + together])

    def _layout(self, count: int) -> list[tuple[np.dtype[np.generic], int]]:
        """The type and length of each buffer, for blocks of `count` elements."""
        row = self.program.row
        layout: list[tuple[np.dtype[np.generic], int]] = []
        for sink in self._sinks:
            if sink.op is Op.STORE:
                layout.append((FORMATS[int(sink.numbers[0])].storage, count))
            elif sink.op is Op.TALLY:
                layout.append((self.program.real.storage, count + 16))
            elif sink.op is Op.ROW_DOT or sink.op is Op.ROW_DIVERGENCE:
                layout.append((_FLOAT64, count // row))
            else:
                layout.append((_FLOAT64, row if sink.op is Op.COLUMN_DOT else 0))
        return layout + [(source.dtype.storage, count) for source in self._sources]

    def _buffer_bytes(self, count: int) -> list[int]:
        return [dtype.itemsize * length for dtype, length in self._layout(count)]

    @contextmanager
    def _workspace(self, count: int) -> Iterator[Callable[[Iterable[range]], Block]]:
        layout, sinks = self._layout(count), len(self._sinks)
        sizes = [dtype.itemsize * length for dtype, length in layout]
        with self._engine.borrow([self._scratch_bytes, *sizes]) as (scratch, *parts):
            buffers = [part.view(dtype) for part, (dtype, _) in zip(parts, layout, strict=True)]
            for sink, buffer in zip(self._sinks, buffers, strict=False):
                if sink.op is Op.COLUMN_DOT:
                    buffer[:] = 0
            totals = np.zeros((sinks, TOTALS_PER_BUFFER))
            kernel = self._bind(Memory(buffers, totals, scratch))
            inputs = list(zip(self._readers, buffers[sinks:], strict=True))

            def run(spans: Iterable[range]) -> Block:
                size = 0
                for span in spans:
                    for read, buffer in inputs:
                        read(span.start, buffer[size : size + len(span)])
                    start, size = span.start - size, size + len(span)
                if (fault := kernel(start, size)) >= 0:
                    raise NonFiniteError(self._explain(fault, buffers, size))
                return Block(start, size, buffers, totals)

            yield run

    def _explain(self, fault: int, buffers: Sequence[Array], size: int) -> str:
        step = self.program.instructions[fault]
        dtype = FORMATS[int(step.numbers[0])]
        if step.op is Op.LOAD:
            values = decode(buffers[step.operands[0]][:size], dtype)
            source = self._sources[step.operands[0] - len(self._sinks)]
            found = "a NaN" if np.isnan(values).any() else "an infinity"
            return f"{source.origin} holds {found}. Mend that model or leave it out."
        if dtype.name == "float16":
            return (
                "The result is too large for float16, which ends at 65,504, or is undefined. "
                "Use bfloat16 or float32, or smaller weights."
            )
        return (
            f"The inputs are finite, but the result overflows {dtype} or is undefined. "
            "Check the weights and the other coefficients."
        )


def split(span: range, step: int) -> list[range]:
    return [range(start, min(start + step, span.stop)) for start in span[::step]]


def evaluating_reader(tensor: LazyTensor) -> Reader:
    """Read a computed tensor by sweeping over the rows that are asked for."""
    sweep = Sweep([store(tensor, tensor.dtype)])
    row = sweep.program.row

    def read(start: int, out: Array) -> None:
        stop = start + len(out)
        for block in sweep.blocks(range(start - start % row, stop + -stop % row)):
            low, high = max(start, block.start), min(stop, block.start + block.size)
            out[low - start : high - start] = block.buffers[0][
                low - block.start : high - block.start
            ]

    return read


def stream(tensor: LazyTensor, consume: Callable[[int, Array], None]) -> None:
    """Pass all of a tensor's stored elements to `consume(start, block)`, from several threads.

    Floating-point values are checked on the way, even if they are only copied.
    """
    if not tensor.size:
        return
    with running() as engine:
        if tensor.dtype in RESULT_TYPES:
            sweep = Sweep([store(tensor, tensor.dtype)])

            def compute(piece: range) -> None:
                for block in sweep.blocks(piece):
                    consume(block.start, block.buffers[0][: block.size])

            engine.workers.map(compute, sweep.pieces)
            return
        read, itemsize = tensor.open(), tensor.dtype.itemsize

        def copy(span: range) -> None:
            with engine.borrow([len(span) * itemsize]) as (memory,):
                read(span.start, memory.view(tensor.dtype.storage))
                consume(span.start, memory.view(tensor.dtype.storage))

        engine.workers.map(copy, split(range(tensor.size), (1 << 20) // itemsize))


def materialize(tensor: LazyTensor, out: Array | None = None) -> Array:
    """All of a tensor's stored elements, in a flat array."""
    whole = np.empty(tensor.size, tensor.dtype.storage) if out is None else out

    def keep(start: int, block: Array) -> None:
        whole[start : start + len(block)] = block

    stream(tensor, keep)
    return whole
