"""The folders under `checkpoints/`. Each appears whole or not at all, and is checked when read."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from weightsmith._version import VERSION
from weightsmith.diagnostics.errors import InputError, warn
from weightsmith.runtime.fs import system
from weightsmith.runtime.fs.destination import staged_folder
from weightsmith.runtime.fs.writing import as_output_error
from weightsmith.training.checkpoints.encoding import Distant, decode, encode
from weightsmith.weights.io.formats.safetensors import lay_out
from weightsmith.weights.io.sharded.own import FORMAT, MANIFEST, STATE, TENSORS, manifest_checksum
from weightsmith.weights.tensor.torch_tensors import TorchTensor, raw_bytes

_FINISHED = ".finished"
_NAME = re.compile(r"step-(\d{8,})(?:\.(\d+))?")
_DEBRIS = re.compile(r"\.step-[\d.]+\.(weightsmith|removed)")


class _DamagedError(Exception):
    pass


@dataclass(frozen=True)
class Stored:
    folder: Path
    header: dict[str, Any]

    def read(self, *parts: str) -> dict[str, Any]:
        """The tensors view the file, so only what is copied from them takes memory."""
        if not self.folder.is_dir():
            raise InputError(f"This rank cannot see {self.folder}. Use storage that all share.")
        encoded = json.loads((self.folder / STATE).read_bytes())
        tensors = load_file(self.folder / TENSORS)
        return {part: decode(encoded[part], tensors) for part in parts}


class CheckpointFolder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def latest(self, step: int | None = None) -> Stored | None:
        """The newest whole one, of that step if one is given. Damaged ones are set aside."""
        for place, folder in reversed(self._all().items()):
            if step in (None, place[0]):
                try:
                    return Stored(folder, _verified(folder))
                except _DamagedError as damage:
                    aside = self._unused(f"damaged-{folder.name}")
                    with as_output_error(aside):
                        folder.rename(aside)
                    warn(f"Skipping the checkpoint {folder}, as {damage}. It is now {aside.name}.")
        return None

    def write(self, step: int, header: Mapping[str, Any], parts: Mapping[str, Any]) -> Path:
        tensors: dict[str, torch.Tensor | Distant] = {}
        encoded = {
            name: encode(part, tensors, f"The state of the {name}") for name, part in parts.items()
        }
        out = self.folder / f"step-{step:08d}"
        # Another of the same step goes beside the first, so that nothing is ever replaced.
        if taken := [again for own, again in self._all() if own == step]:
            out = out.with_name(f"{out.name}.{max(taken) + 1}")
        size = sum(_like(x).nbytes for x in tensors.values())
        with staged_folder(
            out, size=size, inputs=[], overwrite=False, sync=True, foreign_entries=lambda _: []
        ) as staged:
            contents = {TENSORS: _safetensors(tensors), STATE: [json.dumps(encoded).encode()]}
            files = {name: _write(staged / name, chunks) for name, chunks in contents.items()}
            manifest = {
                "format": FORMAT,
                "weightsmith": VERSION,
                "step": step,
                **header,
                "sha256": files,
            }
            manifest["checksum"] = manifest_checksum(manifest)
            _write(staged / MANIFEST, [json.dumps(manifest, indent=1).encode()])
        return out

    def prune(self, keep_last: int, best_step: int | None) -> None:
        folders = self._all()
        newest = {step: folder for (step, _), folder in folders.items()}
        kept = list(newest.values())[-keep_last:]
        if best_step in newest:
            kept.append(newest[best_step])
        try:
            self._remove(folder for folder in folders.values() if folder not in kept)
        except OSError as error:
            warn(f"Cannot remove an old checkpoint from {self.folder}: {error.strerror}.")

    def clear(self) -> None:
        (self.folder.parent / _FINISHED).unlink(missing_ok=True)
        self._remove(self._all().values())
        for entry in self._damaged():
            system.remove_tree(entry)

    def mark_finished(self, step: int, export: str) -> None:
        with as_output_error(self.folder):
            (self.folder.parent / _FINISHED).write_text(f"{step} {export}")

    def finished(self) -> list[str]:
        """The step at which the model was last written, and which weights it got."""
        with suppress(OSError, ValueError):
            return (self.folder.parent / _FINISHED).read_text().split()
        return []

    def has_any(self) -> bool:
        """Whether a run has saved here, even if nothing of that is whole."""
        return bool(self._all()) or bool(self._damaged())

    def _damaged(self) -> list[Path]:
        return list(self.folder.glob("damaged-step-*"))

    def _remove(self, folders: Iterable[Path]) -> None:
        for folder in folders:  # renamed first, so that none is left half there
            folder.rename(folder.with_name(f".{folder.name}.removed"))
        for entry in self.folder.iterdir():
            if _DEBRIS.fullmatch(entry.name):
                system.remove_tree(entry)

    def _all(self) -> dict[tuple[int, int], Path]:
        with as_output_error(self.folder):
            names = os.listdir(self.folder) if self.folder.is_dir() else []
        matches = filter(None, map(_NAME.fullmatch, names))
        return dict(sorted(((int(m[1]), int(m[2] or 0)), self.folder / m[0]) for m in matches))

    def _unused(self, name: str) -> Path:
        while os.path.lexists(self.folder / name):
            name += "-again"
        return self.folder / name


def _like(tensor: torch.Tensor | Distant) -> torch.Tensor:
    return tensor.like if isinstance(tensor, Distant) else tensor


def _safetensors(tensors: Mapping[str, torch.Tensor | Distant]) -> Iterator[Any]:
    """A tensor at a time, so that a device's state is never all in the host's memory."""
    header, offsets = lay_out(
        {name: TorchTensor(_like(x), name) for name, x in tensors.items()}, {}
    )
    yield header
    for name in sorted(offsets, key=offsets.__getitem__):
        tensor = tensors[name]
        if isinstance(tensor, Distant):
            tensor = tensor.fetch()
        yield raw_bytes(tensor)


def _write(path: Path, chunks: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for chunk in chunks:
            digest.update(chunk)
            file.write(chunk)
    return digest.hexdigest()


def _verified(folder: Path) -> dict[str, Any]:
    try:
        try:
            manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
            is_newer = manifest["format"] > FORMAT
            is_intact = is_newer or manifest["checksum"] == manifest_checksum(manifest)
        except (ValueError, LookupError, TypeError, RecursionError):
            is_newer = is_intact = False
        if is_newer:
            raise InputError(
                f"{folder} is in format {manifest['format']}. Upgrade weightsmith for it."
            )
        if not is_intact:
            raise _DamagedError(f"its {MANIFEST} is damaged")
        for name in STATE, TENSORS:
            with (folder / name).open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != manifest["sha256"][name]:
                    raise _DamagedError(f"its {name} is damaged: the checksum does not match")
    except (FileNotFoundError, NotADirectoryError) as error:
        raise _DamagedError(f"it is damaged: {Path(error.filename).name} is missing") from error
    except OSError as error:  # which may pass, so the checkpoint is not given up
        raise InputError(
            f"Cannot read {folder}: {error.strerror}. Mend that, or move it away."
        ) from error
    return manifest
