"""`ws.convert`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.io.writer import check_name
from weightsmith.weights.loading import load


def converted(source: Any, out: Path, dialect: str | None, base: Any) -> Checkpoint:
    check_name(out)
    return load(source)
