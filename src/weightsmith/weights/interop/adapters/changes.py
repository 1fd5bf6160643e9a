"""What an adapter adds to one weight, whichever dialect it came in."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

from weightsmith.weights.engine.steps import unrounded
from weightsmith.weights.interop.adapters.factors import (
    KroneckerProduct,
    Transposed,
    Zeros,
    reshaped,
    rows_of,
    scaled,
    stacked,
)
from weightsmith.weights.interop.adapters.product import Product
from weightsmith.weights.tensor.lazy import LazyTensor, Shape


@dataclass(frozen=True, kw_only=True)
class Change(ABC):
    """The weight becomes `weight + scale * delta()`, and its bias `bias + scale * self.bias`."""

    kind: ClassVar[str]  # for messages

    scale: float = 1.0
    bias: LazyTensor | None = None
    # DoRA then gives the weights of each output, or of each input, these lengths.
    magnitude: LazyTensor | None = None
    magnitude_by_input: bool = False
    is_embedding: bool = False  # whether the weight is the transpose, [in, out]

    @property
    @abstractmethod
    def shape(self) -> Shape:
        """[out, in, *kernel]. A kernel may be flattened into the inputs."""

    @abstractmethod
    def delta(self) -> LazyTensor: ...

    def outputs(self, rows: range) -> Change:
        """The change to some outputs, where a base stores a fused layer as several."""
        part = self._with_outputs(rows)
        return replace(
            part,
            scale=self.scale,
            bias=self.bias and rows_of(self.bias, rows),
            magnitude=self.magnitude and rows_of(self.magnitude, rows),
        )

    def _with_outputs(self, rows: range) -> Change:
        return FullChange(rows_of(self.delta(), rows))


@dataclass(frozen=True)
class LoraChange(Change):
    """LoRA: `b @ a`."""

    kind = "LoRA"

    a: LazyTensor  # [rank, in, *kernel]
    b: LazyTensor  # [out, rank]

    @property
    def rank(self) -> int:
        return self.a.shape[0]

    @property
    def shape(self) -> Shape:
        return (self.b.shape[0], *self.a.shape[1:])

    def delta(self) -> LazyTensor:
        return Product(self.b, self.a, self.shape, transposed=False)

    def with_scale(self, scale: float) -> LoraChange:
        """The same change with another scale, for which `b` makes up."""
        if scale == self.scale:
            return self
        factor = self.scale / scale
        bias = self.bias and scaled(self.bias, factor)
        return replace(self, b=scaled(self.b, factor), bias=bias, scale=scale)

    def padded(self, rank: int) -> LoraChange:
        """The same change with a higher rank, for dialects that have only one."""
        if rank == self.rank:
            return self

        def pad(factor: LazyTensor) -> LazyTensor:
            row = factor.shape[1:]
            return stacked([factor, Zeros((rank - self.rank, *row), factor.dtype)], (rank, *row))

        return replace(self, a=pad(self.a), b=Transposed(pad(Transposed(self.b))))

    def transposed(self) -> LoraChange:
        """The factors of the transposed matrix."""
        by_input = self.magnitude is not None and not self.magnitude_by_input
        return replace(
            self, a=Transposed(self.b), b=Transposed(self.a), magnitude_by_input=by_input
        )

    def as_embedding(self, is_embedding: bool) -> LoraChange:
        """The same change, where a dialect takes an embedding's inputs for its outputs."""
        if is_embedding == self.is_embedding:
            return self
        return replace(self.transposed(), is_embedding=is_embedding)

    def _with_outputs(self, rows: range) -> Change:
        return LoraChange(self.a, rows_of(self.b, rows))


@dataclass(frozen=True)
class Hadamard(Change):
    """LoHa: the elementwise product of two matrices of low rank."""

    kind = "LoHa"

    first: LoraChange
    second: LoraChange
    parts: Mapping[str, LazyTensor] = field(default_factory=dict)  # as LyCORIS stores them

    @property
    def shape(self) -> Shape:
        return self.first.shape

    def delta(self) -> LazyTensor:
        return self.first.delta() * self.second.delta()


@dataclass(frozen=True)
class Kronecker(Change):
    """LoKr: the Kronecker product of two matrices, each of which may be of low rank."""

    kind = "LoKr"

    outer: LazyTensor
    inner: LazyTensor
    parts: Mapping[str, LazyTensor] = field(default_factory=dict)  # as LyCORIS stores them

    @property
    def shape(self) -> Shape:
        (rows, columns), (height, width, *kernel) = self.outer.shape, self.inner.shape
        return (rows * height, columns * width, *kernel)

    def delta(self) -> LazyTensor:
        return KroneckerProduct(self.outer, self.inner, self.shape)


@dataclass(frozen=True)
class FullChange(Change):
    """A change that is stored in full, as LyCORIS does for norms."""

    kind = "a full difference"

    values: LazyTensor

    @property
    def shape(self) -> Shape:
        return self.values.shape

    def delta(self) -> LazyTensor:
        return unrounded(self.values)


@dataclass(frozen=True)
class TokenRows:
    """Trained rows that replace those of some tokens in an embedding or a head."""

    indices: tuple[int, ...]
    rows: LazyTensor


def stored_b(change: LoraChange) -> LazyTensor:
    """`b` as files hold it: for a convolution it is a kernel of size one."""
    return reshaped(change.b, (*change.b.shape, *[1] * (change.a.ndim - 2)))
