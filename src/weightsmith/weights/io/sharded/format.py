"""Telling the folder of a training checkpoint by the names of its files."""

from __future__ import annotations

import re
from collections.abc import Iterable

from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.io.formats.format import FolderFormat
from weightsmith.weights.io.formats.side_files import STANDARD_NAME
from weightsmith.weights.io.weight_files import is_weight_file
from weightsmith.weights.tensor.files import Folder

_SIGN = re.compile(
    r"(__\d+)?\.metadata|__\d+_\d+\.distcp|shard-\d+-model-\d+-of-\d+\.safetensors"
    r"|model_world_size_\d+_rank_\d+\.pt|(\w+_)?mp_rank_\d+_(model|optim)_states\.pt"
)
_OURS = {"manifest.json", "state.json", "state.safetensors"}


class ShardedFormat(FolderFormat):
    def detect(self, folder: Folder) -> bool:
        return bool(_places(folder.names))

    def read(self, folder: Folder) -> Checkpoint:
        # Imported late, as most runs need none of these parsers.
        from weightsmith.weights.io.sharded.reading import read_training_checkpoint

        return read_training_checkpoint(folder, _places(folder.names))


def _places(names: Iterable[str]) -> list[str]:
    """The subfolders that hold a checkpoint's shards. The folder itself has the empty name."""
    paths = [name.rpartition("/") for name in names]
    top = {name for place, _, name in paths if not place}
    if any(map(STANDARD_NAME.fullmatch, top)):  # a trainer has saved the whole model too
        return []
    if len(top & _OURS) > 1 or any(map(_SIGN.fullmatch, top - {".metadata"})):
        return [""]
    if any(map(is_weight_file, top - {"data.pt"})):  # that is verl's data loader
        return []
    places = {place for place, _, name in paths if _SIGN.fullmatch(name)}
    return sorted(place for place in places if "/" not in place and not place.startswith("optim"))
