"""Rows from JSON Lines, JSON, CSV, TSV, Parquet and text files, as people save them."""

from __future__ import annotations

import csv
import hashlib
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from weightsmith.config.documents import decode_text
from weightsmith.config.sizes import format_size
from weightsmith.errors import InputError, requiring

MAX_BYTES = 2_000_000_000
_DELIMITERS = ",;\t|"
_NUMBER_WITH_COMMA = re.compile(r"\s*([-+]?\d+(,\d+)?([eE][-+]?\d+)?)?\s*")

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
            self._rows.append({_column_name(name): value for name, value in row.items()})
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


def _column_name(name: str) -> str:
    return name.strip().lower()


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


def _delimited(raw: bytes, path: Path) -> Numbered:
    text, skipped = decode_text(raw, path), 0
    if hint := re.match(r'"?sep=(.)"?\r?\n', text, re.IGNORECASE):  # as Excel reads and writes
        text, delimiter, skipped = text[hint.end() :], hint[1], 1
    else:
        delimiter = _delimiter(text[:200_000], "\t" if path.suffix.lower() == ".tsv" else ",")
    try:
        records = list(_records(text, delimiter, path))
    except InputError:
        if delimiter != "\t":
            raise
        records = list(_records(text, delimiter, path, quoted=False))  # as many TSV files are
    if not records:
        return
    # A title above the header has one cell filled, where the rows below have several.
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in records[:100]]
    start = [count > 1 for count in filled].index(True) if _commonest(filled) > 1 else 0
    (line, header), *records = records[start:]
    names = [_column_name(name) for name in header]
    if repeated := [name for name, count in Counter(filter(None, names)).items() if count > 1]:
        raise InputError(
            f"{path}, line {line + skipped}: The header names the column {repeated[0]!r:.60} "
            "twice. The first row must name each column once."
        )
    for line, cells in records:
        if any(map(str.strip, cells[len(names) :])) or any(names[len(cells) :]):
            raise InputError(
                f"{path}, line {line + skipped}: This row has {len(cells)} cells, and the header "
                f"{len(names)}. Put text that holds {delimiter!r} in double quotes."
            )
    with_commas = {
        place
        for place, name in enumerate(names)
        if name and delimiter == ";"
        if all(_NUMBER_WITH_COMMA.fullmatch(cells[place]) for _, cells in records)
    }
    for line, cells in records:
        cells = [c.replace(",", ".") if n in with_commas else c for n, c in enumerate(cells)]
        yield line + skipped, {n: cell for n, cell in zip(names, cells, strict=False) if n}


def _records(
    text: str, delimiter: str, path: Path, quoted: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """Each record that is not blank, with its first line."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(io.StringIO(text, ""), delimiter=delimiter, quoting=quoting, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: The quotes in this row do not pair up ({error}). Within quoted "
            'text, write a quote as "".'
        ) from error


def _delimiter(start: str, usual: str) -> str:
    """The one that splits most of the first lines alike. Text in quotes does not count."""
    lines = [line for line in re.sub(r'"[^"]*"', '""', start).splitlines()[:100] if line.strip()]

    def score(delimiter: str) -> tuple[int, bool]:
        counts = [line.count(delimiter) for line in lines]
        typical = _commonest(counts)
        # Only a title may come before the header, and then the rows must leave no doubt.
        is_headed = typical in counts[:1] or len(set(counts[2:])) == 1
        return counts.count(typical) if typical and is_headed else 0, delimiter == usual

    return max(_DELIMITERS, key=score)


def _commonest(numbers: list[int]) -> int:
    counts = Counter(numbers)
    return max(counts, key=lambda number: (counts[number], number), default=0)


_READERS: dict[str, Callable[[bytes, Path], Numbered]] = {
    ".jsonl": _json,
    ".ndjson": _json,
    ".json": _json,
    ".csv": _delimited,
    ".tsv": _delimited,
    ".parquet": _parquet,
    ".txt": _text,
}
SUFFIXES = tuple(_READERS)
