"""Folders of images, with a subfolder for each class."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from weightsmith.data.sources.files import existing
from weightsmith.data.splits import Phase, Splits, phase_named
from weightsmith.errors import InputError

_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")


class ImageFolder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files = [
            str(file.relative_to(folder))
            for group in _subfolders(folder)
            for file in sorted(group.rglob("*"))
            if file.suffix.lower() in _SUFFIXES
            if not any(map(_is_hidden, file.relative_to(group).parts))
        ]
        if not self._files:
            raise InputError(f"{folder} has no images laid out as CLASS/NAME.jpg. Move them so.")

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> dict[str, Any]:
        with Image.open(self.folder / self._files[index]) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I;16"):  # which `convert` would clip to white
                image = image.point(lambda value: value / 257)
            return {"image": image.convert("RGB"), "label": _class_of(self._files[index])}

    def sample_id(self, index: int) -> str:
        return str(self.folder / self._files[index])

    def column(self, key: str) -> list[str] | None:
        return list(map(_class_of, self._files)) if key == "label" else None

    def digest(self) -> str:
        """Of names and sizes, as reading every image would take too long."""
        sizes = [(name, os.lstat(self.folder / name).st_size) for name in self._files]
        return hashlib.sha256(ascii(sizes).encode()).hexdigest()


def image_folder(path: Path) -> Splits:
    """Images as `CLASS/NAME.jpg`, directly in `path` or in its folders train, valid and test."""
    if not existing(path).is_dir():
        raise InputError(
            f"{path} is not a folder. Name the one that holds a folder for each class."
        )
    named = {str(phase): child for child in _subfolders(path) if (phase := phase_named(child.name))}
    # Among other folders, `train` is a class of vehicle.
    is_split = Phase.TRAIN in named and bool(_subfolders(named[Phase.TRAIN]))
    folders = {name: ImageFolder(x) for name, x in (named if is_split else {"train": path}).items()}
    digests = (folder.digest() for phase, folder in folders.items() if phase != Phase.TEST)
    return Splits(**folders, digest="".join(sorted(digests)))


def _subfolders(folder: Path) -> list[Path]:
    return sorted(x for x in folder.iterdir() if x.is_dir() and not _is_hidden(x.name))


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX"))


def _class_of(file: str) -> str:
    return file.partition(os.sep)[0]
