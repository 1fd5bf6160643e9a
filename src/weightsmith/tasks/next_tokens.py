"""Predicting the next token: which tokens count, and whether a model could cheat at it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from weightsmith.data.collation import IGNORED
from weightsmith.errors import InputError
from weightsmith.tasks.chats import Stretch


def labelled(
    tokenizer: Any, text: str, answers: Sequence[Stretch] | None, is_chat: bool
) -> tuple[list[int], list[int]]:
    """A text's tokens, and a label for each. Only those in `answers` count, or with none, all."""
    # As one text, since tokens may span the joint. A template writes its own special tokens.
    encoded = tokenizer(
        text, add_special_tokens=not is_chat, return_offsets_mapping=True, verbose=False
    )
    ids = list(encoded["input_ids"])
    if "offset_mapping" not in encoded:
        raise InputError("The tokenizer gives no offsets. Use its fast version, tokenizer.json.")
    counted = [
        answers is None or any(end > low and start < high for low, high in answers)
        for start, end in encoded["offset_mapping"]
    ]
    if not is_chat and (end := tokenizer.eos_token_id) is not None:
        kept = len(ids) - (ids[-1:] == [end])
        ids, counted = [*ids[:kept], end], [*counted[:kept], True]
    return ids, [token if counts else IGNORED for token, counts in zip(ids, counted, strict=True)]


def sees_ahead(model: torch.nn.Module, device: torch.device) -> bool:
    """Whether the first position's output has a gradient at the second position's input."""
    inputs = model.get_input_embeddings()(torch.tensor([[1, 2]], device=device)).detach()
    hook = model.get_input_embeddings().register_forward_hook(
        lambda *_: inputs.requires_grad_() * 1
    )
    try:
        logits = model(input_ids=torch.tensor([[1, 2]], device=device), use_cache=False).logits
    finally:
        hook.remove()
    (gradient,) = torch.autograd.grad(logits[0, 0].float().square().sum(), inputs)
    return bool(gradient[0, 1].norm() > 1e-5 * gradient[0, 0].norm())
