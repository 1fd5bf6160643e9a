"""A tensor from the rectangular chunks that ranks hold of it."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from weightsmith.diagnostics.errors import InputError
from weightsmith.weights.comparing import look_equal
from weightsmith.weights.tensor.arrays import Box, boxes
from weightsmith.weights.tensor.dtypes import Array
from weightsmith.weights.tensor.files import Folder
from weightsmith.weights.tensor.lazy import LazyTensor, Reader, Shape

COPY_AGAIN = "Copy the whole checkpoint again, with the files of every rank and node."
_OPEN_CHUNKS = 32  # of one tensor; a thousand ranks would use up the file descriptors
# Each rank keeps these from its own batches. The first rank's are taken, as DDP takes them.
_OWN_TO_A_RANK = ("running_mean", "running_var", "num_batches_tracked")


class Chunk(NamedTuple):
    offsets: Shape  # of its first element, in the whole tensor
    tensor: LazyTensor


def require_ranks(folder: Folder, found: Collection[int], count: int, pattern: str) -> None:
    """`pattern` is the name of a rank's file, with `{}` for its number."""
    absent = next(rank for rank in range(len(found) + 1) if rank not in found)
    if absent < count:
        raise InputError(
            f"{folder.label} lacks {pattern.format(absent)}, the file of rank {absent} of "
            f"{count}. {COPY_AGAIN}"
        )
    if len(found) > count:
        raise InputError(
            f"{folder.label} was saved by {count} ranks, but also holds "
            f"{pattern.format(max(found))}. Move away what an earlier run has left there."
        )


def joined(what: str, shape: Shape, chunks: Sequence[Chunk]) -> LazyTensor:
    """The chunks must cover it exactly once, but for copies. `what` names it in messages."""
    if not chunks:
        raise InputError(f"No rank holds any of {what}. {COPY_AGAIN}")
    dtype = chunks[0].tensor.dtype
    for offsets, tensor in chunks:
        if tensor.size and (tensor.dtype is not dtype or not _is_within(offsets, tensor, shape)):
            raise InputError(
                f"{tensor.origin} is {tensor.dtype} {list(tensor.shape)} at {list(offsets)}, which "
                f"does not fit a whole of {dtype} {list(shape)}. {COPY_AGAIN}"
            )
    distinct = _without_copies(chunk for chunk in chunks if chunk.tensor.size)
    if len(distinct) == 1 and distinct[0].tensor.shape == shape:
        return distinct[0].tensor
    whole = _Joined(what, shape, chunks[0].tensor, distinct)
    whole.refuse_overlaps()
    held = sum(chunk.tensor.size for chunk in distinct)
    if held != whole.size:
        raise InputError(
            f"The chunks of {what} leave a gap: they hold {held:,} of its {whole.size:,} elements. "
            f"{COPY_AGAIN}"
        )
    return whole


def _is_within(offsets: Shape, tensor: LazyTensor, shape: Shape) -> bool:
    if not len(offsets) == tensor.ndim == len(shape):
        return False
    return all(a + n <= end for a, n, end in zip(offsets, tensor.shape, shape, strict=True))


def _without_copies(chunks: Iterable[Chunk]) -> list[Chunk]:
    """Replicas must look alike. Any that do not are shards whose places were not recorded."""
    first: dict[tuple[Shape, Shape], Chunk] = {}
    for chunk in chunks:
        kept = first.setdefault((chunk.offsets, chunk.tensor.shape), chunk).tensor
        if kept is chunk.tensor or any(word in kept.origin for word in _OWN_TO_A_RANK):
            continue
        if not look_equal(kept, chunk.tensor):
            raise InputError(
                f"{kept.origin} and {chunk.tensor.origin} claim the same place in one tensor, but "
                "differ. Either the files are from different steps, or the ranks saved their "
                "parts as plain tensors. Save a sharded or a full state dict."
            )
    return list(first.values())


class _Joined(LazyTensor):
    def __init__(self, what: str, shape: Shape, like: LazyTensor, chunks: list[Chunk]) -> None:
        super().__init__(shape, like.dtype, [chunk.tensor for chunk in chunks])
        self._what = what
        table = len(chunks), len(shape)
        self._starts = np.array([chunk.offsets for chunk in chunks], np.int64).reshape(table)
        sizes = np.array([chunk.tensor.shape for chunk in chunks], np.int64).reshape(table)
        self._stops = self._starts + sizes

    @property
    def origin(self) -> str:
        return self._what

    def refuse_overlaps(self) -> None:
        for index, chunk in enumerate(self.inputs):
            for other in self._meeting(self._starts[index], self._stops[index]):
                if other != index:
                    raise InputError(
                        f"Two chunks overlap: {chunk.origin} and {self.inputs[other].origin}. "
                        f"{COPY_AGAIN}"
                    )

    def _meeting(self, starts: Array, stops: Array) -> list[int]:
        """The numbers of the chunks that have elements in a box."""
        meets = ((self._starts < stops) & (starts < self._stops)).all(axis=1)
        return list(map(int, np.flatnonzero(meets)))

    def open(self) -> Reader:
        @lru_cache(maxsize=_OPEN_CHUNKS)
        def reader(index: int) -> Reader:
            return self.inputs[index].open()

        def fill(box: Box, out: Array) -> None:
            starts = np.array([side.start for side in box])
            stops = np.array([side.stop for side in box])
            out = out.reshape(stops - starts)
            for index in self._meeting(starts, stops):
                low = np.maximum(starts, self._starts[index])
                high = np.minimum(stops, self._stops[index])
                part = out[tuple(map(slice, low - starts, high - starts))]
                # A box has single indices, then a range, then whole axes. So what it shares with
                # a chunk is one run of that chunk's elements.
                first = np.ravel_multi_index(low - self._starts[index], self.inputs[index].shape)
                if part.flags.c_contiguous:
                    reader(index)(int(first), part.reshape(-1))
                else:
                    reader(index)(int(first), run := np.empty(part.size, out.dtype))
                    part[...] = run.reshape(part.shape)

        def read(start: int, out: Array) -> None:
            for box in boxes(self.shape, start, start + len(out)):
                count = math.prod(side.stop - side.start for side in box)
                fill(box, out[:count])
                out = out[count:]

        return read
