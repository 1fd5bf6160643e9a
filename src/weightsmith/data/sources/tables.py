"""Rows from JSON Lines, JSON, CSV, TSV, Parquet and text files, as people save them."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from weightsmith.config.documents import decode_text
from weightsmith.config.sizes import format_size
from weightsmith.data.sources.delimited import column_name, read_delimited
from weightsmith.errors import InputError, listing, requiring

MAX_BYTES = 2_000_000_000

Row = dict[str, Any]
Numbered = Iterator[tuple[int, Row]]


class Table:
    """A file's rows, in memory. Column names are in lower case."""

    in_memory = True

    def __init__(self, path: Path) -> None:
        if (read := _READERS.get(path.suffix.lower())) is None:
            raise InputError(
                f"Cannot tell the format of {path}. Use one of: {', '.join(SUFFIXES)}."
            )
        try:
            if path.stat().st_size > MAX_BYTES:
                raise InputError(
                    f"{path} is over {format_size(MAX_BYTES)}, too large to hold in memory. Read "
                    "it with `type: huggingface`, which leaves it on the disk."
                )
            raw = path.read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        self.path = path
        self._numbers: list[int] = []
        self._rows: list[Row] = []
        for number, row in read(raw, path):
            self._numbers.append(number)
            self._rows.append(named := {column_name(name): x for name, x in row.items()})
            if len(named) < len(row):
                raise InputError(
                    f"{self.sample_id(-1)}: Two of the columns {listing(row, 12)} differ only in "
                    "letter case or spacing. Rename one."
                )
        if not self._rows:
            raise InputError(f"{path} has no rows. Fill it, or leave that split out.")
        self.names: list[Any] = list(dict.fromkeys(name for row in self._rows for name in row))
        self.digest = hashlib.sha256(raw).hexdigest()

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Row:
        return self._rows[index]

    def sample_id(self, index: int) -> str:
        unit = "row" if self.path.suffix.lower() in (".parquet", ".json") else "line"
        return f"{self.path}, {unit} {self._numbers[index]}"

    def column(self, key: str) -> list[Any]:
        return [row.get(key) for row in self._rows]


def _lines(raw: bytes, path: Path) -> Iterator[tuple[int, str]]:
    lines = re.split(r"\r\n?|\n", decode_text(raw, path))
    return ((number, line) for number, line in enumerate(lines, 1) if line.strip())


def _text(raw: bytes, path: Path) -> Numbered:
    return ((number, {"text": line}) for number, line in _lines(raw, path))


def _parsed(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where}: This is not valid JSON: {error}. Mend or remove it.") from error


def _object(value: Any, where: str) -> Row:
    if not isinstance(value, dict):
        raise InputError(f'{where}: A row is an object such as {{"text": ...}}, not {value!r:.40}.')
    return value


def _json(raw: bytes, path: Path) -> Numbered:
    if (text := decode_text(raw, path)).lstrip().startswith("["):
        for number, row in enumerate(_parsed(text, str(path)), 1):
            yield number, _object(row, f"{path}, row {number}")
    else:
        for number, line in _lines(raw, path):
            where = f"{path}, line {number}"
            yield number, _object(_parsed(line, where), where)


def _parquet(raw: bytes, path: Path) -> Numbered:
    with requiring():
        import pyarrow.parquet

    try:
        return enumerate(pyarrow.parquet.read_table(pyarrow.BufferReader(raw)).to_pylist(), 1)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a whole Parquet file: {error} Save it again.") from error


_READERS: dict[str, Callable[[bytes, Path], Numbered]] = {
    ".jsonl": _json,
    ".ndjson": _json,
    ".json": _json,
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".parquet": _parquet,
    ".txt": _text,
}
SUFFIXES = tuple(_READERS)
