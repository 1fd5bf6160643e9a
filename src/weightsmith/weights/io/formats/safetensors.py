"""The safetensors format. It is parsed here because its own library cannot write at offsets."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from weightsmith.diagnostics.errors import InputError
from weightsmith.runtime.fs.files import File
from weightsmith.weights.tensor.dtypes import DType
from weightsmith.weights.tensor.files import FileTensor
from weightsmith.weights.tensor.lazy import LazyTensor, Shape

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
MAX_DIMENSIONS = 32
METADATA = "__metadata__"
_PAGE = 4096
_DTYPES = {dtype.code: dtype for dtype in DType}


def read_safetensors(file: File, skipped: int = 0) -> tuple[dict[str, LazyTensor], dict[str, str]]:
    """Return the tensors in the order of their data, and the metadata. Only the header is read.

    `skipped` counts the bytes of something else, where that comes first in the file.
    """

    def damaged(cause: str) -> InputError:
        return InputError(f"{file.label} is damaged: {cause}. Download or save it again.")

    length = int.from_bytes(file.read(skipped, 8), "little")
    data_start = skipped + 8 + length
    if file.size < data_start or not 2 <= length <= MAX_HEADER_BYTES:
        raise damaged(
            f"it is truncated or not a safetensors file, as it has {file.size:,} bytes and claims "
            f"a header of {length:,}"
        )
    try:
        text = file.read(skipped + 8, length).decode()
        header = json.loads(text, object_pairs_hook=_without_repeats)
        if not isinstance(header, dict):
            raise ValueError("it is not a JSON object")
        metadata = header.pop(METADATA, None) or {}
        if not isinstance(metadata, dict):
            raise ValueError("its metadata is not a JSON object")
        entries = [_entry(name, entry) for name, entry in header.items()]
        "".join(metadata).encode()  # its keys may become the names of tied tensors
    except NotImplementedError as error:
        raise InputError(f"{file.label}: {error}. Use the model's 16-bit weights.") from error
    except (ValueError, RecursionError) as error:
        raise damaged(f"its header is not valid: {error}") from error

    tensors: dict[str, LazyTensor] = {}
    position = 0
    for start, end, name, shape, dtype in sorted(entries, key=lambda entry: entry[:2]):
        if start != position:
            raise damaged(f"its header puts {name} at offset {start:,}, and not at {position:,}")
        tensors[name] = FileTensor(name, shape, dtype, file, data_start + start)
        position = end
    if (expected := data_start + position) != file.size:
        cause = "it is truncated" if expected > file.size else "it has trailing bytes"
        raise damaged(f"{cause}: its header describes {expected:,} bytes, but it has {file.size:,}")
    return tensors, {key: value for key, value in metadata.items() if isinstance(value, str)}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        raise ValueError("it lists a name twice")
    return mapping


def _entry(name: str, entry: object) -> tuple[int, int, str, Shape, DType]:
    name.encode()  # a lone surrogate is a ValueError here, and would be a crash later
    match entry:
        case {"dtype": str(code), "shape": [*shape], "data_offsets": [start, end]} if all(
            type(number) is int and 0 <= number < 1 << 63 for number in (*shape, start, end)
        ):
            pass
        case _:
            raise ValueError(f"{name} lacks a proper dtype, shape or data_offsets")
    if code not in _DTYPES:
        raise NotImplementedError(
            f"{name} has the type {code!r:.20}, which weightsmith cannot read"
        )
    if len(shape) > MAX_DIMENSIONS or math.prod(filter(None, shape)) >= 1 << 60:
        raise ValueError(f"{name} has an impossibly large shape")
    if (bits := _DTYPES[code].bits) < 8:
        if not shape or shape[-1] * bits % 8:
            raise NotImplementedError(f"the rows of {name}, {code} {shape}, end within a byte")
        shape[-1] = shape[-1] * bits // 8
    if (needed := math.prod(shape) * _DTYPES[code].itemsize) != end - start:
        raise ValueError(
            f"{name} is {code} {shape}, which is {needed:,} bytes, not {end - start:,}"
        )
    # Models of one family have the same names and shapes, and may have a hundred thousand.
    return start, end, sys.intern(name), _shared(*shape), _DTYPES[code]


@lru_cache(maxsize=1024)
def _shared(*shape: int) -> Shape:
    return shape


def lay_out(
    tensors: Mapping[str, LazyTensor], metadata: Mapping[str, str]
) -> tuple[bytes, dict[str, int]]:
    """Return the bytes that precede the data, and each tensor's offset in the file."""
    entries: dict[str, object] = {METADATA: dict(metadata)}
    starts, position = {}, 0
    # Widest types first, so that every element is aligned.
    for name in sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize):
        if name == METADATA:
            raise InputError(f"safetensors cannot store a tensor named {METADATA}. Rename it.")
        tensor, starts[name] = tensors[name], position
        position += tensor.nbytes
        offsets = [starts[name], position]
        shape = list(tensor.shape)
        if tensor.dtype.bits < 8:  # the header counts numbers, and not the bytes that they share
            shape[-1] = shape[-1] * 8 // tensor.dtype.bits
        entries[name] = {"dtype": tensor.dtype.code, "shape": shape, "data_offsets": offsets}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _PAGE)  # whole pages are the quickest to write
    header = len(text).to_bytes(8, "little") + text
    return header, {name: len(header) + start for name, start in starts.items()}
