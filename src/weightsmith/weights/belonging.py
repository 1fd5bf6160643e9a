"""Whether two whole models belong together, for arithmetic, `load_into` and extracting an adapter.

A recipe gets the same checks while it is planned, where it is known which tensors are mixed.
"""

from __future__ import annotations

from weightsmith.diagnostics.errors import listing
from weightsmith.weights import diffusion
from weightsmith.weights.behaviour import behaviour_of, comparable, differing, is_of_head
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.io.formats.features import Features
from weightsmith.weights.kinship import WeightSampler, compare_pairs, is_whole_model
from weightsmith.weights.naming import match_names
from weightsmith.weights.signatures import began_alike


def why_not_added(a: Checkpoint, b: Checkpoint) -> str | None:
    """Why a sum of the two would be no model, if that can be known."""
    if problem := other_settings(a, b) or other_columns(a, b):
        return problem
    # Noise, masks and task vectors are added to models too, and descend from nothing.
    if is_whole_model(a) and is_whole_model(b):
        return no_common_ancestor(a, b)
    return None


def other_settings(a: Checkpoint, b: Checkpoint) -> str | None:
    if of_diffusion := diffusion.differences(a, b):
        return f"The settings of {a.name} and {b.name} differ: {listing(of_diffusion)}."
    if not a.config or not b.config or a.config == b.config:
        return None
    found = differing(*map(behaviour_of, comparable(a.config, b.config)))
    settings = [
        f"{key} is {ours!r:.40} and {theirs!r:.40}"
        for key, (ours, theirs) in found.items()
        if not is_of_head(key)
    ]
    if not settings:
        return None
    return f"The configs of {a.name} and {b.name} differ: {listing(settings)}."


def other_columns(a: Checkpoint, b: Checkpoint) -> str | None:
    """Models of tables must read the same column in each place, on the same scale."""
    ours, theirs = Features.among(a.files), Features.among(b.files)
    if ours is None or theirs is None:
        return None
    if ours.misplaces(theirs):
        return (
            f"{a.name} reads its columns in the order {ours.shown_columns}, and {b.name} in the "
            f"order {theirs.shown_columns}, so a merge would mix their weights. Train both with "
            "the same `input`."
        )
    if ours.is_scaled_otherwise(theirs):
        return (
            f"{a.name} was trained with {ours.shown_preprocess}, and {b.name} with "
            f"{theirs.shown_preprocess}, so no input suits a merge. Train both with the same."
        )
    return None


def no_common_ancestor(a: Checkpoint, b: Checkpoint) -> str | None:
    renamed = match_names(a, b)
    pairs = {}
    for name, tensor in a.items():
        if renamed.get(name, name) in b:
            pairs[name] = tensor, b[renamed.get(name, name)]
    verdict = compare_pairs(pairs, WeightSampler())
    if not verdict.is_unrelated or began_alike(a, b):
        return None
    return (
        f"{a.name} and {b.name} do not descend from one model: their weights are unrelated "
        f"({verdict.evidence})."
    )
