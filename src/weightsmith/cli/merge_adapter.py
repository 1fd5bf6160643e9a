"""`merge --adapter`."""

from __future__ import annotations

import argparse
from typing import Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--adapter", action="store_true", help="write an adapter, and not a model")


def run(options: argparse.Namespace, overrides: dict[str, Any]) -> list[str]:
    """Return what there is to say of the adapter that was written."""
    raise NotImplementedError
