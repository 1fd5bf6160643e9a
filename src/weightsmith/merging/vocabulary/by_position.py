"""With no tokenizer setting, rows are merged by position. This says when that is wrong."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from weightsmith.errors import counted
from weightsmith.merging.architecture.model import Model
from weightsmith.merging.findings import Findings
from weightsmith.merging.recipe.reading import Stage
from weightsmith.merging.vocabulary.inputs import Tokenizers, has_tokenizer
from weightsmith.merging.vocabulary.layout import Layout
from weightsmith.merging.vocabulary.tokens import Vocabulary

_SETTING = (
    "To match rows by token, add `tokenizer_source: union`, which keeps all tokens, or "
    "`tokenizer_source: base`."
)


def positional_layout(models: Sequence[Model], inputs: Tokenizers, size: int) -> Layout:
    """The first model is the donor, and fills the rows that others lack."""
    places = np.arange(size)
    rows = {model: np.where(places < inputs.rows[model], places, -1) for model in models}
    return Layout(rows, models, models[0], size)


def check_positions(
    stage: Stage, models: Sequence[Model], inputs: Tokenizers, findings: Findings
) -> int:
    """Compare each model with the first, and return the number of rows of the result."""
    recipe, where, donor = stage.recipe, stage.document.where("merge_method"), models[0]
    size, smallest = inputs.rows[donor], min(models, key=inputs.rows.__getitem__)
    cut = recipe.unsafe_truncate_embeddings and len({inputs.rows[model] for model in models}) > 1
    if cut:
        size = inputs.rows[smallest]
        findings.doubt(
            f"{where}: The embeddings are truncated to the {size:,} rows of {smallest.name}, so "
            f"tokens with higher ids are lost. {_SETTING}"
        )
    for model in models[1:]:
        rows = size if cut else inputs.rows[model]
        if rows == size and inputs.twin(model) is inputs.twin(donor):
            continue
        ours, theirs = inputs.vocabulary(donor), inputs.vocabulary(model)
        both, advice = f"{donor.name} and {model.name}", _SETTING
        if ours and theirs:
            harm, renamed = _compare(ours, size, theirs, rows, (donor.name, model.name))
        elif rows == size:
            findings.doubt(
                f"{where}: The tokenizer files of {both} differ, and are of a kind that cannot be "
                "compared. Rows are merged by position, so make sure that the ids agree."
            )
            continue
        else:
            unknown = donor if ours is None else model
            lack = "a tokenizer that cannot be read" if has_tokenizer(unknown) else "no tokenizer"
            harm, renamed = (
                f"they have {size:,} and {rows:,} rows, and {unknown.name} has {lack}",
                "",
            )
            advice = (
                "Give each model its tokenizer.json and add `tokenizer_source: union`, or pass "
                "--unsafe-truncate-embeddings to cut all to the smallest."
            )
        differ = f"{where}: The vocabularies of {both} differ"
        if harm and not recipe.allow_crimes:
            findings.fault(f"{differ}: {harm}. {advice}")
        elif harm:
            findings.doubt(f"{differ}: {harm}. Rows are merged by position all the same.")
        elif renamed:
            findings.doubt(
                f"{differ} in placeholder tokens: {renamed}. Rows are merged by position, with the "
                f"tokenizer of {inputs.lead.name}. {_SETTING}"
            )
        elif rows != size:
            findings.note(
                f"The embeddings of {both} differ only in padding, with {size:,} and {rows:,} "
                f"rows. The result has {size:,}."
            )
    return size


def _compare(
    ours: Vocabulary, size: int, theirs: Vocabulary, rows: int, names: tuple[str, str]
) -> tuple[str, str]:
    """Describe what rules out merging by position, or else which placeholders differ."""
    lexicon, a, b = ours.lexicon, ours.tokens[:size], theirs.tokens[:rows]
    shared = min(len(a), len(b))
    changed = np.flatnonzero(a[:shared] != b[:shared])
    ids_a, ids_b = (np.concatenate([changed, np.arange(shared, len(x))]) for x in (a, b))
    real_a, real_b = ids_a[lexicon.real(a[ids_a])], ids_b[lexicon.real(b[ids_b])]

    if len(moved := real_b[ours.find(b[real_b], size) >= 0]):
        first = b[moved[:1]]
        return (
            f"the ids of {counted(len(moved), 'token')} have moved, such as that of "
            f"{lexicon.shown(first)} from {ours.find(first, size)[0]} to {moved[0]}"
        ), ""
    if len(clashes := np.intersect1d(real_a, real_b)):
        at = clashes[:1]
        return (
            f"they have other tokens at {counted(len(clashes), 'id')}, such as "
            f"{lexicon.shown(a[at])} and {lexicon.shown(b[at])} at {at[0]}"
        ), ""
    for name, lost in (names[0], b[real_b[real_b >= size]]), (names[1], a[real_a[real_a >= rows]]):
        if len(lost):
            return f"{name} has no rows for {lexicon.shown(lost)}", ""
    own = [(names[0], a[real_a]), (names[1], b[real_b])]
    own = own if len(real_a) or len(real_b) else [(names[1], b[changed])]
    return "", "; ".join(f"{name} has {lexicon.shown(new)}" for name, new in own if len(new))
