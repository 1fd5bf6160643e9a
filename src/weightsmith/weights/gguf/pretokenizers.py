"""How a tokenizer cuts up text before it merges: as tokenizer.json says it, and as GGUF does.

GGUF holds only a name, for which llama.cpp has the rules built in. So a tokenizer can be written
only if its rules are exactly those of one such name.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from weightsmith.diagnostics.text import harmless
from weightsmith.weights.io.formats.side_files import Json

SPACE = "▁"  # SentencePiece writes a space as this


class UnsupportedError(Exception):
    """A clause that says which part of a tokenizer llama.cpp lacks. Its catcher says whose."""


@dataclass(frozen=True)
class Splitting:
    """The rules of a byte-level BPE tokenizer."""

    pattern: str | None = None  # of a word; None is GPT-2's, which the byte-level step has itself
    single_digits: bool = False  # digits are cut off before anything else
    whole_words: bool = False  # a word that is a token needs no merges
    nfc: bool = False  # what its family does, though llama.cpp does not


_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = [_ENDINGS, _LEAD + r"\p{L}+"]
_CASED_WORDS = [f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"]
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_SIGNS, _SIGNS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"


def _pattern(*choices: str) -> str:
    return "|".join([*choices, r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"])


SPLITTINGS = {
    "gpt-2": Splitting(),
    "smollm": Splitting(single_digits=True),
    "llama-bpe": Splitting(_pattern(*_WORDS, _THREE_DIGITS, _SIGNS), whole_words=True),
    "dbrx": Splitting(_pattern(*_WORDS, _THREE_DIGITS, _SIGNS)),
    "qwen2": Splitting(_pattern(*_WORDS, _DIGIT, _SIGNS), nfc=True),
    "tekken": Splitting(_pattern(*_CASED_WORDS, _DIGIT, _SIGNS_AND_SLASHES), whole_words=True),
    "gpt-4o": Splitting(
        _pattern(*(f"{x}{_ENDINGS}?" for x in _CASED_WORDS), _THREE_DIGITS, _SIGNS_AND_SLASHES)
    ),
}
# Other names under which llama.cpp has the same rules.
SYNONYMS = {
    **dict.fromkeys(["phi-2", "granite-docling"], "gpt-2"),
    **dict.fromkeys(["refact", "starcoder", "command-r"], "smollm"),
    **dict.fromkeys(["llama3", "llama-v3"], "llama-bpe"),
    "smaug-bpe": "dbrx",
    "deepseek-r1-qwen": "qwen2",
    "llama4": "gpt-4o",
}

_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_DIGITS = {"type": "Digits", "individual_digits": True}
_NFC = {"type": "NFC"}
_PREFIX = {"type": "Prepend", "prepend": SPACE}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}


def steps(stage: Json | None) -> list[Json]:
    """The steps of a normalizer, pre-tokenizer or post-processor, with sequences opened."""
    if not stage:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    inner = stage.get("normalizers") or stage.get("pretokenizers") or stage.get("processors") or []
    return [step for each in inner for step in steps(each)]


def is_byte_level(outline: Json) -> bool:
    return any(step["type"] == "ByteLevel" for step in steps(outline.get("pre_tokenizer")))


def splitting_name(outline: Json) -> str:
    """llama.cpp's name for a byte-level tokenizer's rules. Only `whole_words` may differ."""
    if steps(outline.get("normalizer")) not in ([], [_NFC]):
        raise unsupported("normalizer", outline["normalizer"])
    *cuts, last = steps(outline["pre_tokenizer"])
    whole_words = bool(outline["model"].get("ignore_merges"))
    names = [name for name, rules in SPLITTINGS.items() if _follows(rules, cuts, last)]
    if not names:
        raise unsupported("pre-tokenizer", outline["pre_tokenizer"])
    return min(names, key=lambda name: SPLITTINGS[name].whole_words != whole_words)


def _follows(rules: Splitting, cuts: list[Json], last: Json) -> bool:
    if last["type"] != "ByteLevel" or last.get("add_prefix_space"):
        return False
    if rules.pattern is None:
        return bool(last.get("use_regex", True)) and cuts == _cuts(rules)
    # These patterns match all of a text, so to keep the matches is the same as to cut at them.
    keeping = [cut | {"behavior": "Removed", "invert": True} for cut in _cuts(rules)]
    return not last.get("use_regex", True) and cuts in (_cuts(rules), keeping)


def _cuts(rules: Splitting) -> list[Json]:
    if rules.pattern:
        pattern = {"Regex": rules.pattern}
        return [{"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}]
    if rules.single_digits:
        return [_DIGITS]
    return []


def byte_level_stages(rules: Splitting) -> Json:
    """The parts of a tokenizer.json that come before and after its model."""
    every_step = [*_cuts(rules), _BYTES | {"use_regex": rules.pattern is None}]
    return {
        "normalizer": _NFC if rules.nfc else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": every_step},
        "decoder": _BYTES,
    }


def space_prefix(outline: Json) -> str:
    """When a SentencePiece-style tokenizer puts a space before a text: always, first or never.

    Special tokens cut a text into parts. `first` puts the space only at the very start.
    """
    normalizing, cuts = steps(outline.get("normalizer")), steps(outline.get("pre_tokenizer"))
    if normalizing not in ([], [_MARK_SPACES], [_PREFIX, _MARK_SPACES]):
        raise unsupported("normalizer", outline["normalizer"])
    if normalizing:
        # Gemma cuts at spaces, of which its normalizer has left none.
        if all(cut["type"] == "Split" and cut["pattern"] == {"String": " "} for cut in cuts):
            return "always" if _PREFIX in normalizing else "never"
    elif [(cut["type"], cut.get("replacement"), cut.get("split")) for cut in cuts] == [
        ("Metaspace", SPACE, False)
    ]:
        return str(cuts[0].get("prepend_scheme", "always"))
    raise unsupported("pre-tokenizer", outline.get("pre_tokenizer"))


def sentencepiece_stages(has_prefix: bool) -> Json:
    """The parts of a tokenizer.json that come before and after its model."""
    normalizing: list[Json] = [_MARK_SPACES]
    decoding: list[Json] = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if has_prefix:
        normalizing.insert(0, _PREFIX)
        decoding.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizing},
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": decoding},
    }


def unsupported(part: str, value: Any) -> UnsupportedError:
    shown = harmless(json.dumps(value, ensure_ascii=False))
    return UnsupportedError(f"its {part} is {shown:.600}, which is not among those supported")
