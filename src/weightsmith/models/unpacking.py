"""transformers builds from folders, so a GGUF model is given one while it is loaded."""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from weightsmith.diagnostics.errors import WeightsmithNote
from weightsmith.weights.io.locations import Location
from weightsmith.weights.loading import load


def is_gguf(path: str) -> bool:
    """A file here or on the Hub, or a folder that holds such files and no config."""
    if Path(path).is_dir():
        return not Path(path, "config.json").exists() and any(Path(path).glob("*.gguf"))
    return Location(path, literal=False).parsed().name.lower().endswith(".gguf")


@contextmanager
def unpacked(path: str, with_weights: bool) -> Iterator[str]:
    with warnings.catch_warnings():
        # Whoever runs a quantised file means to, and needs no note that it is one.
        warnings.simplefilter("ignore", WeightsmithNote)
        checkpoint = load(path)
    if not with_weights:
        checkpoint = replace(checkpoint, tensors={})
    with tempfile.TemporaryDirectory(prefix="weightsmith-") as scratch:
        yield str(checkpoint.save(Path(scratch, "model"), fsync=False, allow_nonfinite=True))
