"""Describing models, and how they differ from a base, layer by layer."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from weightsmith.diagnostics.errors import InputError, NonFiniteError, warn
from weightsmith.diagnostics.findings import Findings
from weightsmith.merging.architecture.layers import in_layer
from weightsmith.merging.architecture.model import Model, align_names
from weightsmith.merging.kinship import Kinship, warn_of_duplicates
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.comparing import equal
from weightsmith.weights.engine.evaluating import each_named
from weightsmith.weights.engine.statistics import dots
from weightsmith.weights.engine.steps import Tensors, absolute, where_larger
from weightsmith.weights.gguf.decoding import QuantisedTensor
from weightsmith.weights.io.formats.side_files import Json
from weightsmith.weights.io.locations import Location
from weightsmith.weights.io.stored import open_stored
from weightsmith.weights.loading import load
from weightsmith.weights.naming import natural_order
from weightsmith.weights.roles import is_derived
from weightsmith.weights.tensor.dtypes import Array
from weightsmith.weights.tensor.files import StoredTensor
from weightsmith.weights.tensor.lazy import LazyTensor, ancestry

FORMAT = 1


def inspect_models(names: Sequence[str], base: str | None) -> Json:
    """With several models and no base, the first is the base."""
    everyone = list(names)
    if base is not None:
        everyone.insert(0, base)
    if len(everyone) == 1:
        return {"format": FORMAT, "models": [_describe(_as_merged_or_stored(everyone[0]))]}
    models = [Model(load(name)) for name in everyone]
    findings = Findings()
    align_names(models, models[0], findings)
    comparison = _compare(models, findings)
    warn_of_duplicates(models, equal, findings)
    mixes = [dict.fromkeys(models, name) for name in models[0].tensors]
    for sentence in Kinship().unrelated(models, mixes):
        findings.warning(f"{sentence} Merging them gives noise, even if the shapes fit.")
    warnings = [warning.text for warning in findings.warnings]
    findings.report()
    described = [_describe(model.checkpoint) for model in models]
    return {"format": FORMAT, "models": described, "comparison": comparison, "warnings": warnings}


def similarity(base: Checkpoint, experts: Sequence[Checkpoint]) -> Json:
    """The figures of the whole models, with those of the pairs as matrices."""
    models, findings = [Model(checkpoint) for checkpoint in (base, *experts)], Findings()
    align_names(models, models[0], findings)
    total, count = _compare(models, findings)["total"], len(experts)

    def matrix(name: str, diagonal: float) -> list[list[float | None]]:
        values = dict(zip(_pairs(count), total[name], strict=True))
        places = range(count)
        return [[values.get((min(i, j), max(i, j)), diagonal) for j in places] for i in places]

    pairwise = {"cosines": matrix("cosines", 1), "sign_conflicts": matrix("sign_conflicts", 0)}
    return pairwise | {"relative_norms": total["relative_norms"]}


def _as_merged_or_stored(name: str) -> Checkpoint:
    """A quantised model cannot be merged, but its tensors can still be listed."""
    try:
        return load(name)
    except InputError as refusal:
        try:
            stored = open_stored(Location(name, literal=False))
        except InputError:
            raise refusal from None
        warn(f"{refusal} These are its tensors as stored.")
        return stored


def _as_stored(tensor: LazyTensor) -> tuple[str, int]:
    """Its type and its bytes. One that comes from GGUF's blocks is float32 only once it is read."""
    sources = [x for x in ancestry([tensor]) if isinstance(x, StoredTensor)]
    kinds = {x.kind if isinstance(x, QuantisedTensor) else None for x in sources}
    if len(kinds) == 1 and (kind := kinds.pop()):
        return str(kind), kind.nbytes(tensor.size)
    return str(tensor.dtype), tensor.nbytes


def _describe(checkpoint: Checkpoint) -> Json:
    ties, stored = checkpoint.ties, set(checkpoint.values())
    return {
        "name": checkpoint.name,
        "architectures": (checkpoint.config or {}).get("architectures"),
        "parameters": sum(x.size for x in stored if x.dtype.is_float),
        "bytes": sum(_as_stored(x)[1] for x in stored),
        "tensors": [
            {
                "name": name,
                "dtype": _as_stored(x)[0],
                "shape": list(x.shape),
                "tied_to": ties.get(name),
            }
            for name, x in sorted(checkpoint.items(), key=lambda item: natural_order(item[0]))
        ],
    }


def _compare(models: Sequence[Model], findings: Findings) -> Json:
    shared: dict[str, Tensors] = {}
    unmatched = []
    ties = Checkpoint(models[0].tensors).ties
    for name in sorted({name for model in models for name in model.tensors}, key=natural_order):
        xs = [model.tensors[name] for model in models if name in model.tensors]
        if len(xs) < len(models) or len({(x.shape, x.dtype.is_float) for x in xs}) > 1:
            unmatched.append(name)
        elif xs[0].dtype.is_float and name not in ties and not is_derived(name, xs[0]):
            shared[name] = xs
    if not shared:
        raise InputError("The models have no tensor of one name and shape, so nothing to compare.")

    def measure(name: str, xs: Tensors) -> Array | None:
        try:
            return _sums(xs)
        except NonFiniteError as error:
            findings.warning(str(error))
            return None

    layers: dict[str, Array] = {}
    for name, sums in zip(shared, each_named(measure, shared), strict=True):
        place = in_layer(name)
        layer = f"{place.stack}{place.number}" if place else name
        if sums is not None:
            layers[layer] = layers.get(layer, 0) + sums
    count = len(models) - 1
    total = sum(layers.values(), np.zeros(1 + count + 3 * len(_pairs(count))))
    return {
        "base": models[0].name,
        "experts": [model.name for model in models[1:]],
        "pairs": _pairs(count),
        "layers": [{"name": name, **_figures(sums, count)} for name, sums in layers.items()],
        "total": _figures(total, count),
        "unmatched": unmatched,
    }


def _pairs(count: int) -> list[tuple[int, int]]:
    return list(combinations(range(count), 2))


def _sums(xs: Tensors) -> Array:
    """Squared norms, then for each pair: dot product, places both changed, and net agreement."""
    deltas = [x - xs[0] for x in xs[1:]]
    signs = [where_larger(delta, 0, delta / absolute(delta)) for delta in deltas]
    kinds = deltas, list(map(absolute, signs)), signs
    pairs = [(kind[i], kind[j]) for kind in kinds for i, j in _pairs(len(deltas))]
    return dots([*((x, x) for x in [xs[0], *deltas]), *pairs])


def _figures(sums: Array, count: int) -> Json:
    base, *norms = np.sqrt(sums[: 1 + count]).tolist()
    products, both, agreement = sums[1 + count :].reshape(3, -1).tolist()

    def ratio(part: float, whole: float) -> float | None:
        return part / whole if whole else None

    return {
        "delta_norms": norms,
        "relative_norms": [ratio(norm, base) for norm in norms],
        "cosines": [
            ratio(product, norms[i] * norms[j])
            for product, (i, j) in zip(products, _pairs(count), strict=True)
        ],
        "sign_conflicts": [ratio((n - net) / 2, n) for n, net in zip(both, agreement, strict=True)],
    }
