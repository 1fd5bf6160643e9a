"""Importance matrices, in both formats of `llama-imatrix`.

One holds, for each column of each weight matrix, the squared inputs that it met on some text.
Only the ratios within a matrix matter, so it makes no difference whether those are sums or means.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from weightsmith.diagnostics.errors import InputError, counted, listing, warn
from weightsmith.diagnostics.text import harmless
from weightsmith.runtime.fs.files import File, LocalFile
from weightsmith.runtime.fs.json_files import refuse_lfs_pointer
from weightsmith.weights.gguf.blocks import BlockType
from weightsmith.weights.gguf.container import MAGIC, MAX_ENTRIES, damaged, read_container
from weightsmith.weights.gguf.decoding import stored_tensor
from weightsmith.weights.gguf.mixes import stays_float32
from weightsmith.weights.tensor.dtypes import Array
from weightsmith.weights.tensor.lazy import LazyTensor, Shape
from weightsmith.weights.tensor.structure import View

_SUMS, _COUNTS = ".in_sum2", ".counts"
_LONGEST_NAME = 1024
_MAKE_ONE = "Make one with llama-imatrix, from this model or from another of the same shape."


def read_imatrix(path: Path, shapes: Mapping[str, Shape]) -> dict[str, LazyTensor]:
    """For each tensor that the file covers: a row of importances, or one for each expert.

    They stay on disk until they are used, since those of a large mixture take hundreds of MB.
    """
    if not path.is_file():
        raise InputError(f"There is no file {path} to use as an importance matrix. {_MAKE_ONE}")
    file = LocalFile(path)
    refuse_lfs_pointer(file)
    if file.read(0, len(MAGIC)) == MAGIC:
        entries = _gguf_entries(file)
    else:
        entries = _dat_entries(file)
    if "output.weight" not in shapes:  # it was measured on a copy whose embeddings were not tied
        entries.pop("output.weight", None)

    importances: dict[str, LazyTensor] = {}
    for name, entry in entries.items():
        if name not in shapes:
            raise _of_another_model(file, f"it has {name:.80}, which this model lacks")
        shape = math.prod(shapes[name][:-2]), shapes[name][-1]
        if entry.size != math.prod(shape):
            cause = f"it has {entry.size:,} values for {name}, which needs {math.prod(shape):,}"
            raise _of_another_model(file, cause)
        values = _values(entry)
        if not (np.isfinite(values) & (values >= 0)).all():
            raise damaged(file, f"its values for {name} are negative or not finite")
        importances[name] = View(entry, shape)
    _check_coverage(file, importances, shapes)
    return importances


def _values(entry: LazyTensor) -> Array:
    values = np.empty(entry.size, np.float32)
    entry.open()(0, values)
    return values


def _gguf_entries(file: File) -> dict[str, LazyTensor]:
    """Each entry is two tensors: the sums, and how many tokens each expert saw.

    An expert that saw none has sums of zero, so the encoder counts all its columns alike.
    """
    tensors = read_container(file).tensors
    if not any(name.endswith(_SUMS) for name in tensors):
        raise InputError(f"{file.label} is a GGUF file, but not an importance matrix. {_MAKE_ONE}")
    stored = {}
    for name, (shape, code, offset) in tensors.items():
        if code != BlockType.F32.code:
            raise damaged(file, f"{name:.80} is not float32")
        stored[name] = stored_tensor(name, shape, BlockType.F32, file, offset)
    entries = {}
    for name in dict.fromkeys(x.removesuffix(_SUMS).removesuffix(_COUNTS) for x in stored):
        if name + _SUMS not in stored or name + _COUNTS not in stored:
            raise damaged(file, f"it lacks the sums or the counts of {name:.80}")
        entries[name] = stored[name + _SUMS]
    return entries


def _dat_entries(file: File) -> dict[str, LazyTensor]:
    """The older format: a count, and for each entry its name, its calls and its values."""
    position = 0

    def refusal() -> InputError:
        return InputError(
            f"{file.label} is not an importance matrix, or is cut short or damaged near byte "
            f"{position:,}. {_MAKE_ONE}"
        )

    def skip(count: int) -> int:
        nonlocal position
        if position + count > file.size:
            raise refusal()
        position += count
        return position - count

    def number(least: int, most: int) -> int:
        value = int.from_bytes(file.read(skip(4), 4), "little", signed=True)
        if not least <= value <= most:
            raise refusal()
        return value

    entries = {}
    for _ in range(number(1, MAX_ENTRIES)):
        length = number(1, _LONGEST_NAME)
        name = file.read(skip(length), length).decode(errors="replace")
        if name in entries:
            raise refusal()
        skip(4)
        count = number(1, file.size)
        entries[name] = stored_tensor(name, (count,), BlockType.F32, file, skip(4 * count))
    if position < file.size:  # most end with the number of chunks and the name of the text
        skip(4)
    if position < file.size:
        skip(number(0, file.size))
    return entries


def _check_coverage(
    file: File, importances: Mapping[str, LazyTensor], shapes: Mapping[str, Shape]
) -> None:
    def layer_of(name: str) -> str:
        return ".".join(name.split(".")[:2])

    wanted = [x for x in shapes if x.startswith("blk.") and not stays_float32(x, shapes[x])]
    missing = [name for name in wanted if name not in importances]
    covered = set(map(layer_of, importances))
    for name in missing:
        if layer_of(name) not in covered:
            raise _of_another_model(file, f"it has nothing for the layer {layer_of(name)}")
    if missing:  # older files leave out the experts of a layer unless every one was used
        warn(
            f"{file.label} has nothing for {counted(len(missing), 'tensor')}, so all their columns "
            f"count alike: {listing(missing)}."
        )


def _of_another_model(file: File, cause: str) -> InputError:
    return InputError(
        f"{file.label} is the importance matrix of another model: {harmless(cause)}. {_MAKE_ONE}"
    )
