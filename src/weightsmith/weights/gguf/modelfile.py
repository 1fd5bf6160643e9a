"""The Modelfile, from which `ollama create` makes a model of a GGUF file."""

from __future__ import annotations

import re

from weightsmith.diagnostics.errors import InputError, warn
from weightsmith.weights.gguf.container import Metadata
from weightsmith.weights.gguf.go_templates import go_template
from weightsmith.weights.gguf.tokenizer import ALL_STOPS, NAMED_TOKENS, PREFIX, SAMPLING, TEMPLATE
from weightsmith.weights.gguf.tokenizer_models import TokenType

_OLLAMAS_NAMES = {"repetition_penalty": "repeat_penalty"}


def modelfile(metadata: Metadata, gguf_name: str, adapter_base: str | None = None) -> bytes:
    """`metadata` is from `tokenizer_metadata`. For an adapter it is the base's, or empty."""
    if not gguf_name.isprintable():
        raise InputError(
            f"A Modelfile cannot name the file {gguf_name!r}. Choose a name without line breaks "
            "or other unprintable characters."
        )
    lines = ["# To add this model to Ollama: ollama create NAME -f THIS_FILE"]
    if adapter_base is None:
        lines.append(f"FROM ./{gguf_name}")
    else:
        name = adapter_base.rstrip("/").rpartition("/")[2].removesuffix(".gguf")
        lines.append("# FROM must name the adapter's base: its GGUF file, or its name in Ollama.")
        lines.append("FROM ./" + (re.sub(r"[^\w.-]", "-", name) or "base") + ".gguf")
        lines.append(f"ADAPTER ./{gguf_name}")
    if TEMPLATE in metadata:
        lines += _template(metadata, gguf_name)
    lines += [f'PARAMETER stop "{token}"' for token in _stops(metadata)]
    for name, key in SAMPLING.items():
        if key in metadata:
            lines.append(f"PARAMETER {_OLLAMAS_NAMES.get(name, name)} {metadata[key]!s}")
    return "".join(f"{line}\n" for line in lines).encode()


def _template(metadata: Metadata, gguf_name: str) -> list[str]:
    tokens = metadata[PREFIX + "tokens"]
    special = {
        name: tokens[metadata[PREFIX + key]]
        for name, key in NAMED_TOKENS.items()
        if PREFIX + key in metadata
    }
    added_first = special["bos_token"] if metadata[PREFIX + "add_bos_token"] else ""
    if template := go_template(metadata[TEMPLATE], special, added_first):
        return [f'TEMPLATE """{template}"""']
    warn(
        f"The chat template in {gguf_name} does not write all turns alike, so its Modelfile has "
        "no TEMPLATE. Ollama 0.30 and later use the one in the file. For an older Ollama, write "
        "a TEMPLATE into the Modelfile."
    )
    return ["# There is no TEMPLATE, so chats need Ollama 0.30 or later."]


def _stops(metadata: Metadata) -> list[str]:
    """The stop tokens that can be given as text. The GGUF file has them all, by their ids."""
    texts = []
    for at in metadata.get(PREFIX + ALL_STOPS, ()):
        token, kind = metadata[PREFIX + "tokens"][at], metadata[PREFIX + "token_type"][at]
        is_added = kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
        if is_added and token.isprintable() and '"' not in token:
            texts.append(token)
    return texts
