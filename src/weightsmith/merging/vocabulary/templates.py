"""Chat templates: choosing one, checking it, and storing it where every loader looks."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from weightsmith.errors import InputError, suggestion
from weightsmith.merging.architecture.model import Model
from weightsmith.merging.vocabulary.files import SETTINGS, json_in, whole
from weightsmith.weights.files import File
from weightsmith.weights.formats.side_files import CHAT_TEMPLATE_FILES, SideFiles, write_json

Templates = dict[str, str]  # by name; most models have only `default`

_FILE, _FOLDER = "chat_template.jinja", "additional_chat_templates/"
_KEY = "chat_template"
_MARKER = re.compile(r"<\|\w+\|>|\[\|\w+\|\]|<\w+_of_turn>")
TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<|end|>", "[|endofturn|]", "<end_of_turn>")


def _each_turn(turn: str, prompt: str, start: str = "") -> str:
    return (
        f"{start}{{% for message in messages %}}{turn}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ '{prompt}' }}}}{{% endif %}}"
    )


_BOS = "{{ bos_token or '' }}"
NAMED = {
    "alpaca": _each_turn(
        r"{% if message.role == 'system' %}{{ message.content + '\n\n' }}"
        r"{% elif message.role == 'assistant' %}"
        r"{{ '### Response:\n' + message.content + (eos_token or '') + '\n\n' }}"
        r"{% else %}{{ '### Instruction:\n' + message.content + '\n\n' }}{% endif %}",
        r"### Response:\n",
        _BOS,
    ),
    "chatml": _each_turn(
        r"{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}",
        r"<|im_start|>assistant\n",
    ),
    "exaone": _each_turn(
        r"{% if loop.first and message.role != 'system' %}{{ '[|system|][|endofturn|]\n' }}"
        r"{% endif %}{{ '[|' + message.role + '|]' + message.content }}"
        r"{{ '\n' if message.role == 'user' else '[|endofturn|]\n' }}",
        "[|assistant|]",
    ),
    "llama3": _each_turn(
        r"{{ '<|start_header_id|>' + message.role + '<|end_header_id|>\n\n' }}"
        r"{{ message.content | trim }}<|eot_id|>",
        r"<|start_header_id|>assistant<|end_header_id|>\n\n",
        _BOS,
    ),
    "mistral": _BOS
    + (
        r"{% for message in messages %}{% if message.role == 'assistant' %}"
        r"{{ ' ' + message.content + (eos_token or '') }}{% elif message.role != 'system' %}"
        r"{{ ' [INST] ' }}{% if not loop.first and loop.previtem.role == 'system' %}"
        r"{{ loop.previtem.content + '\n\n' }}{% endif %}{{ message.content + ' [/INST]' }}"
        r"{% endif %}{% endfor %}"
    ),
}


def chosen_templates(setting: str, models: Sequence[Model]) -> Templates:
    """What `chat_template` asks for. `auto` gives nothing if no model has a template."""
    if setting.strip() == "auto":
        found = [t for model in models if (t := templates_in(model.checkpoint.files))]
        return max(found, key=found.count, default={})
    if setting.strip() in NAMED:
        return {"default": NAMED[setting.strip()]}
    if len(setting) < 20 or "{" not in setting:
        names = ["auto", *NAMED]
        raise InputError(
            f"{setting!r:.60} is not a chat template. Give one of {', '.join(names)}, or the "
            f"Jinja text itself, of at least 20 characters.{suggestion(setting, names)}"
        )
    _check_syntax(setting)
    return {"default": setting}


def _check_syntax(text: str) -> None:
    import jinja2
    from jinja2.ext import Extension, loopcontrols

    class Generation(Extension):
        """transformers marks what the assistant says with this tag."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    try:
        jinja2.Environment(extensions=[Generation, loopcontrols]).parse(text)
    except jinja2.TemplateSyntaxError as error:
        raise InputError(
            f"The chat template is not valid Jinja. Mend its line {error.lineno}: {error.message}"
        ) from error
    except RecursionError as error:
        raise InputError("The chat template is nested too deeply. Simplify it.") from error


def markers_in(templates: Templates) -> list[str]:
    """The texts in a template that are meant to be single tokens."""
    return list(dict.fromkeys(_MARKER.findall(" ".join(templates.values()))))


def has_template(files: SideFiles) -> bool:
    if any(map(CHAT_TEMPLATE_FILES.fullmatch, files)):
        return True
    return (
        SETTINGS in files
        and b'"chat_template"' in whole(files[SETTINGS])
        and bool(templates_in(files))
    )


def templates_in(files: SideFiles) -> Templates:
    """As transformers finds them: Jinja files win over JSON."""
    paths = {n.removeprefix(_FOLDER).removesuffix(".jinja"): n for n in files if _FOLDER in n}
    paths |= {"default": _FILE} if _FILE in files else {}
    if paths:
        return {name: whole(files[path]).decode(errors="replace") for name, path in paths.items()}
    value = json_in(files, SETTINGS).get(_KEY) or json_in(files, "chat_template.json").get(_KEY)
    if isinstance(value, list):
        value = {e.get("name"): e.get("template") for e in value if isinstance(e, dict)}
    named = value if isinstance(value, dict) else {"default": value}
    return {k: v for k, v in named.items() if str(k).isidentifier() and v and isinstance(v, str)}


def with_templates(files: SideFiles, templates: Templates) -> dict[str, File | bytes]:
    """Older loaders read tokenizer_config.json, and newer ones prefer the Jinja files."""
    result = {n: file for n, file in files.items() if not CHAT_TEMPLATE_FILES.fullmatch(n)}
    for name, text in templates.items():
        path = _FILE if name == "default" else f"{_FOLDER}{name}.jinja"
        result[path] = text.encode(errors="backslashreplace")
    listed = [{"name": name, "template": text} for name, text in templates.items()]
    value = templates["default"] if list(templates) == ["default"] else listed
    result[SETTINGS] = write_json(json_in(files, SETTINGS) | {_KEY: value})
    if (processor := json_in(files, "processor_config.json")).pop(_KEY, None):
        result["processor_config.json"] = write_json(processor)
    return result
