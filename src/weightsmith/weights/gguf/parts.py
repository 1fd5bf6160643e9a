"""A GGUF model's metadata and tensors as they are stored, be it in one file or in several."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from weightsmith.diagnostics.errors import InputError, with_place
from weightsmith.diagnostics.text import harmless
from weightsmith.runtime.fs.files import File, LocalFile
from weightsmith.runtime.fs.json_files import refuse_lfs_pointer
from weightsmith.weights.gguf.blocks import BlockType
from weightsmith.weights.gguf.container import (
    Container,
    Metadata,
    damaged,
    read_container,
    read_first_keys,
)
from weightsmith.weights.gguf.decoding import stored_tensor
from weightsmith.weights.tensor.lazy import LazyTensor

_FIRST_PART = re.compile(r"(?:.*/)?(.*)-00001-of-(\d{5})(\.gguf)", re.IGNORECASE)


@dataclass(frozen=True)
class GgufSource:
    metadata: Metadata
    tensors: dict[str, LazyTensor]  # by GGUF's names
    sizes: Counter[BlockType]  # how many elements are of each type


def holds_adapter(metadata: Metadata) -> bool:
    return str(metadata.get("general.type")) == "adapter"


def is_adapter_file(path: Path) -> bool:
    refuse_lfs_pointer(file := LocalFile(path))
    if "general.type" not in (metadata := read_first_keys(file)):  # keys may come in any order
        metadata = read_container(file).metadata
    return holds_adapter(metadata)


def read_stored(file: File) -> GgufSource:
    first = read_container(file)
    stored = GgufSource(first.metadata, {}, Counter())
    _add_tensors(stored, file, first)
    for number, name in enumerate(_other_parts(file, first.metadata), 1):
        refuse_lfs_pointer(part := _sibling(file, name))
        container = read_container(part)
        if _split(container.metadata, "no") != number:
            raise damaged(part, f"it does not hold part {number + 1} of the model")
        _add_tensors(stored, part, container)
    if _split(first.metadata, "tensors.count") not in (0, len(stored.tensors)):
        raise damaged(file, "its parts do not hold as many tensors as it says")
    return stored


def _sibling(file: File, name: str) -> File:
    if isinstance(file, LocalFile):
        return LocalFile(file.path().with_name(name), str(Path(file.label).with_name(name)))
    from weightsmith.weights.io.hub import HubFile

    assert isinstance(file, HubFile)
    return file.sibling(name)


def _split(metadata: Metadata, key: str) -> int:
    value = metadata.get(f"split.{key}")
    return int(value) if isinstance(value, np.integer) else 0


def _other_parts(file: File, metadata: Metadata) -> list[str]:
    if (count := _split(metadata, "count")) <= 1:
        return []
    match = _FIRST_PART.fullmatch(file.label)
    if _split(metadata, "no") or not match or int(match[2]) != count:
        raise InputError(
            f"{file.label} is only one of a model's {count:,} files. Name the first, which must "
            f"end in -00001-of-{count:05d}.gguf and have the others beside it."
        )
    return [f"{match[1]}-{number:05d}-of-{match[2]}{match[3]}" for number in range(2, count + 1)]


def _add_tensors(stored: GgufSource, file: File, container: Container) -> None:
    extents = []
    for name, (shape, code, offset) in container.tensors.items():
        if name in stored.tensors:
            raise damaged(file, f"it holds {name:.80}, as an earlier part does")
        try:
            kind = BlockType.of_code(code)
        except InputError as error:
            raise with_place(error, file.label) from None
        tensor = stored_tensor(harmless(name[:120]), shape, kind, file, offset)
        stored.tensors[name] = tensor
        stored.sizes[kind] += tensor.size
        extents.append((offset, offset + kind.nbytes(tensor.size), name))
    for (_, end, name), (start, _, other) in itertools.pairwise(sorted(extents)):
        if start < end:
            raise damaged(file, f"the tensors {name:.80} and {other:.80} overlap")
