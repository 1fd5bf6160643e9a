"""CSV and TSV files, as spreadsheets and people write them."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from weightsmith.config.documents import decode_text
from weightsmith.errors import InputError

_DELIMITERS = ",;\t|"
_NUMBER_WITH_COMMA = re.compile(r"\s*([-+]?\d+(,\d+)?([eE][-+]?\d+)?)?\s*")


def column_name(name: str) -> str:
    return name.strip().lower()


def read_delimited(raw: bytes, path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row, with its first line."""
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
    names = [column_name(name) for name in header]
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
