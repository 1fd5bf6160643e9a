"""Names for specs."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Generic, TypeVar

from weightsmith.errors import InputError, suggestion

Entry = TypeVar("Entry")


def folded(name: str) -> str:
    """One spelling for `DareTies`, `dare-ties` and `dare_ties`."""
    return re.sub(r"[\s_-]", "", name).lower()


class Registry(Generic[Entry]):
    """Entries are given as `module:attribute`, and imported when they are first looked up."""

    def __init__(self, noun: str, entries: Mapping[str, str]) -> None:
        self._noun = noun
        self._entries = dict(entries)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def canonical(self, name: str) -> str:
        for known in self._entries:
            if folded(known) == folded(name):
                return known
        hint = suggestion(name, self) or f" Choose from: {', '.join(self)}."
        raise InputError(f"There is no {self._noun} {name!r:.80}.{hint}")

    def __getitem__(self, name: str) -> Entry:
        module, _, attribute = self._entries[self.canonical(name)].partition(":")
        entry: Entry = getattr(import_module(module), attribute)
        return entry
