"""What a method has learnt of a model from data, stored as a checkpoint of its own."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from enum import auto
from typing import Literal, NamedTuple

from pydantic import ValidationError

from weightsmith.config.choices import Choice
from weightsmith.config.spec import Record
from weightsmith.errors import InputError, listing
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.naming import match_names
from weightsmith.weights.tensor import LazyTensor

_KEY = "weightsmith_statistics"  # in its config


class Kind(Choice):
    FISHER = auto()  # in the shape of each weight
    GRAM = auto()  # of each layer's inputs


class Statistic(NamedTuple):
    tensor: LazyTensor
    is_transposed: bool  # the layer's weight is stored as [inputs, outputs]


class _Header(Record):
    format: Literal[1]
    kind: Kind
    transposed: list[str]


def as_checkpoint(
    kind: Kind, tensors: Mapping[str, LazyTensor], transposed: Collection[str] = ()
) -> Checkpoint:
    """Each tensor has the name of the weight that it is of."""
    header = _Header(format=1, kind=kind, transposed=sorted(transposed))
    return Checkpoint(dict(tensors), {_KEY: header.model_dump(mode="json")}, name="the statistics")


def read_statistics(
    stored: Checkpoint, kind: Kind, weights: Mapping[str, LazyTensor]
) -> dict[str, Statistic]:
    """By the names that those weights have."""
    try:
        header = _Header.model_validate((stored.config or {}).get(_KEY))
    except ValidationError:
        raise InputError(
            f"{stored.name} holds no statistics in format 1. Name a folder under an experiment's "
            "statistics/, or if a later weightsmith wrote it, upgrade."
        ) from None
    if header.kind is not kind:
        raise InputError(f"{stored.name} holds {header.kind} statistics. This method needs {kind}.")
    renamed, transposed = match_names(stored, weights), set(header.transposed)
    found = {
        renamed.get(name, name): Statistic(x, name in transposed) for name, x in stored.items()
    }
    found = {name: x for name, x in found.items() if name in weights}
    misfits = [name for name, x in found.items() if not _fits(x, kind, weights[name])]
    if misfits or (stored and not found):
        raise InputError(
            f"{stored.name} is of another model: {listing(misfits or stored)} would not fit. "
            "Gather the statistics for this one."
        )
    return found


def _fits(statistic: Statistic, kind: Kind, weight: LazyTensor) -> bool:
    if kind is Kind.FISHER:
        return statistic.tensor.shape == weight.shape
    side = math.prod(weight.shape[:1] if statistic.is_transposed else weight.shape[1:])
    return statistic.tensor.shape == (side, side)
