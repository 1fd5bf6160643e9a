"""A Jinja chat template as a Go template, which is the kind that every Ollama runs.

The languages are too far apart to translate. So the Jinja template writes a few chats, and the Go
template is built from the texts that stand between their messages.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from weightsmith.weights.vocabulary.chat_templates import rendered

_SYSTEM, _DATE = "The system's text", "The date of today"
_CHAT = [(("user", "assistant")[at % 2], f"The message number {at}") for at in range(5)]
_LONGEST = 1 << 16  # characters of a written chat

# Each action trims the line break before it, so only the quoted texts and the messages are written.
_TEMPLATE = """\
{{- if .System }}<before_system>{{ .System }}<after_system>
{{- else }}<opening>
{{- end }}
{{- $started := false }}
{{- $answering := false }}
{{- range .Messages }}
{{- if ne .Role "system" }}
{{- $answering = eq .Role "assistant" }}
{{- if $answering }}<before_answer>
{{- else if $started }}<before_question>
{{- end }}
{{- .Content }}
{{- $started = true }}
{{- end }}
{{- end }}
{{- if not $answering }}<prompt>{{ end }}"""


def go_template(jinja: str, special: Mapping[str, str], added_first: str = "") -> str | None:
    """None if the turns follow no pattern. Ollama itself adds the token `added_first`."""
    context = {**special, "strftime_now": lambda pattern: _DATE}
    short, long = _between(jinja, _CHAT[:1], context), _between(jinja, _CHAT, context)
    if not short or not long:
        return None
    opening, prompt = short
    before_answer, before_question = long[1:3]
    if long != [opening, *[before_answer, before_question] * 2, prompt]:
        return None

    # A template that refuses or drops a system text gets it at the start of the first question.
    before_system, after_system = opening, "\n\n"
    if with_system := _between(jinja, [("system", _SYSTEM), _CHAT[0]], context):
        before_system, after_system, its_prompt = with_system
        if its_prompt != prompt:
            return None
    texts = {
        "before_system": before_system.removeprefix(added_first),
        "after_system": after_system,
        "opening": opening.removeprefix(added_first),
        "before_answer": before_answer,
        "before_question": before_question,
        "prompt": prompt,
    }
    return re.sub(r"<(\w+)>", lambda place: _actions(texts[place[1]]), _TEMPLATE)


def _between(
    jinja: str, turns: list[tuple[str, str]], context: Mapping[str, Any]
) -> list[str] | None:
    """The texts before, between and after the messages, if each is written once and in order."""
    rest = rendered(jinja, turns, context, prompt=True)
    if rest is None or len(rest) > _LONGEST or any(rest.count(text) != 1 for _, text in turns):
        return None
    texts = []
    for _, message in turns:
        before, found, rest = rest.partition(message)
        if not found:
            return None
        texts.append(before)
    return [*texts, rest]


def _actions(text: str) -> str:
    """Actions that write this text. As a quoted string, it cannot be taken for anything else."""
    parts = ['{{ "' + "".join(map(_escaped, part)) + '" }}' for part in text.split(_DATE)]
    return "{{ currentDate }}".join(parts)


def _escaped(character: str) -> str:
    if character == "\n":
        return r"\n"
    # Quotes could end the Modelfile's value, and Ollama drops what is not printable.
    if character.isprintable() and character not in '"\\':
        return character
    if "\ud800" <= character <= "\udfff":  # half of a character
        return r"\ufffd"
    return f"\\U{ord(character):08x}"
