"""Telling from a small sample whether models are copies of each other, or unrelated."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from weightsmith.merging.architecture.layers import in_layer
from weightsmith.merging.architecture.model import Model
from weightsmith.merging.findings import Findings
from weightsmith.weights.comparing import look_equal, peek
from weightsmith.weights.dtypes import Array
from weightsmith.weights.expressions import Deferred
from weightsmith.weights.tensor import LazyTensor, ancestry

# Fine-tunes stay far above this, and models trained from other starts lie near zero.
UNRELATED_BELOW = 0.15
_MATRICES = 5
_ELEMENTS = 4096
_FEWEST_ELEMENTS = 500


def check_kinship(
    models: Sequence[Model],
    base: Model | None,
    equal: Callable[[LazyTensor, LazyTensor], bool],
    findings: Findings,
) -> None:
    """The first model is the base, if there is one."""
    # Even a sample of an earlier merge would need the statistics of whole tensors.
    cheap = [
        m for m in models if not any(isinstance(x, Deferred) for x in ancestry(m.tensors.values()))
    ]
    if len(cheap) < 2:
        return
    first, names = cheap[0], _sampled_names(cheap)
    samples = {model: [_sample(model.tensors[name]) for name in names] for model in cheap}
    for number, model in enumerate(cheap[1:], 1):
        for other in cheap[:number]:
            alike = all(map(np.array_equal, samples[model], samples[other]))
            if alike and _same(model, other, look_equal) and _same(model, other, equal):
                findings.doubt(
                    f"{model.name} is a duplicate of {other.name}: the weights are the same."
                )
                break
        similarity = _similarity(samples[model], samples[first])
        if similarity is not None and similarity < UNRELATED_BELOW:
            relation = "descend from the base" if first is base else "share a base with"
            findings.doubt(
                f"{model.name} does not seem to {relation} {first.name}: their weights are "
                f"unrelated (correlation {similarity:.2f}). Merging them gives noise, even if the "
                "shapes fit."
            )


def _sampled_names(models: Sequence[Model]) -> list[str]:
    names = [
        name
        for name, x in models[0].tensors.items()
        if x.dtype.is_float and x.ndim > 1 and x.size
        if all(name in model.tensors and model.tensors[name].shape == x.shape for model in models)
    ]
    names = list(filter(in_layer, names)) or names  # heads and embeddings may be made anew
    return names[:: max(1, -(-len(names) // _MATRICES))]


def _sample(x: LazyTensor) -> Array:
    return peek(x, max(0, (x.size - _ELEMENTS) // 2), _ELEMENTS).astype(np.float64)


def _same(a: Model, b: Model, equal: Callable[[LazyTensor, LazyTensor], bool]) -> bool:
    return a.tensors.keys() == b.tensors.keys() and all(
        equal(x, b.tensors[name]) for name, x in a.tensors.items()
    )


def _similarity(ours: Sequence[Array], theirs: Sequence[Array]) -> float | None:
    """The median correlation of the samples, or None if they are too few to tell."""
    pairs = [
        (x, y)
        for x, y in zip(ours, theirs, strict=True)
        if np.isfinite([x, y]).all() and np.ptp(x) and np.ptp(y)
    ]
    if sum(len(x) for x, _ in pairs) < _FEWEST_ELEMENTS:
        return None
    return sorted(float(np.corrcoef(x, y)[0, 1]) for x, y in pairs)[len(pairs) // 2]
