"""Data in files."""

from __future__ import annotations

import os
from pathlib import Path

from weightsmith.data.sources.tables import SUFFIXES, Table
from weightsmith.data.splits import Phase, Splits, by_phase
from weightsmith.errors import InputError, listing, suggestion, warn


def files(
    path: Path | None = None,
    train: Path | None = None,
    valid: Path | None = None,
    test: Path | None = None,
) -> Splits:
    """JSON Lines, JSON, CSV, TSV, Parquet or text. `path` is the training file, or a folder of
    files named train, valid (or val, validation, dev, eval) and test. Or name each file."""
    paths = {} if path is None else _in_folder(path) if path.is_dir() else {Phase.TRAIN: path}
    paths |= {phase: file for phase, file in zip(Phase, (train, valid, test), strict=True) if file}
    if not paths:
        found = f"{path} has no file such as train.jsonl or train.csv. " if path else ""
        raise InputError(f"{found}Name the training file with `path` or `train`.")
    tables = {str(phase): Table(existing(file)) for phase, file in paths.items()}
    digests = (tables[phase].digest for phase in (Phase.TRAIN, Phase.VALID) if phase in tables)
    return Splits(**tables, digest="".join(digests))


def existing(path: Path) -> Path:
    if not os.path.exists(path):
        hint = suggestion(path.name, os.listdir(path.parent)) if os.path.isdir(path.parent) else ""
        raise InputError(
            f"There is no {path}, neither in the working directory nor beside the config.{hint}"
        )
    return path


def _in_folder(folder: Path) -> dict[Phase, Path]:
    readable = [file for file in sorted(folder.iterdir()) if file.suffix.lower() in SUFFIXES]
    advice = "Name the files with `train`, `valid` and `test` instead of `path`."
    names = by_phase((file.name for file in readable), folder, advice, lambda x: Path(x).stem)
    found = {phase: folder / name for phase, name in names.items()}
    kinds = {file.suffix for file in found.values()}
    if unused := [f.name for f in readable if f.suffix in kinds and f not in found.values()]:
        warn(f"Only train, valid and test are read from {folder}, and not {listing(unused)}.")
    return found
