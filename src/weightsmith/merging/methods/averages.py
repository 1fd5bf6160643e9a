"""Methods that weigh whole models."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Self

from pydantic import Field, model_validator

from weightsmith.merging.methods.method import (
    Base,
    Inputs,
    Method,
    PerModel,
    cancelled_weight,
    check_weight_sum,
)
from weightsmith.weights.steps import weighted_sum
from weightsmith.weights.tensor import LazyTensor


class Linear(Method):
    """The weighted mean of the models, also called a model soup.

    `Σ wᵢXᵢ`, divided by `Σ wᵢ` if normalising.
    """

    base = Base.ORDINARY
    fewest = 1

    weight: PerModel = Field(description="The model's share.")
    normalize: bool = Field(True, description="Divide by the sum of the weights.")

    def merge(self, inputs: Inputs) -> LazyTensor:
        divisor = sum(self.weight) if self.normalize else 1
        return weighted_sum(inputs.models, [weight / divisor for weight in self.weight])

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.normalize:
            check_weight_sum(self.weight, "normalize")
        return self

    def doubts(self, models: int) -> Iterator[str]:
        return cancelled_weight(self.weight if self.normalize else (), "normalize")
