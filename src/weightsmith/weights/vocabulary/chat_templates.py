"""Chat templates: where they are stored, and what they write."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from weightsmith.runtime.fs.files import File
from weightsmith.runtime.fs.json_files import write_json
from weightsmith.weights.io.formats.side_files import CHAT_TEMPLATE_FILES, SETTINGS, SideFiles
from weightsmith.weights.vocabulary.files import json_in, special_tokens, whole

if TYPE_CHECKING:
    import jinja2

Templates = dict[str, str]  # by name; most models have only `default`

COMMON_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<|end|>", "[|endofturn|]", "<end_of_turn>")

_FILE, _FOLDER = "chat_template.jinja", "additional_chat_templates/"
_KEY = "chat_template"
# A short chat, from whose text a template's format is read.
_SYSTEM, _QUESTION = ("system", "The rules"), ("user", "The question")
_ANSWER, _FOLLOW_UP = ("assistant", "The answer"), ("user", "The follow-up")


def templates_in(files: SideFiles) -> Templates:
    """As transformers finds them: Jinja files win over JSON."""
    paths = {n.removeprefix(_FOLDER).removesuffix(".jinja"): n for n in files if _FOLDER in n}
    if _FILE in files:
        paths["default"] = _FILE
    if paths:
        return {name: whole(files[path]).decode(errors="replace") for name, path in paths.items()}
    value = None
    for name in SETTINGS, "chat_template.json", "processor_config.json":
        # Most models have no template, and their settings need no parsing.
        if not value and name in files and b'"chat_template"' in whole(files[name]):
            value = json_in(files, name).get(_KEY)
    if isinstance(value, list):
        value = {e.get("name"): e.get("template") for e in value if isinstance(e, dict)}
    if not isinstance(value, dict):
        value = {"default": value}
    return {k: v for k, v in value.items() if str(k).isidentifier() and v and isinstance(v, str)}


def with_templates(files: SideFiles, templates: Templates) -> dict[str, File | bytes]:
    """Older loaders read tokenizer_config.json, and newer ones prefer the Jinja files."""
    result = {n: file for n, file in files.items() if not CHAT_TEMPLATE_FILES.fullmatch(n)}
    for name, text in templates.items():
        path = _FILE if name == "default" else f"{_FOLDER}{name}.jinja"
        result[path] = text.encode(errors="backslashreplace")
    if not templates:
        if (settings := json_in(files, SETTINGS)).pop(_KEY, None):
            result[SETTINGS] = write_json(settings)
        return result
    value: object = [{"name": name, "template": text} for name, text in templates.items()]
    if list(templates) == ["default"]:
        value = templates["default"]
    result[SETTINGS] = write_json(json_in(files, SETTINGS) | {_KEY: value})
    if (processor := json_in(files, "processor_config.json")).pop(_KEY, None):
        result["processor_config.json"] = write_json(processor)
    return result


def main_template(templates: Templates) -> str:
    """The one that a chat without tools gets, or an empty text if there is none."""
    return templates.get("default") or next(iter(templates.values()), "")


def end_of_turn(template: str, tokens: Collection[str], special: Mapping[str, Any]) -> str | None:
    """The first of `tokens` that the template writes after the assistant's answer, if any.

    `tokens` are the tokenizer's added tokens, and `special` gives `eos_token` and the like.
    """
    # Some formats write nothing after the last answer: the next speaker's token ends the turn.
    for turns in [_QUESTION, _ANSWER], [_QUESTION, _ANSWER, _FOLLOW_UP]:
        text = rendered(template, turns, special)
        if text is None:
            return next(
                (end for end in COMMON_TURN_ENDS if end in template and end in tokens), None
            )
        after = text.partition(_ANSWER[1])[2].partition(_FOLLOW_UP[1])[0]
        if written := [token for token in tokens if token.strip() and token in after]:
            return min(written, key=lambda token: (after.index(token), -len(token)))
    return None


def same_format(a: SideFiles, b: SideFiles) -> bool:
    """Whether two models' templates write a chat alike. Their default system prompts may differ."""
    templates = [main_template(templates_in(files)) for files in (a, b)]
    specials = [special_tokens(files) for files in (a, b)]
    used = [name for name in {*specials[0], *specials[1]} if name in templates[0]]
    same_specials = all(specials[0].get(name) == specials[1].get(name) for name in used)
    if templates[0] == templates[1] and same_specials:
        return True
    chat = [_QUESTION, _ANSWER, _FOLLOW_UP]
    for turns in [_SYSTEM, *chat], chat:  # some templates refuse a system turn
        ours, theirs = (
            rendered(template, turns, special, prompt=True)
            for template, special in zip(templates, specials, strict=True)
        )
        if ours is not None and theirs is not None:
            return ours == theirs
    return False


def rendered(
    template: str,
    turns: Sequence[tuple[str, str]],
    special: Mapping[str, Any],
    prompt: bool = False,
) -> str | None:
    """The chat as text, or None if the template cannot write it."""
    plain = [{"role": role, "content": text} for role, text in turns]
    # The templates of multimodal models may take only lists of parts.
    in_parts = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns]
    for messages in plain, in_parts:
        try:
            text = _compiled(template).render(
                special, messages=messages, add_generation_prompt=prompt, tools=None, documents=None
            )
        except Exception:  # noqa: BLE001 - a template may raise anything
            continue
        if turns[-1][1] in text:
            return text
    return None


@lru_cache(maxsize=16)
def _compiled(template: str) -> jinja2.Template:
    return environment().from_string(template)


@cache
def environment() -> jinja2.Environment:
    """Jinja's sandbox, with what transformers adds to it for chat templates."""
    from jinja2.ext import Extension, loopcontrols
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Generation(Extension):
        """transformers marks what the assistant says with this tag."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, loopcontrols]
    )
    sandbox.filters["tojson"] = json.dumps
    sandbox.globals["strftime_now"] = lambda pattern: "today"
    return sandbox
