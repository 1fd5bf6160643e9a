"""What `torch.distributed.checkpoint` writes: an index of chunks, and the files that hold them."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from weightsmith.diagnostics.errors import InputError, warn
from weightsmith.runtime.fs.files import File
from weightsmith.weights.io.formats.pickles import (
    LimitedReader,
    Placeholder,
    Unpickler,
    attributes,
    items_of,
)
from weightsmith.weights.io.formats.pytorch import TorchArchive, counts, parsing, shape_of
from weightsmith.weights.io.formats.safetensors import read_safetensors
from weightsmith.weights.io.formats.side_files import Json
from weightsmith.weights.io.sharded.joining import COPY_AGAIN, Chunk, joined, require_ranks
from weightsmith.weights.io.sharded.names import Keys, model_entries
from weightsmith.weights.roles import token_embedding
from weightsmith.weights.tensor.dtypes import DType
from weightsmith.weights.tensor.files import Folder, StoredTensor
from weightsmith.weights.tensor.lazy import LazyTensor, Reader, Shape

INDEX_FILE = re.compile(r"(?:__(\d{1,9}))?\.metadata")  # numbered, if each rank wrote its own
SAFETENSORS_SHARD = re.compile(r"shard-(\d{1,9})-model-\d+-of-\d+\.safetensors")
_DATA_FILE = ".distcp"
_MAX_STEPS = 40_000_000  # a chunk takes about 50 instructions, and the optimizer has chunks too
_OFFSETS = "DCP_SHARDING_INFO"  # in the metadata of a safetensors file


def read_distributed(folder: Folder) -> dict[str, LazyTensor]:
    indexes = [_Index(folder.file(name)) for name in _index_files(folder)]
    paths = {name: keys for index in indexes for name, keys in index.paths.items()}
    shapes = {name: shape for index in indexes for name, shape in index.shapes.items()}
    scalars = {name for name, shape in shapes.items() if not shape}
    data = _DataFiles(folder)
    tensors = {}
    for stored, name in model_entries(folder.label, paths, scalars).items():
        chunks = [chunk for index in indexes for chunk in index.chunks(stored, data)]
        tensors[name] = joined(f"{stored} in {indexes[0].file.label}", shapes[stored], chunks)
    return tensors


def _index_files(folder: Folder) -> list[str]:
    if ".metadata" in folder.names:
        return [".metadata"]
    ranks = {int(m[1]) for m in map(INDEX_FILE.fullmatch, folder.names) if m}
    if not ranks:
        raise InputError(
            f"{folder.label} lacks the hidden file .metadata, which says what its {_DATA_FILE} "
            "files hold. Saving writes it last, and a copy with * leaves it out."
        )
    writers = (re.fullmatch(r"__(\d{1,9})_\d+\.distcp", name) for name in folder.names)
    count = 1 + max(ranks | {int(match[1]) for match in writers if match})
    require_ranks(folder, ranks, count, "__{}.metadata")
    return [f"__{rank}.metadata" for rank in sorted(ranks)]


def _no_storage(reference: object) -> object:
    raise ValueError("an index refers to a storage")


class _Index:
    def __init__(self, file: File) -> None:
        self.file = file
        self.shapes: dict[str, Shape] = {}
        self.paths: dict[str, Keys] = {}
        self._entries: dict[str, dict[str, Any]] = {}
        self._places: dict[tuple[str, Shape], Any] = {}
        with parsing(file):
            self._take(attributes(Unpickler(_no_storage, _MAX_STEPS).load(LimitedReader(file))))

    def _take(self, index: dict[str, Any]) -> None:
        # The keys of the nested dictionaries tell exactly where the model's own names begin.
        nesting = dict(items_of(index.get("planner_data") or {}))
        for name, entry in items_of(index["state_dict_metadata"]):
            if not isinstance(name, str) or not isinstance(entry, Placeholder):
                raise ValueError("an entry is not well-formed")
            if entry.name.endswith("BytesStorageMetadata") or "_extra_state" in name:
                continue  # a pickled value, such as a learning rate
            name.encode()  # refuses lone surrogates
            self._entries[name] = attributes(entry)
            self.shapes[name] = shape_of(self._entries[name]["size"])
            self.paths[name] = _keys(name, nesting.get(name))
        for key, place in items_of(index["storage_data"]):
            chunk = attributes(key)
            if isinstance(chunk["fqn"], str) and chunk.get("offset") is not None:
                self._places[chunk["fqn"], counts(chunk["offset"])] = place

    def chunks(self, name: str, data: _DataFiles) -> Iterator[Chunk]:
        if name not in self._entries:
            return
        with parsing(self.file):
            dtype = self._dtype(name)
            for chunk in map(attributes, self._entries[name]["chunks"]):
                offsets, shape = counts(chunk["offsets"]), shape_of(chunk["sizes"])
                place = attributes(self._places[name, offsets])
                if place.get("transform_descriptors"):
                    raise InputError(
                        f"{name} in {self.file.label} was compressed or otherwise transformed by "
                        "an extension of torch's writer. Save the checkpoint without extensions."
                    )
                yield Chunk(offsets, data.chunk(name, shape, dtype, place))

    def _dtype(self, name: str) -> DType:
        match self._entries[name]["properties"]:
            case Placeholder(state=(Placeholder(kind), *_) | {"dtype": Placeholder(kind)}):
                if (own := kind.removeprefix("torch.")) in DType.__members__:
                    return DType[own]
                raise InputError(f"{name} in {self.file.label} has the unsupported type {own!r}.")
        raise ValueError(f"{name} has no type")


def _keys(name: str, recorded: object) -> Keys:
    if isinstance(recorded, tuple | list) and 1 < len(recorded) <= len(name):
        keys = tuple(str(key) for key in recorded if isinstance(key, str | int))
        if ".".join(keys) == name:
            return keys
    # It was flat when it was saved. An optimizer's state still shows by its usual names.
    if match := re.fullmatch(r"(?:app\.)?(optim\w*)\.((?:state|param_groups)\..+)", name):
        return "optimizer", match[2]
    return (name,)


class _DataFiles:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._files: dict[str, File] = {}
        self._safetensors: dict[tuple[str, int], dict[str, LazyTensor]] = {}

    def chunk(self, name: str, shape: Shape, dtype: DType, place: dict[str, Any]) -> LazyTensor:
        file = self._file(place["relative_path"])
        start, length = counts([place["offset"], place["length"]])
        if start + length > file.size:
            raise InputError(
                f"{file.label} is cut short: it has {file.size:,} bytes, and a chunk of {name} "
                f"should end at {start + length:,}. {COPY_AGAIN}"
            )
        chunk = _SavedChunk(name, shape, dtype, file, start, length)
        if chunk.nbytes > length:
            raise ValueError(f"a chunk of {name} is larger than its place")
        if chunk.nbytes < length:
            return chunk
        # With no room for an archive round the values, this is the other layout: all the chunks
        # give the place of one safetensors file, which follows the pickled values.
        if (file.label, start) not in self._safetensors:
            self._safetensors[file.label, start] = read_safetensors(file, start)[0]
        return _as_listed(self._safetensors[file.label, start].get(name), chunk)

    def _file(self, name: object) -> File:
        if not isinstance(name, str) or "/" in name or name not in self._folder.names:
            raise InputError(
                f"{self._folder.label} lacks {name!s:.200}, which its .metadata lists. {COPY_AGAIN}"
            )
        if name not in self._files:
            self._files[name] = self._folder.file(name)
        return self._files[name]


class _SavedChunk(StoredTensor):
    """A `torch.save` of one tensor. There may be 100,000, so each is parsed only to be read."""

    def __init__(
        self, name: str, shape: Shape, dtype: DType, file: File, offset: int, length: int
    ) -> None:
        super().__init__(name, shape, dtype, file, offset)
        self._length = length

    def open(self) -> Reader:
        with parsing(self.file):
            archive = TorchArchive(self.file, self.offset, self._length)
            return _as_listed(archive.tensor(self.name, archive.root), self).open()


def _as_listed(found: LazyTensor | None, listed: LazyTensor) -> LazyTensor:
    if found is None or found.shape != listed.shape or found.dtype is not listed.dtype:
        raise InputError(f"{listed.origin} is not what .metadata describes. {COPY_AGAIN}")
    return found


def read_safetensors_shards(folder: Folder, config: Json | None) -> dict[str, LazyTensor]:
    """The files of `HuggingFaceStorageWriter`. They have no index, and each gives its offsets."""
    matches = [m for m in map(SAFETENSORS_SHARD.fullmatch, sorted(folder.names)) if m]
    chunks: defaultdict[str, list[Chunk]] = defaultdict(list)
    for file in (folder.file(match[0]) for match in matches):
        stored, metadata = read_safetensors(file)
        try:
            places = json.loads(metadata[_OFFSETS])
            for name, tensor in stored.items():
                chunks[name].append(Chunk(shape_of(places[name]["saved_offsets"]), tensor))
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise InputError(
                f"{file.label} is damaged: it does not say where its chunks belong. {COPY_AGAIN}"
            ) from error
    numbers = {int(match[1]) for match in matches}
    if absent := next((n for n in range(1, max(numbers)) if n not in numbers), None):
        raise InputError(f"{folder.label} lacks the files of shard-{absent:05d}. {COPY_AGAIN}")
    paths = {name: _keys(name, None) for name in chunks}
    tensors = {
        name: joined(f"{name} in {folder.label}", _bounds(chunks[name]), chunks[name])
        for name in model_entries(folder.label, paths, set())
    }
    _check_last_shard(folder, tensors, config or {}, max(numbers))
    return tensors


def _bounds(chunks: list[Chunk]) -> Shape:
    ends = [map(sum, zip(x.offsets, x.tensor.shape, strict=False)) for x in chunks]
    return tuple(map(max, zip(*ends, strict=False)))


def _check_last_shard(
    folder: Folder, tensors: dict[str, LazyTensor], config: Json, count: int
) -> None:
    """Without the last ranks' files, the tensors would have no gaps, and only be shorter."""
    embedding, rows = token_embedding(tensors), config.get("vocab_size")
    if embedding is None or not isinstance(rows, int):
        warn(
            f"{folder.label} does not record how many ranks wrote it. Check that its {count} "
            "shards are all of them."
        )
    elif tensors[embedding].shape[:1] < (rows,):
        raise InputError(
            f"{folder.label} seems to lack the files of shard-{count + 1:05d}: {embedding} has "
            f"fewer than the config's {rows:,} rows. {COPY_AGAIN}"
        )
