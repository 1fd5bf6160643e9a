"""Turning transformers' tensors into those of a slot, and back. Nothing is read yet."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from weightsmith.weights.engine.steps import rounded, unrounded
from weightsmith.weights.gguf.slots import GATE, TensorSlot
from weightsmith.weights.tensor.dtypes import Array, promote
from weightsmith.weights.tensor.lazy import LazyTensor, Reader
from weightsmith.weights.tensor.structure import Concatenated, GatheredRows, View

_PIECE = 1 << 18  # elements; it bounds the copies that reordering makes


class ExpertStack(Concatenated):
    """Tensors of one shape, along a new first axis. A writer may take them one at a time."""

    def __init__(self, parts: Sequence[LazyTensor]) -> None:
        dtype = promote(part.dtype for part in parts)
        super().__init__([rounded(part, dtype) for part in parts])
        self.shape = (len(parts), *parts[0].shape)


class Interleaved(LazyTensor):
    """Each head's rows in the order 0, n/2, 1, n/2 + 1 and so on; or with `undo`, from that order.

    Unlike `GatheredRows` it reads many rows at once, as each read may run a merge.
    """

    def __init__(self, whole: LazyTensor, head_dim: int, undo: bool = False) -> None:
        super().__init__(whole.shape, whole.dtype, [whole])
        order = np.arange(head_dim).reshape(2, -1).T.ravel()
        self._order = np.argsort(order) if undo else order

    @property
    def origin(self) -> str:
        return self.inputs[0].origin

    def open(self) -> Reader:
        read_whole, width = self.inputs[0].open(), math.prod(self.shape[1:])

        def read(start: int, out: Array) -> None:
            rows = np.arange(start // width, -(-(start + len(out)) // width))
            within = rows % len(self._order)
            sources = rows - within + self._order[within]
            gathered = np.empty((len(rows), width), out.dtype)
            # Rows that lie close together are read in one run, with any between them.
            places = np.argsort(sources)
            for run in np.split(places, np.flatnonzero(np.diff(sources[places]) > 2) + 1):
                first, last = int(sources[run[0]]), int(sources[run[-1]])
                block = np.empty((last + 1 - first, width), out.dtype)
                read_whole(first * width, block.reshape(-1))
                gathered[run] = block[sources[run] - first]
            out[:] = gathered.reshape(-1)[start % width :][: len(out)]

        def read_in_pieces(start: int, out: Array) -> None:
            for done in range(0, len(out), _PIECE):
                read(start + done, out[done : done + _PIECE])

        return read_in_pieces


def arranged(slot: TensorSlot, sources: Sequence[LazyTensor]) -> LazyTensor:
    """Only rows are moved, so this holds for LoRA's factor B as it does for the weight."""
    if slot.is_stack:
        return ExpertStack(sources)
    (tensor,) = sources
    if slot.half is not None:
        *experts, rows, columns = tensor.shape
        halves = np.arange(math.prod(experts)) * 2 + slot.half
        half = GatheredRows(tensor, halves, (rows // 2, columns))
        return View(half, (*experts, rows // 2, columns))
    if slot.head_dim:
        tensor = Interleaved(tensor, slot.head_dim)
    if slot.shift:
        tensor = widened(tensor) + slot.shift
    if slot.scale != 1:
        tensor = widened(tensor) * slot.scale
    return tensor


def restored(
    slots: Sequence[TensorSlot], tensors: Mapping[str, LazyTensor]
) -> dict[str, LazyTensor]:
    """The inverse of `arranged`: from tensors by their slots' names to transformers' names."""
    sources: dict[str, LazyTensor] = {}
    for slot in slots:
        tensor = tensors[slot.name]
        if slot.scale != 1:
            tensor = widened(tensor) / slot.scale
        if slot.shift:
            tensor = widened(tensor) - slot.shift
        if slot.head_dim:
            tensor = Interleaved(tensor, slot.head_dim, undo=True)
        if slot.is_stack:
            sources |= zip(slot.sources, matrices(tensor), strict=True)
        elif slot.half in (None, GATE):
            sources[slot.source] = tensor
        else:
            sources[slot.source] = _joined(sources[slot.source], tensor)
    return sources


def widened(tensor: LazyTensor) -> LazyTensor:
    """The values that saving it would store, in a type that can take further arithmetic."""
    return unrounded(rounded(tensor, tensor.dtype))


def matrices(tensor: LazyTensor) -> list[LazyTensor]:
    """Each expert's matrix; or if the tensor is a matrix, just that."""
    shape = tensor.shape[-2:]
    return [View(tensor, shape, start) for start in range(0, tensor.size, math.prod(shape))]


def _joined(gate: LazyTensor, up: LazyTensor) -> LazyTensor:
    *experts, rows, columns = gate.shape
    pairs = zip(matrices(gate), matrices(up), strict=True)
    return View(
        ExpertStack([half for pair in pairs for half in pair]), (*experts, 2 * rows, columns)
    )
