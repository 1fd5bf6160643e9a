"""A run's folder."""

from __future__ import annotations

import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from weightsmith.errors import InputError, listing
from weightsmith.models.family import Family
from weightsmith.training.checkpoints.store import Store
from weightsmith.weights.formats.weight_files import STANDARD_NAME
from weightsmith.weights.output.destination import as_output_error, staged_folder

CHECKPOINTS, METRICS, MODEL, _LOCK = "checkpoints", "metrics.jsonl", "model", ".lock"


def check_folder(folder: Path) -> None:
    """Refuse a folder in which a new run would overwrite something."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise InputError(f"{nearest} is not a folder. Move it away, or choose another output.")
    if not Store(folder / CHECKPOINTS).has_any():
        refuse_to_replace(
            folder, [MODEL] if (folder / _LOCK).exists() else [MODEL, METRICS, CHECKPOINTS]
        )


def refuse_to_replace(folder: Path, names: list[str]) -> None:
    if found := [name for name in names if _has_content(folder / name)]:
        raise InputError(
            f"{folder} holds {listing(found)}, but no checkpoint to resume from. Move that away, "
            "or choose a new folder."
        )


def _has_content(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else os.path.lexists(path)


@contextmanager
def locked(folder: Path, needed: Path) -> Iterator[None]:
    """`needed` is a folder within it, which is made first."""
    with as_output_error(folder):
        needed.mkdir(parents=True, exist_ok=True)
        file = (folder / _LOCK).open("ab")
    with file:
        try:
            # Unlike flock's, this lock is not inherited by workers, which may outlive a kill.
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # other errors are of file systems that have no locks
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise InputError(
                    f"Another run is working in {folder}. Wait for it, or choose another folder."
                ) from error
        yield


def export(family: Family, folder: Path) -> None:
    """Replace `model/` wholly. Files that someone has added to it, such as a card, stay."""
    old, tensors = folder / MODEL, family.module.parameters()
    size = sum(x.nbytes for x in tensors if x.requires_grad or not family.saves_adapter)
    with staged_folder(
        old, size=size, inputs=[], overwrite=True, sync=True, foreign_entries=lambda _: []
    ) as staged:
        family.save(staged)
        for entry in old.iterdir() if old.is_dir() else ():
            if not os.path.lexists(staged / entry.name) and not STANDARD_NAME.fullmatch(entry.name):
                (shutil.copytree if entry.is_dir() else shutil.copy2)(entry, staged / entry.name)
