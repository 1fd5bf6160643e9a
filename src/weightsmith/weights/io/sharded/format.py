"""The folders of sharded training checkpoints."""

from __future__ import annotations

from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.io.formats.format import FolderFormat
from weightsmith.weights.tensor.files import Folder


class ShardedFormat(FolderFormat):
    def detect(self, folder: Folder) -> bool:
        return False

    def read(self, folder: Folder) -> Checkpoint:
        raise NotImplementedError
