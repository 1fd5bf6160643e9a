"""Computing a tensor once into a temporary file, for those who read it many times."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial

from weightsmith.errors import OutputError
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.expressions import Deferred, Expression
from weightsmith.weights.files import Extent, Handle
from weightsmith.weights.sweeps import write_tensor
from weightsmith.weights.tensor import LazyTensor, Reader


class _Spill(LazyTensor):
    """The file has no name, so it goes with this object, or with the process."""

    def __init__(self, tensor: LazyTensor) -> None:
        import tempfile

        super().__init__(tensor.shape, tensor.dtype)
        try:
            with tempfile.TemporaryFile() as file:
                handle = Handle(os.dup(file.fileno()), "a temporary file")
            self._extent = Extent(handle, 0, tensor.dtype.itemsize)
            write_tensor(tensor, self._extent, lambda count: None)
        except OSError as error:
            raise OutputError(
                f"Cannot write a temporary file for an earlier stage: {error.strerror}. Set TMPDIR "
                "to a folder with room for a few of the model's largest tensors."
            ) from error

    def open(self) -> Reader:
        return self._extent


def spilled(checkpoint: Checkpoint) -> Checkpoint:
    """The same values. Each is stored while a tensor that is made from it is being worked on."""
    stored: dict[LazyTensor, LazyTensor] = {
        x: Deferred(x.shape, x.dtype, [x], partial(_Spill, x))
        for x in checkpoint.values()
        if isinstance(x, Expression)
    }
    return replace(checkpoint, tensors={name: stored.get(x, x) for name, x in checkpoint.items()})
