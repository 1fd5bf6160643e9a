"""Finding the columns that hold a prompt, its answer, or a chat."""

from __future__ import annotations

from collections.abc import Sequence

from weightsmith.errors import InputError, listing
from weightsmith.tasks.columns import Columns, Key

_REQUEST_NAMES = ("instruction", "prompt", "question")
PROMPT_NAMES = (*_REQUEST_NAMES, "input", "source")
ANSWER_NAMES = ("completion", "target", "output", "response", "answer", "summary")
CHAT_NAMES = ("messages", "conversations", "conversation")


def prompt_keys(columns: Columns, given: str | list[str] | None, usual: Sequence[str]) -> list[Key]:
    if given:
        return columns.named(given)
    found = [key for name in usual if (key := columns.usual([name])) is not None]
    if found and str(found[0]).lower() in _REQUEST_NAMES:  # as in Alpaca, Dolly and Orca
        parts = (
            columns.usual([name])
            for name in ("system", "system_prompt", str(found[0]), "context", "input")
        )
        return [key for key in parts if key is not None]
    if len(found) > 1:
        raise InputError(
            f"Any of {listing(found)} may be the input. Name it as the task's `input`."
        )
    if not found:
        raise columns.missing("input", usual)
    return found


def causal_keys(
    columns: Columns, input: str | list[str] | None, target: str | None
) -> tuple[list[Key], Key | None]:
    """The input's columns, and the answer's. A plain text, a chat and token ids have no answer."""
    if not input and not target and (whole := columns.usual(("input_ids", *CHAT_NAMES))):
        return [whole], None
    answer = columns.named(target)[0] if target else columns.usual(ANSWER_NAMES)
    if answer is None and not input and columns.usual(("prompt", "instruction")):
        raise columns.missing("target", ANSWER_NAMES)
    usual = ("text",) if answer is None else (*PROMPT_NAMES, "text")
    return prompt_keys(columns, input, usual), None if input and not target else answer
