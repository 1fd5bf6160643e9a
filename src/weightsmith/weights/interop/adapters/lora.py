"""The maths of one adapted tensor: adding a change, DoRA's rescaling, and replacing rows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from weightsmith.diagnostics.errors import InputError
from weightsmith.weights.engine.expressions import Deferred
from weightsmith.weights.engine.statistics import column_grams, row_grams
from weightsmith.weights.engine.steps import typed, unrounded, weighted_sum
from weightsmith.weights.interop.adapters.changes import Change, LoraChange, TokenRows
from weightsmith.weights.interop.adapters.factors import Transposed, as_matrix, reshaped, stacked
from weightsmith.weights.interop.adapters.product import Product
from weightsmith.weights.tensor.lazy import LazyTensor, Shape
from weightsmith.weights.tensor.structure import GatheredRows, View, per_column, per_row

_OTHER_BASE = "Use the base that the adapter was trained on."


class Slot(NamedTuple):
    """A module's weight within a fused tensor of the base, from the element `start` on."""

    name: str
    start: int
    shape: Shape
    is_transposed: bool = False


class LowRankWeight(Deferred):
    """`old + scale * b @ a`, which tells its parts, so that a live model can keep them apart."""

    def __init__(
        self, old: LazyTensor, a: LazyTensor, b: LazyTensor, scale: float, is_transposed: bool
    ) -> None:
        total = weighted_sum([old, Product(b, a, old.shape, is_transposed)], [1, scale])
        super().__init__(old.shape, old.dtype, [total], lambda: total)
        self.old, self.a, self.b, self.scale, self.is_transposed = old, a, b, scale, is_transposed


def adapted_weight(weight: LazyTensor, change: Change, module: str, conv1d: bool) -> LazyTensor:
    """`conv1d` says whether a square weight is stored as [in, out]. Others show it by shape."""
    shape = change.shape
    if change.is_embedding or len(shape) != 2 or weight.ndim != 2:
        transposed = change.is_embedding
    elif shape[0] == shape[1]:
        transposed = conv1d
    else:
        transposed = weight.shape != shape
    if not weight.size or not _fits(shape[::-1] if transposed else shape, weight.shape):
        raise InputError(
            f"The factors of {module} make a weight of shape {list(shape)}, but the base's is "
            f"{list(weight.shape)}. {_OTHER_BASE}"
        )
    adapted: LazyTensor
    if isinstance(change, LoraChange):
        adapted = LowRankWeight(weight, change.a, change.b, change.scale, transposed)
        (total,) = adapted.inputs
    else:
        delta = Transposed(change.delta()) if transposed else change.delta()
        total = weighted_sum([weight, reshaped(delta, weight.shape)], [1, change.scale])
        adapted = Deferred(weight.shape, weight.dtype, [total], lambda: total)
    magnitude = change.magnitude
    if magnitude is None:
        return adapted
    by_column = transposed != change.magnitude_by_input
    needed = weight.shape[by_column] if weight.ndim > 1 else 0
    if magnitude.size != needed:
        raise InputError(f"{magnitude.origin} has {magnitude.size} elements, and needs {needed}.")
    return Deferred(
        weight.shape,
        weight.dtype,
        [total, magnitude],
        lambda: _with_lengths(total, magnitude, by_column),
    )


def _fits(change: Shape, weight: Shape) -> bool:
    """A kernel may be flattened, and one library's 1x1 convolution is another's linear layer."""
    if min(len(change), len(weight)) == 2:
        return as_matrix(change) == as_matrix(weight)
    return change == weight


def adapted_in_parts(
    tensor: LazyTensor, slots: Mapping[str, Slot], changes: Mapping[str, Change]
) -> LazyTensor:
    """A fused tensor, some of whose parts change. `slots` and `changes` go by module."""
    exact, parts, position = unrounded(tensor), list[LazyTensor](), 0
    for module, slot in sorted(slots.items(), key=lambda item: item[1].start):
        change = changes[module]
        if slot.start < position:
            raise InputError(f"It changes a part of {slot.name} twice, once as {module}.")
        if change.bias is not None or change.magnitude_by_input:
            raise InputError(
                f"{module} is a part of the base's {slot.name}, where its bias or its DoRA scale "
                "cannot be applied. Use a base in the layout that the adapter was trained on."
            )
        old = View(exact, slot.shape, slot.start)
        parts.append(View(exact, (slot.start - position,), position))
        parts.append(adapted_weight(old, change, module, slot.is_transposed))
        position = slot.start + old.size
    parts.append(View(exact, (tensor.size - position,), position))
    return typed(stacked(parts, tensor.shape), tensor.dtype)


def adapted_bias(bias: LazyTensor | None, change: LazyTensor, scale: float) -> LazyTensor:
    if bias is None or bias.shape != change.shape:
        raise InputError(
            f"The base has no bias to add {change.origin} to, so lora_bias cannot be merged."
        )
    total = weighted_sum([bias, change], [1, scale])
    return Deferred(bias.shape, bias.dtype, [total], lambda: total)


def with_token_rows(table: LazyTensor, trained: TokenRows, name: str) -> LazyTensor:
    if table.ndim != 2 or trained.rows.shape[1] != table.shape[1]:
        raise InputError(f"{trained.rows.origin} does not hold rows of {name}. {_OTHER_BASE}")
    count, width = table.shape
    if (last := max(trained.indices)) >= count:
        raise InputError(
            f"It trains token {last}, but the base's {name} has {count} rows. Use the resized "
            "base, or save the adapter with save_embedding_layers=True."
        )
    order = np.arange(count)
    order[list(trained.indices)] = count + np.arange(len(trained.indices))
    both = stacked([unrounded(table), unrounded(trained.rows)], (table.size + trained.rows.size,))
    return typed(GatheredRows(both, order, (width,)), table.dtype)


def _with_lengths(weight: LazyTensor, magnitude: LazyTensor, by_column: bool) -> LazyTensor:
    if by_column:
        squares = column_grams([weight], lambda grams: grams[:, 0, 0])
        squares = squares.reshape(magnitude.size, -1).sum(axis=1)  # over a convolution's kernel
    else:
        squares = row_grams([weight], lambda grams: grams[:, 0, 0], weight.size // magnitude.size)
    # A line of zeros has no direction, and stays zero.
    factors = magnitude.numpy().reshape(-1) / np.sqrt(np.where(squares > 0, squares, 1))
    if by_column:
        return weight * per_column(
            factors.repeat(as_matrix(weight.shape)[1] // len(factors)), weight
        )
    return weight * per_row(factors, weight)
