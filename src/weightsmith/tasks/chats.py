"""Writing out a chat with its tokenizer's template, and finding the assistant's turns in it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from jinja2 import TemplateError

from weightsmith.errors import InputError, listing

Stretch = tuple[int, int]

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}


def messages_in(value: Any) -> list[Mapping[str, Any]]:
    with suppress(TypeError, ValueError, RecursionError):
        value = json.loads(value)  # as a CSV file would hold it
    if not isinstance(value, list) or not value:
        raise InputError(f"A chat is a list of messages, not {value!r:.60}.")
    return [_message(message) for message in value]


def rendered(tokenizer: Any, messages: list[Mapping[str, Any]]) -> tuple[str, list[Stretch]]:
    """The text, and where in it each of the assistant's turns lies, with what ends the turn."""

    def write(count: int, prompt: bool = False) -> str:
        try:
            options = {"tokenize": False, "add_generation_prompt": prompt}
            return str(tokenizer.apply_chat_template(messages[:count], **options)) if count else ""
        except (TemplateError, TypeError) as error:
            raise InputError(f"The chat template refuses it: {error}.") from error

    text, turns = write(len(messages)), [(0, 0)]
    for number, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        before, through = write(number, prompt=True), write(number + 1)
        if number and text.startswith(before) and text.startswith(through):
            turns.append((len(before), len(through)))
            continue
        # Some templates write the last turn in another way than earlier ones.
        content = str(message.get("content") or "").strip().rpartition("</think>")[2].strip()
        start = text.find(content, max(turns[-1][1], _shared_start(text, before)))
        if start < 0 or not content:
            raise InputError(
                f"Cannot find its message {number + 1} in what the chat template writes. Set "
                "`mask_prompt: false`, or write the chats out as prompts and completions."
            )
        ending = through.rpartition(content)[2]
        end = start + len(content)
        turns.append((start, end + _shared_start(text[end:], ending)))
    if len(turns) == 1:
        roles = listing(dict.fromkeys(message["role"] for message in messages))
        raise InputError(f"It has no turn of the assistant. Its roles are: {roles}.")
    return text, turns[1:]


def _shared_start(first: str, second: str) -> int:
    differing = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def _message(message: Any) -> Mapping[str, Any]:
    if isinstance(message, Mapping) and "from" in message and "value" in message:  # ShareGPT's
        message = {"role": message["from"], "content": message["value"]}
    if not isinstance(message, Mapping) or "role" not in message:
        raise InputError(f"A message has a `role` and a `content`, but one is {message!r:.60}.")
    role = str(message["role"]).strip().lower()
    return {**message, "role": _ROLES.get(role, role)}
