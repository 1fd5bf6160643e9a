"""A text file's last line, by which a later run knows that nobody has edited it."""

from __future__ import annotations

import hashlib
from pathlib import Path

_SEAL = b"\n# weightsmith replaces this file only while it is unchanged: "


def seal_digest(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:16]


def sealed(text: bytes) -> bytes:
    """For a format in which `#` begins a comment."""
    return text + _SEAL + seal_digest(text).encode() + b"\n"


def is_unedited(path: Path) -> bool:
    text = path.read_bytes()
    return text == sealed(text.rpartition(_SEAL)[0])
