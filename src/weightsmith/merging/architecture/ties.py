"""Tied tensors: inputs that store them in different ways, and a config that tells the truth."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from weightsmith.merging.architecture.layers import section
from weightsmith.merging.architecture.model import Model
from weightsmith.merging.architecture.roles import is_token_embedding, is_token_head
from weightsmith.merging.findings import Findings
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.formats.side_files import Json
from weightsmith.weights.structure import View
from weightsmith.weights.tensor import LazyTensor

TIED = "tie_word_embeddings"


def _embedding(tensors: dict[str, LazyTensor]) -> str | None:
    names = list(filter(is_token_embedding, tensors))
    return min(names, key=lambda name: (not name.endswith("shared.weight"), name), default=None)


def _is_head_weight(name: str) -> bool:
    return name.endswith(".weight") and is_token_head(name)


def share_ties(
    models: Sequence[Model],
    headed: Sequence[Model],
    equal: Callable[[LazyTensor, LazyTensor], bool],
) -> None:
    """Give every model each name that any has for a tied tensor, and tie stored copies."""
    names = dict.fromkeys(name for model in models for name in model.tensors)
    twins = [name for name in names if _is_head_weight(name) or is_token_embedding(name)]
    aliases = {a: b for model in models for a, b in Checkpoint(model.tensors).ties.items()}
    for model in models:
        tensors, embedding = model.tensors, _embedding(model.tensors)
        for name in twins if embedding and model.config else ():
            is_head = _is_head_weight(name)
            if embedding is None or name == embedding or (is_head and model.setting(TIED) is False):
                continue
            if name in tensors:
                if equal(tensors[name], tensors[embedding]):
                    tensors[name] = tensors[embedding]
            elif model in headed if is_head else embedding.endswith("shared.weight"):
                tensors[name] = tensors[embedding]
        for alias, name in aliases.items():
            untied = _is_head_weight(alias) and (
                model.setting(TIED) is False or model not in headed
            )
            if name in tensors and not untied:
                tensors.setdefault(alias, tensors[name])
            elif alias in tensors:
                tensors.setdefault(name, tensors[alias])
        for name in filter(is_token_head, names):
            if name.endswith(".decoder.bias") and name.replace(".decoder.", ".") in tensors:
                tensors.setdefault(name, tensors[name.replace(".decoder.", ".")])


def settle_ties(tensors: dict[str, LazyTensor], config: Json, findings: Findings) -> None:
    """A loader ties what the config says, so that must agree with what is written."""
    embedding = _embedding(tensors)
    heads = [name for name in tensors if _is_head_weight(name)]
    sections = [part for part in (config, section(config, "text_config")) if part]
    if embedding is None or not heads or not sections:
        return
    said = next((part[TIED] for part in sections if TIED in part), None)
    if said is not False and all(tensors[name] is tensors[embedding] for name in heads):
        return
    if said:
        findings.note(
            f"The merged {heads[0]} differs from {embedding}, so both are written and the config "
            f"now says {TIED}: false."
        )
    for part in sections:
        part[TIED] = False
    for name in Checkpoint(tensors).ties:
        if is_token_head(name) or name == embedding:
            tensors[name] = View(tensors[name], tensors[name].shape)
    for name in [name for name in heads if name.endswith(".decoder.weight")]:
        if (bias := tensors.get(name.replace(".decoder.weight", ".bias"))) is not None:
            tensors.setdefault(name.removesuffix("weight") + "bias", View(bias, bias.shape))
