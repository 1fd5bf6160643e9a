"""A model's tokenizer files, and what they tell without being parsed."""

from __future__ import annotations

from weightsmith.weights.files import File
from weightsmith.weights.formats.side_files import (
    TOKENIZER_FILES,
    Json,
    SideFiles,
    added_tokens,
    read_json,
)

TOKENIZER = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
ADDED = "added_tokens.json"
GENERATION = "generation_config.json"
_WITHOUT_VOCABULARY = (SETTINGS, ADDED, "special_tokens_map.json", "normalizer.json")
_CHUNK = 1 << 20


def vocabulary_files(files: SideFiles) -> list[str]:
    """The files that hold the tokens. With none, the model has no tokenizer."""
    if TOKENIZER in files:
        return [TOKENIZER]
    return sorted(n for n in files if TOKENIZER_FILES.fullmatch(n) and n not in _WITHOUT_VOCABULARY)


def json_in(files: SideFiles, name: str) -> Json:
    return read_json(files[name]) if name in files else {}


def size_of(file: File | bytes) -> int:
    return len(file) if isinstance(file, bytes) else file.size


def chunk(file: File | bytes, start: int) -> bytes:
    return file[start : start + _CHUNK] if isinstance(file, bytes) else file.read(start, _CHUNK)


def whole(file: File | bytes) -> bytes | bytearray:
    """The content, without the second copy that `File.read` makes."""
    if isinstance(file, bytes):
        return file
    file.open().read_into(0, data := bytearray(file.size))
    return data


def same_bytes(a: File | bytes | None, b: File | bytes | None) -> bool:
    if a is None or b is None or a is b:
        return a is b
    starts = range(0, size_of(a), _CHUNK)
    return size_of(a) == size_of(b) and all(chunk(a, at) == chunk(b, at) for at in starts)


def same_tokens(a: SideFiles, b: SideFiles) -> bool:
    """Whether the files show at a glance that two tokenizers give the same ids."""
    names = {*vocabulary_files(a), *vocabulary_files(b), ADDED}
    if not all(same_bytes(a.get(name), b.get(name)) for name in names):
        return False
    if same_bytes(a.get(SETTINGS), b.get(SETTINGS)):
        return True
    ours, theirs = (json_in(files, SETTINGS).get("added_tokens_decoder") for files in (a, b))
    return ours == theirs


def ids_needed(files: SideFiles) -> int:
    """One more than the highest id of an added token."""
    return max(added_tokens(files).values(), default=-1) + 1
