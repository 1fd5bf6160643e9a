"""Methods that move along the sphere: one sweep for the angles, small algebra, one weighted sum."""

from __future__ import annotations

import numpy as np
from pydantic import Field

from weightsmith.merging.methods.method import Inputs, Method
from weightsmith.weights.dtypes import Array
from weightsmith.weights.statistics import gram
from weightsmith.weights.steps import weighted_sum
from weightsmith.weights.tensor import LazyTensor


def arc_weights(grams: Array, t: float, straight_above: float) -> Array:
    """The two weights that go the share `t` along the arc, for each 2 by 2 Gram matrix."""
    lengths = np.sqrt(grams[..., 0, 0]) * np.sqrt(grams[..., 1, 1])
    cosine = (grams[..., 0, 1] / np.where(lengths > 0, lengths, 1))[..., None]
    straight = np.abs(cosine) > straight_above
    angle, shares = np.arccos(np.where(straight, 0, cosine)), np.array([1 - t, t])
    return np.where(straight, shares, np.sin(shares * angle) / np.sin(angle))


class Slerp(Method):
    """Goes from the base towards the other model along the arc between them.

    `(sin((1 - t)θ) B + sin(tθ) X) / sin θ`, where θ is the angle between the flattened tensors.
    Where `|cos θ| > 0.9995` it goes in a straight line.
    """

    fewest = most = 1
    sweeps = 2

    t: float = Field(description="0 gives the base, and 1 the other model.")

    def merge(self, inputs: Inputs) -> LazyTensor:
        ends = inputs.with_base
        return weighted_sum(ends, arc_weights(gram(ends), self.t, straight_above=0.9995))
