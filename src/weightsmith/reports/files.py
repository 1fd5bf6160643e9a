"""Reading a run's results, and writing each of its files whole or not at all."""

from __future__ import annotations

import os
import re
import secrets
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from weightsmith.config.spec import explain
from weightsmith.errors import InputError, listing
from weightsmith.reports.pages import GENERATOR, report_page
from weightsmith.reports.results import BASE, EXPERTS, FORMAT, RESULTS_FILE, Results
from weightsmith.reports.spreadsheet import as_csv
from weightsmith.weights.files import LocalFile
from weightsmith.weights.formats.side_files import read_json, write_json
from weightsmith.weights.output.destination import as_output_error

CSV_FILE, REPORT_FILE = "results.csv", "report.html"
_PAIR = re.compile(r"\[\n +([-+.e\d]+),\n +([-+.e\d]+)\n +\]")
_MOST_FAULTS = 5


def as_json(results: Results) -> str:
    data = _without_none(results.model_dump())
    pairs = zip(results.rows, data["rows"], strict=True)
    data["rows"] = [{"name": 0, "scores": 0, "mean": row.mean} | own for row, own in pairs]
    # An interval, or a point of a curve, takes one line and not four.
    return _PAIR.sub(r"[\1, \2]", write_json(data).decode())


def write_results(results: Results, folder: Path) -> None:
    # The JSON goes first, as the other two can be made from it.
    write_text(folder / RESULTS_FILE, as_json(results))
    write_text(folder / CSV_FILE, as_csv(results))
    write_text(folder / REPORT_FILE, report_page(results))


def has_mark(path: Path, mark: str) -> bool:
    """Whether it is a file with that text near its start. One that cannot be read is an error."""
    return os.path.isfile(path) and mark.encode() in LocalFile(path).read(0, 1024)


def write_page(page: str, path: Path) -> None:
    """Write a page where there is nothing, or only an earlier page."""
    with as_output_error(path):
        if path.exists() and not has_mark(path, GENERATOR):
            raise InputError(
                f"{path} is not a page that weightsmith wrote, so it is not replaced. "
                "Move it away, or name another file with --out."
            )
    write_text(path, page)


def results_file(path: Path) -> Path:
    """The file meant by a run's folder, or by the file itself."""
    if not os.path.isdir(path):
        return path
    if not os.path.lexists(path / RESULTS_FILE):
        raise InputError(
            f"{path} has no {RESULTS_FILE} and no profile.json. A report takes the folders of "
            "`weightsmith run`, `train` and `profile`, once they have finished."
        )
    return path / RESULTS_FILE


def read_results(path: Path) -> Results:
    file = results_file(Path(path))
    data = read_json(LocalFile(file))
    if type(version := data.get("format")) is int and version > FORMAT:
        raise InputError(
            f"{file} has format {version}, and this weightsmith reads format {FORMAT}. "
            "Upgrade weightsmith."
        )
    try:
        results = Results.model_validate(data)
        faults = list(_inconsistencies(results))
    except ValidationError as error:
        faults = [f"at {'.'.join(map(str, keys))}: {text}" for keys, text in explain(error)]
    if faults:
        advice = "Mend it, or run the experiment again."
        raise InputError(*(f"{file}: {fault} {advice}" for fault in faults[:_MOST_FAULTS]))
    return results


def _inconsistencies(results: Results) -> Iterator[str]:
    names = Counter(row.name for row in results.rows)
    if results.format != FORMAT:
        yield f"There is no format {results.format}, only {FORMAT}."
    if not names:
        yield "`rows` is empty."
    if repeated := [repr(name) for name, count in names.items() if count > 1]:
        yield f"Several rows are named {listing(repeated)}."
    if results.best is not None and results.best not in names.keys() - {BASE, EXPERTS}:
        yield f"`best` is {results.best!r}, which is not one of the ranked rows."
    for row in results.rows:
        differences = [*row.against.values(), *row.against_base.values()]
        intervals = [row.interval, *row.intervals.values(), *(x.interval for x in differences)]
        if any(each and each[0] > each[1] for each in intervals):
            yield f"The row {row.name!r} has an interval that ends before it starts."
    times = [row.seconds or 0 for row in results.rows]
    times += [x for stage in results.stages for x in (stage.seconds, *stage.spans.values())]
    if min(times, default=0) < -0.001:  # a span found by subtraction may round to below zero
        yield "A time is negative."
    if similar := results.similarity:
        matrices = similar.cosines, similar.sign_conflicts
        sizes = {len(line) for matrix in matrices for line in matrix} | {*map(len, matrices)}
        if sizes | {len(similar.relative_norms)} != {len(similar.experts)}:
            yield "`similarity` does not have one entry for each of its experts."


def _without_none(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_none(each) for key, each in value.items() if each is not None}
    return [_without_none(each) for each in value] if isinstance(value, list) else value


def write_text(path: Path, text: str) -> None:
    with as_output_error(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = path.parent / f".{secrets.token_hex(6)}.partial"
        try:
            with temporary.open("xb") as file:
                file.write(text.encode(errors="backslashreplace"))
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            with suppress(OSError):
                temporary.unlink()
