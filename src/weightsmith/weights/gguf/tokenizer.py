"""A model's tokenizer, chat templates, stop tokens and sampling settings as GGUF metadata."""

from __future__ import annotations

import re

import numpy as np

from weightsmith.diagnostics.errors import InputError, WeightsmithNote, listing, warn
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.gguf.container import Metadata
from weightsmith.weights.gguf.pretokenizers import UnsupportedError
from weightsmith.weights.gguf.tokenizer_models import TokenizerModel, TokenType, filler, read_model
from weightsmith.weights.io.formats.side_files import GENERATION, Json, vocabulary_files
from weightsmith.weights.vocabulary.chat_templates import Templates, main_template, templates_in
from weightsmith.weights.vocabulary.files import json_in, special_tokens
from weightsmith.weights.vocabulary.stops import ids_in_config, stop_ids, with_end_of_turn

PREFIX = "tokenizer.ggml."
TEMPLATE = "tokenizer.chat_template"
# transformers' names for tokens and settings, and GGUF's.
NAMED_TOKENS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "pad_token": "padding_token_id",
}
SAMPLING = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}
FURTHER_STOPS = ("eot_token_id", "eom_token_id")  # llama.cpp has no list of stop tokens
ALL_STOPS = "eos_token_ids"  # Ollama has

# In a model with such a name, llama.cpp drops the white space after each added token but these.
# It fails to load such a model if one of these, or `</s>`, is missing.
PHI3_NAME = re.compile(r"(phi)-?(3)", re.IGNORECASE)
PHI3_KEEPS_SPACE = ("<unk>", "<s>", "<|endoftext|>")

