"""The GGUF container: typed metadata and a table of tensors, followed by the tensors' bytes."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from weightsmith.diagnostics.errors import InputError
from weightsmith.diagnostics.text import harmless
from weightsmith.runtime.fs.files import File
from weightsmith.weights.tensor.lazy import Shape

# A str, a bool, a list[str], or a NumPy scalar or array, whose dtype is its GGUF type.
Value = Any
Metadata = dict[str, Value]

MAGIC = b"GGUF"
ALIGNMENT = 32  # of each tensor's first byte, unless the metadata gives another
MAX_HEADER_BYTES = 1 << 28  # the largest vocabularies take 16 MB
MAX_ENTRIES = 1 << 20  # keys, or tensors
MAX_TEXTS = 1 << 22  # in all the lists together
MAX_DIMENSIONS = 4

_CHUNK_BYTES = 1 << 20
_LENGTH = struct.Struct("<Q")  # of a text
_TEXT, _LIST = 8, 9  # the two types of value that are not numbers
_NUMBERS: dict[int, np.dtype[Any]] = {
    0: np.dtype("u1"),
    1: np.dtype("i1"),
    2: np.dtype("<u2"),
    3: np.dtype("<i2"),
    4: np.dtype("<u4"),
    5: np.dtype("<i4"),
    6: np.dtype("<f4"),
    7: np.dtype("?"),
    10: np.dtype("<u8"),
    11: np.dtype("<i8"),
    12: np.dtype("<f8"),
}
_NUMBER_CODES = {dtype: code for code, dtype in _NUMBERS.items()}


class TensorInfo(NamedTuple):
    shape: Shape  # row-major, which is the reverse of the file's order
    code: int  # ggml's number for the type of its elements
    offset: int


@dataclass(frozen=True)
class Container:
    metadata: Metadata
    tensors: dict[str, TensorInfo]  # with offsets from the start of the file


def aligned(offset: int, alignment: int = ALIGNMENT) -> int:
    return offset + -offset % alignment


def damaged(file: File, cause: str) -> InputError:
    return InputError(f"{file.label} is damaged: {harmless(cause)}. Download or save it again.")


def header(metadata: Mapping[str, Value], tensors: Mapping[str, TensorInfo]) -> bytes:
    """All that precedes the tensors' bytes. Their offsets are given from the end of this."""
    data = bytearray(MAGIC + struct.pack("<IQQ", 3, len(tensors), len(metadata)))
    for key, value in metadata.items():
        data += _text_bytes(key) + _value_bytes(value)
    for name, (shape, code, offset) in tensors.items():
        data += _text_bytes(name)
        data += struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), code, offset)
    return bytes(data.ljust(aligned(len(data)), b"\0"))


def _text_bytes(text: str) -> bytes:
    data = text.encode(errors="surrogateescape")
    return _LENGTH.pack(len(data)) + data


def _value_bytes(value: Value) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", _TEXT) + _text_bytes(value)
    if isinstance(value, list):
        data = bytearray(struct.pack("<IIQ", _LIST, _TEXT, len(value)))
        for text in value:
            data += _text_bytes(text)
        return bytes(data)
    numbers = np.asarray(value)
    code = _NUMBER_CODES[numbers.dtype]
    if numbers.ndim:
        return struct.pack("<IIQ", _LIST, code, numbers.size) + numbers.tobytes()
    return struct.pack("<I", code) + numbers.tobytes()


def read_container(file: File) -> Container:
    """Read the header. How many bytes a tensor takes is for its reader to check."""
    cursor = _Cursor(file)
    tensor_count, key_count = _counts(file, cursor)
    metadata: Metadata = {}
    for _ in range(key_count):
        key = cursor.text()
        if key in metadata:
            raise damaged(file, f"it gives {key:.80} twice")
        metadata[key] = cursor.value(key)
    tensors: dict[str, TensorInfo] = {}
    for _ in range(tensor_count):
        name = cursor.text()
        if name in tensors:
            raise damaged(file, f"it lists the tensor {name:.80} twice")
        tensors[name] = cursor.tensor(name)

    alignment = metadata.get("general.alignment", np.uint32(ALIGNMENT))
    if not isinstance(alignment, np.integer) or alignment < 1 or int(alignment).bit_count() != 1:
        raise damaged(file, "its general.alignment is not a power of two")
    start = aligned(cursor.position, int(alignment))
    for name, info in tensors.items():
        if info.offset % int(alignment):
            raise damaged(file, f"the tensor {name:.80} is not aligned")
        if start + info.offset > file.size:
            raise damaged(file, f"it is truncated, as it ends before the tensor {name:.80}")
        tensors[name] = info._replace(offset=start + info.offset)
    return Container(metadata, tensors)


