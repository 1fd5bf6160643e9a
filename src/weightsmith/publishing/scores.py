"""What the experiment around a merge or an export found, as a section of its card."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from weightsmith.config.names import BASE, EXPERTS
from weightsmith.diagnostics.errors import warn
from weightsmith.diagnostics.text import file_name
from weightsmith.publishing.contents import Contents
from weightsmith.reports.figures import Scale
from weightsmith.reports.reading import read_record
from weightsmith.reports.results import RESULTS_FILE
from weightsmith.reports.schema import ResultsData, Row, TaskFacts
from weightsmith.weights.digests import digest_of
from weightsmith.weights.io.output.record import MODEL_CARD, code_span
from weightsmith.weights.loading import load


@dataclass(frozen=True)
class ExperimentScores:
    results: ResultsData
    row: Row
    merge_folder: Path  # for an export, that of the merge that it was made from


def scored(contents: Contents) -> ExperimentScores | None:
    """For `merges/NAME` or `exports/NAME` in an experiment's folder."""
    path = Path(os.path.realpath(contents.path))
    experiment, kind = path.parent.parent, path.parent.name
    if kind not in ("merges", "exports") or not (experiment / RESULTS_FILE).is_file():
        return None
    results = read_record(ResultsData, experiment, RESULTS_FILE)
    for row in results.rows:
        if file_name(row.name) == path.name and (row.export is None) == (kind == "merges"):
            if not _is_as_scored(path, row):
                break
            merge = row.export.merge if row.export else row.name
            return ExperimentScores(results, row, experiment / "merges" / file_name(merge))
    warn(f"The card has no scores, as {experiment / RESULTS_FILE} has none of these very weights.")
    return None


def _is_as_scored(path: Path, row: Row) -> bool:
    if row.export is None:
        return row.hash in (None, digest_of(load(path)))
    files = filter(Path.is_file, (path, *path.glob("[!.]*")))
    sizes = {file.name: file.stat().st_size for file in files}
    total = sum(sizes.values())
    return row.export.size in (total, total - sizes.get(MODEL_CARD, 0))  # a card may be added


def scores_section(found: ExperimentScores) -> str:
    results, own = found.results, found.row
    titles = {BASE: "Base", EXPERTS: "The task's expert"}
    if own.export:
        titles[own.export.merge] = "Before export"
    rows = {row.name: row for row in results.rows}
    columns = {title: rows[name] for name, title in titles.items() if name in rows}
    lines = [["Task", "Metric", *columns, "This model"]]
    lines.append(["---", "---", *["--:"] * (len(columns) + 1)])
    for task, score in own.scores.items():
        facts = results.tasks.get(task, TaskFacts())
        scale = Scale(higher_is_better=facts.higher_is_better)
        if not facts.is_fraction:
            scale = Scale.plain([score], facts.higher_is_better)
        figure = scale.number(score)
        if task in own.intervals:
            figure += f" ({scale.interval(own.intervals[task])})"
        others = [scale.number(row.scores.get(task)) for row in columns.values()]
        lines.append([_cell(task), _metric(facts), *others, figure])
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    how = f"These were measured on the {code_span(results.split)} split."
    if own.intervals:
        how += f" The brackets give {results.confidence:.0%} bootstrap intervals."
    if results.overlap and any(results.overlap.samples.values()):
        how += " Some of the scored samples are in the training or validation data too."
    return f"## Scores\n\n{table}\n{how}\n"


def _metric(facts: TaskFacts) -> str:
    remarks = [_cell(facts.metric)]
    if facts.is_fraction:
        remarks.append("in %")
    if facts.is_agreement:
        remarks.append("against the expert's answers")
    if facts.higher_is_better is False:
        remarks.append("lower is better")
    return ", ".join(remarks)


def _cell(text: str) -> str:
    # A bar ends a cell even within a code span, and a backslash before ours would undo it.
    return code_span(text.replace("\\|", "\\ |")).replace("|", "\\|")
