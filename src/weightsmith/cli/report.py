"""Show a run's results again, or compare several runs."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from weightsmith.cli.terminal import say, show
from weightsmith.errors import InputError, Problems, warn

_COMPARISON_FILE = "comparison.html"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", metavar="DIR", nargs="+", type=Path, help="a folder of `weightsmith run`"
    )
    parser.add_argument(
        "--out",
        metavar="FILE",
        type=Path,
        help=f"the page to write (default: DIR/report.html, or for several, {_COMPARISON_FILE})",
    )


def run(options: argparse.Namespace) -> None:
    from weightsmith.reports import files, pages
    from weightsmith.reports.comparison import Comparison
    from weightsmith.reports.ranking import ranking
    from weightsmith.reports.results import Results

    problems = Problems()
    runs: dict[Path, Results] = {}
    for path in options.runs:
        with problems.collecting():
            file = files.results_file(path)
            if any(os.path.realpath(file) == os.path.realpath(other) for other in runs):
                raise InputError(f"{path} is given twice. Name each run once.")
            runs[file] = files.read_results(file)
    problems.raise_any()

    if len(runs) == 1:
        [(file, results)] = runs.items()
        show(ranking(results))
        page, out = pages.report_page(results), options.out or file.parent / files.REPORT_FILE
    else:
        comparison = Comparison(dict(zip(_labels(list(runs)), runs.values(), strict=True)))
        show(comparison.lines())
        for message in comparison.warnings:
            warn(message)
        page, out = pages.comparison_page(comparison), options.out or Path(_COMPARISON_FILE)
    files.write_page(page, out)
    say("note", f"Wrote {out}.")


def _labels(files: list[Path]) -> list[str]:
    """As little of the end of each folder's path as tells them all apart."""
    from weightsmith.reports.results import RESULTS_FILE

    paths = [Path(os.path.abspath(file)) for file in files]
    parts = [(path.parent if path.name == RESULTS_FILE else path).parts for path in paths]
    for count in range(1, max(map(len, parts)) + 1):
        labels = [os.path.join(*each[-count:]) for each in parts]
        if len(set(labels)) == len(labels):
            return labels
    return list(map(str, files))