def read_first_keys(file: File) -> Metadata:
    """The metadata before the tokenizer's, which is most of a header and slow to read."""
    cursor = _Cursor(file)
    _, key_count = _counts(file, cursor)
    metadata: Metadata = {}
    for _ in range(key_count):
        if (key := cursor.text()).startswith("tokenizer."):
            break
        metadata[key] = cursor.value(key)
    return metadata


def _counts(file: File, cursor: _Cursor) -> tuple[int, int]:
    """Of the tensors and of the keys, from the start of the file."""
    if cursor.take(4) != MAGIC:
        raise damaged(file, "it does not start as a GGUF file does")
    _check_version(file, cursor.integer(4))
    tensor_count, key_count = cursor.integer(8), cursor.integer(8)
    if max(tensor_count, key_count) > MAX_ENTRIES:
        raise damaged(file, f"it claims {tensor_count:,} tensors and {key_count:,} settings")
    return tensor_count, key_count


def _check_version(file: File, version: int) -> None:
    if version in (2 << 24, 3 << 24):
        raise InputError(f"{file.label} is a big-endian GGUF file. Use a little-endian copy.")
    if version not in (2, 3):
        raise InputError(
            f"{file.label} is in version {version} of GGUF, or is damaged. Only versions 2 and 3 "
            "can be read. Download or convert the model again."
        )


class _Cursor:
    """Reads a header from its start, and checks each length before it allocates that much."""

    def __init__(self, file: File) -> None:
        self.position = 0
        self._file = file
        self._chunk = b""
        self._chunk_start = 0
        self._texts = 0

    def take(self, count: int) -> bytes:
        start = self.position - self._chunk_start
        if start + count > len(self._chunk):
            self._expect(count)
            self._chunk = self._file.read(self.position, max(count, _CHUNK_BYTES))
            self._chunk_start, start = self.position, 0
        self.position += count
        return self._chunk[start : start + count]

    def _expect(self, count: int) -> None:
        if self.position + count > self._file.size:
            raise damaged(
                self._file,
                f"it is truncated, as its header needs {self.position + count:,} bytes or more, "
                f"and it has {self._file.size:,}",
            )
        if self.position + count > MAX_HEADER_BYTES:
            raise damaged(self._file, f"its header claims over {MAX_HEADER_BYTES:,} bytes")

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def text(self) -> str:
        # Some vocabularies hold tokens that are only part of a character.
        return self.take(self.integer(8)).decode(errors="surrogateescape")

    def value(self, key: str) -> Value:
        code = self.integer(4)
        if code == _TEXT:
            return self.text()
        if code != _LIST:
            number = self._numbers(key, code, 1)[0]
            return bool(number) if isinstance(number, np.bool_) else number
        code, count = self.integer(4), self.integer(8)
        if code != _TEXT:
            return self._numbers(key, code, count)
        self._expect(8 * count)
        self._texts += count
        if self._texts > MAX_TEXTS:
            raise damaged(self._file, f"its lists claim over {MAX_TEXTS:,} texts")
        return self._text_list(count)

    def _text_list(self, count: int) -> list[str]:
        """A vocabulary is long, so the texts that lie within the chunk are cut from it directly."""
        texts: list[str] = []
        while len(texts) < count:
            texts.append(self.text())  # this reads on where the chunk ends
            chunk, at = self._chunk, self.position - self._chunk_start
            while len(texts) < count and at + 8 <= len(chunk):
                end = at + 8 + _LENGTH.unpack_from(chunk, at)[0]
                if end > len(chunk):
                    break
                texts.append(chunk[at + 8 : end].decode(errors="surrogateescape"))
                at = end
            self.position = self._chunk_start + at
        return texts

    def _numbers(self, key: str, code: int, count: int) -> Value:
        if code not in _NUMBERS:
            raise damaged(self._file, f"{key:.80} has the unknown type {code}")
        return np.frombuffer(self.take(count * _NUMBERS[code].itemsize), _NUMBERS[code])

    def tensor(self, name: str) -> TensorInfo:
        dimensions = self.integer(4)
        if dimensions > MAX_DIMENSIONS:
            raise damaged(self._file, f"the tensor {name:.80} claims {dimensions:,} dimensions")
        shape = tuple(reversed([self.integer(8) for _ in range(dimensions)]))
        if math.prod(filter(None, shape)) >= 1 << 60:
            raise damaged(self._file, f"the tensor {name:.80} has an impossibly large shape")
        return TensorInfo(shape, self.integer(4), self.integer(8))
