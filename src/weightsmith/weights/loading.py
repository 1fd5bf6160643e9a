"""Turning whatever names or holds a model into a checkpoint."""

from __future__ import annotations

import os
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

from weightsmith.errors import InputError
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.locations import Location, local_path, not_found
from weightsmith.weights.stored import open_stored
from weightsmith.weights.wrapping import is_module, lazy_tensors


def load(source: Any, *, revision: str | None = None) -> Checkpoint:
    """Open a model lazily. Only headers and the config are read now.

    `source` is a folder, a safetensors or PyTorch file, a Hub id with an optional `@revision`,
    a mapping of torch tensors or NumPy arrays, or an `nn.Module`. A path that exists is never
    taken for a Hub id. Live tensors are not copied, so a later change to them shows.
    """
    if isinstance(source, Checkpoint):
        return source
    if isinstance(source, str):
        return Loader().load(source if revision is None else Location(source, revision))
    if isinstance(source, os.PathLike):
        if not local_path(os.fspath(source)):
            raise not_found(os.fspath(source))
        return Loader().load(Location(os.fspath(source)))
    if is_module(source):
        from weightsmith.weights.live import load_module

        return load_module(source)
    if isinstance(source, Mapping):
        return Checkpoint(lazy_tensors(source), name="a state dict")
    raise InputError(
        f"Cannot load a {type(source).__name__}. Give a path, a Hub id, a mapping of tensors or "
        "an nn.Module."
    )


class Loader:
    """Gives one object for one model, however it is spelt, so that it is read only once."""

    def __init__(self, beside: Path | None = None) -> None:
        self.named: dict[str, Checkpoint] = {}  # these win over paths
        self._beside = beside
        self._loaded: dict[Hashable, Checkpoint] = {}

    def load(self, model: str | Location | Checkpoint, lora: Location | None = None) -> Checkpoint:
        if isinstance(model, str):
            model = Location(model, literal=False)
        return model if isinstance(model, Checkpoint) else self._open(model)

    def _open(self, location: Location) -> Checkpoint:
        if location.name in self.named:
            return self.named[location.name]
        location = location.parsed(self._beside)
        path = local_path(location.name, self._beside)
        key = path.resolve() if path else location
        if key not in self._loaded:
            stored = open_stored(location, self._beside)
            self._loaded[key] = self._loaded.setdefault(stored.locations, stored)
        return self._loaded[key]
