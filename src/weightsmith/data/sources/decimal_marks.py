"""Numbers in a file with semicolons, where 1.200 and 1,200 may each be 1200 or 1.2."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from weightsmith.errors import warn

Record = tuple[int, list[str]]  # its first line, and its cells

_OTHER = {",": ".", ".": ","}
_NUMBER_WITH = {
    mark: re.compile(
        rf"\s*[-+]?([1-9]\d{{0,2}}([{other}]\d{{3}})+|\d+)([{mark}]\d+)?([eE][-+]?\d+)?\s*"
    )
    for mark, other in _OTHER.items()
}


def respell_numbers(records: Sequence[Record], names: Sequence[str], path: Path) -> None:
    """In each column that is mostly numbers, write them as `float` reads them."""
    columns = {}
    for place in (place for place, name in enumerate(names) if name):
        texts = [cells[place] if place < len(cells) else "" for _, cells in records]
        marks = [*map(_possible_marks, texts)]
        if 2 * sum(map(bool, marks)) > sum(bool(text.strip()) for text in texts):
            columns[place] = marks
    of_file = _shown([each for marks in columns.values() for each in marks])
    for place, marks in columns.items():
        own, has_warned = _shown(marks), False
        for (line, cells), possible in zip(records, marks, strict=True):
            if not possible:
                continue
            cell = cells[place]
            written = "," if "," in cell else "." if "." in cell else ""
            mark = possible if len(possible) == 1 else own or of_file or written or "."
            cells[place] = cell.replace(_OTHER[mark], "").replace(mark, ".")
            is_guess = len(possible) > 1 and written and not own
            # With semicolons, a decimal comma is the custom, and needs no word.
            if is_guess and not has_warned and not written == mark == ",":
                has_warned = True
                warn(
                    f"{path}, line {line}: {cell.strip()} in the column {names[place]!r:.60} "
                    f"is read as {float(cells[place]):g}, and the others likewise. If that is "
                    "wrong, save the file without separators of thousands."
                )


def _possible_marks(cell: str) -> str:
    """The decimal marks with which this is a number."""
    return "".join(mark for mark, number in _NUMBER_WITH.items() if number.fullmatch(cell))


def _shown(possible_marks: Sequence[str]) -> str:
    """The decimal mark, if some cells allow only it and none allows only the other."""
    certain = {marks for marks in possible_marks if len(marks) == 1}
    return certain.pop() if len(certain) == 1 else ""
