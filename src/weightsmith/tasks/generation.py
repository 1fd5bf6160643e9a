"""Having a language model write its answers, greedily."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch

from weightsmith.errors import InputError


def written(
    model: Any,
    inputs: Any,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    until: Sequence[str] = (),
) -> list[str]:
    """What follows each prompt, up to an end token or one of the texts in `until`."""
    if not all(prompts):
        raise InputError("There is no prompt to answer. Give the task an `input` and a `target`.")
    if not hasattr(model, "generate"):
        raise InputError(f"A {type(model).__name__} cannot write text. Use the metric perplexity.")
    longest, is_pair = max(map(len, prompts)), model.config.is_encoder_decoder
    room = getattr(model.config, "max_position_embeddings", None) or 1 << 30
    limits = [max(1, min(max_new_tokens, room - (0 if is_pair else len(x)))) for x in prompts]
    if len(set(limits)) > 1:  # a long prompt must not cut its neighbours short
        return [written(model, inputs, [x], max_new_tokens, until)[0] for x in prompts]
    ids = torch.full((len(prompts), longest), inputs.pad_id)
    mask = torch.zeros_like(ids)
    for row, prompt in enumerate(prompts):
        place = slice(len(prompt)) if is_pair else slice(longest - len(prompt), None)
        ids[row, place], mask[row, place] = torch.tensor(prompt), 1
    shipped = model.generation_config
    ends = [inputs.tokenizer.eos_token_id, *_listed(shipped.eos_token_id)]
    ends = [token for token in dict.fromkeys(ends) if token is not None]
    # Sampling and penalties that ship with a model would make its answers differ from greedy ones.
    settings = type(shipped)(
        max_new_tokens=limits[0],
        eos_token_id=ends or None,
        pad_token_id=inputs.pad_id,
        bos_token_id=shipped.bos_token_id,
        decoder_start_token_id=shipped.decoder_start_token_id,
    )
    model.generation_config = copy.copy(settings)
    try:
        output = model.generate(ids.to(model.device), attention_mask=mask.to(model.device))
    finally:
        model.generation_config = shipped
    rows = output[:, 1 if is_pair else longest :].tolist()
    return [_cut(decoded(inputs, row, ends), until) for row in rows]


def decoded(inputs: Any, tokens: list[int], ends: Sequence[int] = ()) -> str:
    stop = next((place for place, token in enumerate(tokens) if token in ends), None)
    return str(inputs.tokenizer.decode(tokens[:stop], skip_special_tokens=True)).strip()


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _cut(text: str, until: Sequence[str]) -> str:
    for mark in filter(None, until):
        text = text.partition(mark)[0]
    return text.strip()
