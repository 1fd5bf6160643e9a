"""A planned tensor as a weighted sum of what it is made from.

The methods themselves say what they compute, as steps. Reading those steps back gives the weight of
each adapter's factors, so that an adapter and a model cannot be merged in different ways.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Mapping

from weightsmith.weights.engine.expressions import Computed, Deferred
from weightsmith.weights.engine.steps import weighted_sum
from weightsmith.weights.interop.adapters.factoring import ROUNDING
from weightsmith.weights.kernels.program import Op
from weightsmith.weights.tensor.lazy import LazyTensor
from weightsmith.weights.tensor.structure import View

Terms = dict[LazyTensor, float]


def terms_of(
    tensor: LazyTensor,
    kept: Container[LazyTensor],
    copies: Mapping[LazyTensor, LazyTensor] | None = None,
) -> Terms:
    """Open up every sum, but for the tensors in `kept`. The engine must be running.

    `copies` gives the originals of tensors that are only stored for a while.
    """
    terms: Terms = defaultdict(float)
    pending = [(tensor, 1.0)]
    while pending:
        x, weight = pending.pop()
        if x in kept:
            terms[x] += weight
        elif copies and x in copies:
            pending.append((copies[x], weight))
        elif isinstance(x, Deferred):
            pending.append((x.resolve(), weight))
        elif isinstance(x, View) and x.shape == x.inputs[0].shape:
            pending.append((x.inputs[0], weight))
        elif isinstance(x, Computed) and x.op is Op.WEIGHTED_SUM:
            shares = [weight * number for number in x.numbers]
            pending += reversed(list(zip(x.inputs, shares, strict=True)))
        else:
            terms[x] += weight
    return {x: weight for x, weight in terms.items() if abs(weight) > 1e-12}


def is_one(weight: float) -> bool:
    """As far as float32 can tell."""
    return abs(weight - 1) <= ROUNDING


def sum_of(terms: Terms) -> LazyTensor:
    return weighted_sum(list(terms), terms.values())
