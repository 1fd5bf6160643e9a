"""CSV and TSV files, as spreadsheets and people write them."""

from __future__ import annotations

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

from weightsmith.config.documents import decode_text
from weightsmith.data.sources.decimal_marks import Record, respell_numbers
from weightsmith.errors import InputError, listing, warn

_DELIMITERS = ",;\t|"
_NUMBER = re.compile(r"\s*[-+]?(\d+([.,]\d{3})*([.,]\d*)?|\.\d+)([eE][-+]?\d+)?\s*")
_TOTAL = re.compile(
    r"\s*((grand )?tota(ls?|le|al)|sum(me|m?a)?|gesamt(summe)?|somme)[:\s]*", re.IGNORECASE
)
_MISSING = "", "-", "?", "na", "n/a", "nan", "none", "null"
_ROUNDING = 0.01  # a spreadsheet adds up the values, and writes them rounded
_LOOKED_AT = 100  # rows


def column_name(name: str) -> str:
    return name.strip().lower()


def read_delimited(raw: bytes, path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row, with its first line."""
    text = decode_text(raw, path)
    if hint := re.match(r'"?sep=(.)"?\r?\n', text, re.IGNORECASE):  # as Excel reads and writes
        text, delimiter = "\n" + text[hint.end() :], hint[1]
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
    names, records = _under_header(records, path)
    if delimiter == ";":
        respell_numbers(records, names, path)
    if _ends_in_total(records):
        warn(f"{path}, line {records.pop()[0]}: This row is a total, so it is left out.")
    for line, cells in records:
        if any(map(str.strip, cells[len(names) :])) or any(names[len(cells) :]):
            raise InputError(
                f"{path}, line {line}: This row has {len(cells)} cells, and the header "
                f"{len(names)}. Put text that holds {delimiter!r} in double quotes."
            )
        yield line, {n: cell for n, cell in zip(names, cells, strict=False) if n}


def _under_header(records: list[Record], path: Path) -> tuple[list[str], list[Record]]:
    """The columns' names, and the records below them."""
    # A title above the header has one cell filled, where the rows below have several.
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in records[:_LOOKED_AT]]
    start = [count > 1 for count in filled].index(True) if _commonest(filled) > 1 else 0
    (line, header), *records = records[start:]
    names = [column_name(name) for name in header]
    if _begins_with_header(records):
        (second_line, second), *records = records
        pairs = list(zip_longest(names, map(column_name, second), fillvalue=""))
        # The upper row names groups of columns, or else the lower one gives units.
        is_grouped = _repeated(names) or any(lower and not upper for upper, lower in pairs)
        if is_grouped:
            line, names = second_line, [lower or upper for upper, lower in pairs]
        warn(
            f"{path}, line {second_line}: This row has words above columns of numbers, so it is "
            f"taken as a second header. The columns are: {listing(filter(None, names), 8)}."
        )
    if repeated := _repeated(names):
        raise InputError(
            f"{path}, line {line}: The header names the column {repeated[0]!r:.60} twice. It must "
            "name each column once."
        )
    return names, records


def _repeated(names: list[str]) -> list[str]:
    return [name for name, count in Counter(filter(None, names)).items() if count > 1]


def _begins_with_header(records: list[Record]) -> bool:
    """One word above numbers may be a bad sample, so it takes two."""
    rows = [cells for _, cells in records[:_LOOKED_AT]]
    if len(rows) < 4 or any(_NUMBER.fullmatch(cell) for cell in rows[0]):
        return False
    columns = zip_longest(*rows[:-1], fillvalue="")  # the last may be a total
    above_numbers = (top for top, *rest in columns if all(map(_NUMBER.fullmatch, rest)))
    return sum(column_name(top) not in _MISSING for top in above_numbers) > 1


def _ends_in_total(records: list[Record]) -> bool:
    """A sample's text may be "total" too, so a number in the row must bear that out."""
    if len(records) < 3 or not any(map(_TOTAL.fullmatch, last := records[-1][1])):
        return False
    above = [cells for _, cells in records[:-1]]

    def number(cell: str) -> float | None:
        is_number = _NUMBER.fullmatch(cell) and cell.count(".") < 2
        return float(cell.replace(",", "")) if is_number else None

    for place, total in enumerate(map(number, last)):
        if total:
            parts = (number(cell) or 0 for cells in above for cell in cells[place : place + 1])
            if total == len(above) or math.isclose(total, sum(parts), rel_tol=_ROUNDING):
                return True
    return False


def _records(text: str, delimiter: str, path: Path, quoted: bool = True) -> Iterator[Record]:
    """Each that is not blank."""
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
    unquoted = re.sub(r'"[^"]*"', '""', start)
    lines = [line for line in unquoted.splitlines()[:_LOOKED_AT] if line.strip()]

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