# llama.cpp stops at these whatever the file says.
_KNOWN_STOPS = {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>"}
_KNOWN_STOPS |= {"<|endoftext|>", "<|end_of_text|>"}


def tokenizer_metadata(checkpoint: Checkpoint, rows: int, name: str = "model") -> Metadata:
    """The keys for an embedding of `rows` rows. The model's `name` affects how it tokenizes."""
    if not vocabulary_files(checkpoint.files):
        raise InputError(
            f"{checkpoint.name} has no tokenizer, which a GGUF file needs. Put its tokenizer.json "
            "beside the weights, or lend it one with `weightsmith convert --base MODEL`."
        )
    try:
        return _metadata(checkpoint, rows, name)
    except InputError:
        raise
    except UnsupportedError as error:
        raise InputError(
            f"The tokenizer of {checkpoint.name} cannot be written as GGUF: {error}. llama.cpp "
            "would give the model other tokens than it knows, so save it as safetensors."
        ) from error
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as error:
        cause = error if isinstance(error, ValueError) else "its entries are not as expected"
        raise InputError(
            f"Cannot read the tokenizer of {checkpoint.name} from "
            f"{listing(vocabulary_files(checkpoint.files))}: {cause}. Mend or replace it."
        ) from error


def _metadata(checkpoint: Checkpoint, rows: int, name: str) -> Metadata:
    model = read_model(checkpoint.files, checkpoint.name)
    templates = templates_in(checkpoint.files)
    _fit(model, rows, main_template(templates))
    metadata: Metadata = {"general.name": _name(name, model, main_template(templates))}
    metadata |= _sampling(json_in(checkpoint.files, GENERATION))

    keys = model.keys | _special_ids(checkpoint, model)
    keys |= {"add_bos_token": model.first is not None, "add_eos_token": model.last is not None}
    keys |= {"tokens": model.tokens, "token_type": np.array(model.types, np.int32)}
    if model.scores is not None:
        keys["scores"] = np.array(model.scores, np.float32)
    # This fails on half of a character, which JSON can hold and GGUF cannot.
    "".join([*model.tokens, *templates.values()]).encode()
    metadata |= {PREFIX + key: value for key, value in keys.items()}
    if model.differences:
        warn(
            f"llama.cpp will not split every text as the tokenizer of {checkpoint.name} does: "
            f"{'; '.join(model.differences)}.",
            WeightsmithNote,
        )
    return metadata | _template_keys(templates)


def _fit(model: TokenizerModel, rows: int, template: str) -> None:
    """Give each row a token. An added token without a row is dropped, unless chats need it."""
    for at, token in enumerate(model.tokens[rows:], rows):
        is_used = at in (model.first, model.last) or token in template
        if model.types[at] != TokenType.UNUSED and (at not in model.added or is_used):
            raise InputError(
                f"The tokenizer's token {token!r:.80} has the id {at:,}, but the model's "
                f"embedding has only {rows:,} rows. Give the model its own tokenizer."
            )
        del model.ids[token]
    missing = range(len(model.tokens), rows)
    model.tokens = model.tokens[:rows] + [filler(at) for at in missing]
    model.types = model.types[:rows] + [TokenType.UNUSED] * len(missing)
    if model.scores is not None:
        model.scores = model.scores[:rows] + [0.0] * len(missing)
    for at in missing:
        while model.tokens[at] in model.ids:
            model.tokens[at] += "_"


def _name(name: str, model: TokenizerModel, template: str) -> str:
    """A name that mentions Phi-3 if, and only if, the tokenizer strips spaces as Phi-3's does."""
    stripping = {entry["content"] for entry in model.added.values() if entry["rstrip"]}
    is_phi3 = bool(stripping) and stripping.isdisjoint(PHI3_KEEPS_SPACE)
    is_phi3 = is_phi3 and all(token in model.ids for token in ("</s>", *PHI3_KEEPS_SPACE))
    unmatched = {entry["content"] for entry in model.added.values() if entry["lstrip"]}
    if not is_phi3:
        unmatched |= stripping
    if in_chats := sorted(token for token in unmatched if token in template):
        model.differences.append(f"it keeps the white space beside {listing(map(repr, in_chats))}")
    if not is_phi3:
        return PHI3_NAME.sub(r"\1 \2", name)
    if PHI3_NAME.search(name):
        return name
    return f"{name} (Phi-3)"


def _special_ids(checkpoint: Checkpoint, model: TokenizerModel) -> Metadata:
    files, config, rows = checkpoint.files, checkpoint.config, len(model.tokens)
    texts, in_config = special_tokens(files), ids_in_config(config)
    ids: dict[str, int] = {}
    for name, key in NAMED_TOKENS.items():
        if texts.get(name) in model.ids:
            ids[key] = at = model.ids[texts[name]]
            # transformers treats these as special, whatever their flags say.
            if model.types[at] != TokenType.UNKNOWN:
                model.types[at] = TokenType.CONTROL
    if model.first is not None:
        ids["bos_token_id"] = model.first
    if model.last is not None:
        ids["eos_token_id"] = model.last

    stops = [at for at in stop_ids(with_end_of_turn(files, config), config) if 0 <= at < rows]
    if "eos_token_id" not in ids and not stops:
        raise InputError(
            f"{checkpoint.name} names no token that ends a text, so llama.cpp would stop at a "
            "wrong one. Set `eos_token` in its tokenizer_config.json."
        )
    eos = ids.setdefault("eos_token_id", next(iter(stops), 0))
    # Without this key, llama.cpp would take some ordinary token.
    bos = in_config.get("bos_token_id")
    ids.setdefault("bos_token_id", bos if type(bos) is int and 0 <= bos < rows else eos)

    stops = list(dict.fromkeys(stops or [eos]))
    further = [at for at in stops if at != eos]
    further.sort(key=lambda at: model.tokens[at] in _KNOWN_STOPS)
    ids |= dict(zip(FURTHER_STOPS, further, strict=False))
    left_over = [model.tokens[at] for at in further[len(FURTHER_STOPS) :]]
    if unknown := [token for token in left_over if token not in _KNOWN_STOPS]:
        warn(
            f"{checkpoint.name} has more stop tokens than llama.cpp takes from a file, so it will "
            f"not stop at {listing(map(repr, unknown))}. Give these as `stop` in your requests."
        )
    return {key: np.uint32(at) for key, at in ids.items()} | {ALL_STOPS: np.array(stops, np.int32)}


def _sampling(generation: Json) -> Metadata:
    if generation.get("do_sample") is False:
        generation = generation | {"temperature": 0}
    metadata: Metadata = {}
    for name, key in SAMPLING.items():
        value = generation.get(name)
        if isinstance(value, int | float) and 0 <= value < 1 << 31:
            metadata[key] = np.int32(value) if name == "top_k" else np.float32(value)
    return metadata


def _template_keys(templates: Templates) -> Metadata:
    if not templates:
        return {}
    metadata: Metadata = {TEMPLATE: main_template(templates)}
    if names := sorted(set(templates) - {"default"}):
        metadata[f"{TEMPLATE}s"] = names
        metadata |= {f"{TEMPLATE}.{name}": templates[name] for name in names}
    return metadata
