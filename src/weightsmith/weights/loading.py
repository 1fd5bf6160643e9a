"""Turning whatever names or holds a model into a checkpoint."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from weightsmith.errors import InputError, suggestion
from weightsmith.weights.arrays import ArrayTensor
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.files import Folder, LocalFile, LocalFolder
from weightsmith.weights.formats.side_files import find_side_files, module_folders, read_config
from weightsmith.weights.formats.weight_files import (
    INDEX,
    STANDARD_NAME,
    read_entry,
    read_modules,
    read_weight_file,
    read_weights,
)
from weightsmith.weights.tensor import LazyTensor

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_FILE_NAME = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|gguf|json)", re.IGNORECASE)


class Location(NamedTuple):
    """A path or a Hub id. Unless it is `literal`, it may end in `@revision`."""

    name: str
    revision: str | None = None
    literal: bool = True

    def split(self, beside: Path | None = None) -> tuple[str, str | None]:
        if self.literal or local_path(self.name, beside):
            return self.name, self.revision
        name, _, revision = self.name.partition("@")
        if "@" in revision:
            raise InputError(f"{self.name} is not a path that exists, and has more than one @.")
        return name, revision or None


def load(source: Any, *, revision: str | None = None) -> Checkpoint:
    """Open a model lazily. Only headers and the config are read now.

    `source` is a folder, a safetensors or PyTorch file, a Hub id with an optional `@revision`,
    a mapping of torch tensors or NumPy arrays, or an `nn.Module`. A path that exists is never
    taken for a Hub id. Live tensors are not copied, so a later change to them shows.
    """
    if isinstance(source, Checkpoint):
        return source
    if isinstance(source, str):
        return load_location(Location(source, revision, literal=revision is not None))
    if isinstance(source, os.PathLike):
        if not local_path(os.fspath(source)):
            raise _not_found(os.fspath(source))
        return load_location(Location(os.fspath(source)))
    if is_module(source):
        from weightsmith.weights.live import load_module

        return load_module(source)
    if isinstance(source, Mapping):
        return Checkpoint(lazy_tensors(source), name="a state dict")
    raise InputError(
        f"Cannot load a {type(source).__name__}. Give a path, a Hub id, a mapping of tensors or "
        "an nn.Module."
    )


def local_path(name: str, beside: Path | None = None) -> Path | None:
    """The path that a name stands for, from the working directory first, then from `beside`."""
    for spelling in (name, name.replace("\\", "/")) if name else ():
        path = Path(os.path.expanduser(spelling))
        for candidate in [path, beside / path] if beside else [path]:
            if os.path.exists(candidate):
                return candidate
    return None


def load_location(location: Location, beside: Path | None = None) -> Checkpoint:
    name, revision = location.split(beside)
    path = local_path(name, beside)
    if path is None:
        return _load_folder(_repository(name.rstrip("/"), revision))
    if path.is_dir():
        return _load_folder(LocalFolder(path))
    if path.name.endswith(INDEX) or re.fullmatch(r"(\w+_)?model\.(safetensors|bin)", path.name):
        # It is the weights of its folder, so the config and tokenizer there are its own.
        return _load_folder(LocalFolder(path.parent), path.name)
    if STANDARD_NAME.fullmatch(path.name) and not path.stem.endswith("-of-00001"):
        raise InputError(f"{path} is only one shard of a model. Name its folder instead.")
    tensors = read_weight_file(LocalFile(path))
    return Checkpoint(tensors, name=str(path), reference=str(path.absolute()))


def _repository(name: str, revision: str | None) -> Folder:
    if not _HUB_ID.fullmatch(name) or _FILE_NAME.fullmatch(name):
        raise _not_found(name)
    from weightsmith.weights.formats.hub import open_repository

    try:
        return open_repository(name, revision)
    except InputError as error:
        raise InputError(f"{error}{_similar_path(name)}") from error


def _not_found(name: str) -> InputError:
    windows = re.match(r"[A-Za-z]:[\\/]", name)
    hint = " It is a Windows path; write the model's path on this machine." if windows else ""
    return InputError(
        f"There is no file or folder {name}, and that is not a Hub id such as owner/model."
        f"{hint or _similar_path(name)}"
    )


def _similar_path(name: str) -> str:
    parent, leaf = os.path.split(name.rstrip("/"))
    try:
        return suggestion(leaf, os.listdir(parent or "."))
    except (OSError, ValueError):
        return ""


def _load_folder(folder: Folder, entry: str | None = None) -> Checkpoint:
    tensors = read_entry(folder, entry) if entry else read_weights(folder)
    config = read_config(folder)
    files = find_side_files(folder, config)
    tensors |= read_modules(folder, module_folders(files))
    name = os.path.join(folder.label, entry) if entry else folder.label
    reference = str(folder.location / (entry or ""))
    if folder.revision:
        reference = f"{folder.label.partition('@')[0]}@{folder.revision}"
    return Checkpoint(tensors, config, files, name, reference, frozenset([folder.location]))


def is_module(value: object) -> bool:
    torch = sys.modules.get("torch")  # whoever holds a module has imported it
    return torch is not None and isinstance(value, torch.nn.Module)


def is_torch_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def lazy_tensors(values: Mapping[str, Any]) -> dict[str, LazyTensor]:
    """Wrap live tensors without copying them. Those that are the same memory become tied."""
    tensors = {}
    shared: dict[Hashable, LazyTensor] = {}
    for name, value in values.items():
        if not isinstance(name, str):
            raise InputError(f"Tensor names must be strings, but one is {name!r}.")
        if name.endswith("_extra_state") and not hasattr(value, "shape"):
            continue
        try:
            tensor, place = _wrap(name, value)
        except InputError as error:
            raise InputError(f"{name}: {error}") from error
        tensors[name] = shared.setdefault(place, tensor) if tensor.size else tensor
    return tensors


def _wrap(name: str, value: Any) -> tuple[LazyTensor, Hashable]:
    if isinstance(value, LazyTensor):
        return value, value
    if is_torch_tensor(value):
        from weightsmith.weights.live import TorchTensor

        tensor = TorchTensor(value, name)
        return tensor, tensor.place
    if not isinstance(value, np.ndarray | np.generic):
        raise InputError(f"It is a {type(value).__name__}, not a torch tensor or a NumPy array.")
    array = np.asarray(value)
    place = array.ctypes.data, array.shape, array.strides, array.dtype
    return ArrayTensor(array, name=name), place
