"""What earlier runs have left in an experiment's folder."""

from __future__ import annotations

import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from weightsmith.diagnostics.errors import WeightsmithNote, listing, warn
from weightsmith.experiments.expert_folder import KEPT
from weightsmith.experiments.export_settings import EXPORTS
from weightsmith.experiments.folder import ModelCodec, OutputFolder
from weightsmith.fusion.cache import REFINED
from weightsmith.profiling.attach.extras import written_in
from weightsmith.weights.io.output.layout import foreign_entries
from weightsmith.weights.io.output.record import RECIPE

_CHEAP_SECONDS = 30  # refined weights that took less are made again when they are needed


def tidy(folder: OutputFolder, merges: Iterable[str], exports: Iterable[str]) -> None:
    """Remove what nothing needs, or would pass for this run's. What took long is only named."""
    kept = sorted([*folder.path.glob(f"{KEPT}/[!.]*"), *folder.cache.folder.glob("training-*")])
    with suppress(OSError):  # the run is done, and must count
        for file in written_in(folder.path):  # `--profile` writes this run's after it
            file.unlink()
        for path, seconds in _spent_weights(folder):
            if seconds < _CHEAP_SECONDS:
                shutil.rmtree(path)
            else:
                kept.append(path)
    if kept:
        folder.say(
            f"Kept from runs with other settings, which would use them again: {listing(kept)}. "
            "Delete those folders to free the space."
        )
    current = {folder.place("merges", name) for name in merges}
    current |= {folder.path / path for path in exports}
    found = {*folder.path.glob("merges/[!.]*"), *folder.path.glob(f"{EXPORTS}/[!.]*")}
    if old := sorted(x for x in found - current if x.suffix != ".Modelfile"):
        warn(f"These are of earlier runs, and may be out of date: {listing(old)}.", WeightsmithNote)


def _spent_weights(folder: OutputFolder) -> Iterator[tuple[Path, float]]:
    """The refined weights that a run wrote, this one did not use, and no merge's recipe names,
    with the seconds that they took."""
    recipes = b"".join(x.read_bytes() for x in folder.path.glob(f"merges/*/{RECIPE}"))
    for path in folder.path.glob(f"{REFINED}/*"):
        key = path.name.rpartition("-")[2]  # its start, which YAML has no need to escape
        if (
            path.name in folder.used
            or not re.fullmatch("[0-9a-f]{8}", key)
            or key.encode() in recipes
        ):
            continue
        for file in folder.cache.folder.glob(f"{key}*.json"):
            found = folder.cache.get(file.stem, ModelCodec(folder, path))
            if found and not foreign_entries(path):
                yield path, found.record["seconds"]
