"""The lazy tensor: a shape, a type, and a way to produce any run of elements."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from weightsmith.weights.dtypes import Array, DType, decode

if TYPE_CHECKING:
    import torch

Shape = tuple[int, ...]

# `read(start, out)` fills the flat, contiguous array `out`, of the tensor's storage type, with the
# elements from `start` on in row-major order. Several threads call it at once.
Reader = Callable[[int, Array], None]


class LazyTensor(ABC):
    """A tensor that is read or computed only when its values are asked for.

    Two names that map to one `LazyTensor` object are tied.
    """

    def __init__(self, shape: Shape, dtype: DType) -> None:
        self.shape = shape
        self.dtype = dtype
        self.size = math.prod(shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def origin(self) -> str:
        """Where the values come from, for messages."""
        return "a computed tensor"

    @abstractmethod
    def open(self) -> Reader:
        """Do whatever must come before reading. What that holds goes when the reader does."""

    def numpy(self) -> Array:
        """The values as a new array. bfloat16 and FP8, which NumPy lacks, become float32."""
        from weightsmith.weights.sweeps import materialize

        return decode(materialize(self), self.dtype).reshape(self.shape)

    def torch(self, device: str | torch.device | None = None) -> torch.Tensor:
        """The values as a new torch tensor of the same type."""
        from weightsmith.weights.live import to_torch

        return to_torch(self, device)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        values = self.numpy()
        return values if dtype is None else values.astype(dtype, copy=False)

    def __repr__(self) -> str:
        return f"<lazy {self.dtype} tensor of shape {list(self.shape)}>"
