"""A subfolder, or one file, of a Hub repository as a folder of its own."""

from __future__ import annotations

import posixpath
from collections.abc import Set
from pathlib import Path

from weightsmith.diagnostics.errors import InputError, suggestion
from weightsmith.runtime.fs.files import File
from weightsmith.weights.io.formats.side_files import is_main_file, refuse_one_shard
from weightsmith.weights.tensor.files import Folder, LocalFolder


class HubPart(Folder):
    """What `path` names within a repository, or within a part of one.

    For a file, `entry` is its name. It stands alone, unless it is the main weight file of its
    folder, whose config and tokenizer are then its own.
    """

    def __init__(self, parent: Folder, path: str) -> None:
        known = parent.names | parent.uncached
        self.entry: str | None = None
        directory = path
        if path in known:
            directory, self.entry = posixpath.split(path)
        self._parent = parent
        self._prefix = posixpath.join(directory, "")
        self.revision = parent.revision
        self.location = parent.location / directory
        self.names = self._within(parent.names)
        self.uncached = self._within(parent.uncached)

        name, revision = _name_and_revision(parent)
        self.hub_name: str = f"{name}/{path}"
        self.label = self.hub_name + revision
        self._is_alone = False
        if self.entry:
            refuse_one_shard(self.entry, self.label)
            if self.entry in self.uncached:
                parent.file(path).path()  # raises, and says how to get it
            if not is_main_file(self.entry):
                self._is_alone = True
                self.names, self.uncached = frozenset([self.entry]), frozenset()
        elif not self.names:
            raise _missing(parent, path)

    def _within(self, names: Set[str]) -> frozenset[str]:
        prefix = self._prefix
        return frozenset(name.removeprefix(prefix) for name in names if name.startswith(prefix))

    def file(self, name: str) -> File:
        return self._parent.file(self._prefix + name)

    def if_unknown(self, name: str) -> File | None:
        if self._is_alone:
            return None
        return self._parent.if_unknown(self._prefix + name)


def subfolder(folder: Folder, name: str) -> Folder:
    if folder.revision:
        return HubPart(folder, name)
    inner = LocalFolder(folder.location / name)
    inner.label = str(Path(folder.label, name))
    return inner


def named_file(folder: Folder) -> str | None:
    """The file in it that the user named, if it was opened by the name of a file on the Hub."""
    if isinstance(folder, HubPart):
        return folder.entry
    return None


def hub_name(folder: Folder) -> str:
    """`owner/name`, with any path within that repository, and with no revision."""
    return _name_and_revision(folder)[0]


def _name_and_revision(folder: Folder) -> tuple[str, str]:
    """The two parts of its label. A file's name may hold an @, but a repository's may not."""
    name = folder.label.partition("@")[0]
    if isinstance(folder, HubPart):
        name = folder.hub_name
    return name, folder.label.removeprefix(name)


def _missing(parent: Folder, path: str) -> InputError:
    known = parent.names | parent.uncached
    if parent.if_unknown(path) or any(name.startswith(f"{path}/") for name in known):
        return InputError(
            f"The Hugging Face cache has no {path} of {parent.label}, and the Hub is not in "
            "reach. Check the name, and run this once online."
        )
    places = {*known, *map(posixpath.dirname, known)}
    return InputError(f"{parent.label} has no file or folder {path}.{suggestion(path, places)}")
