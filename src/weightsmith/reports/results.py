"""`ws.Results`, and the records that it is made of."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from weightsmith.config.names import BASE, EXPERTS
from weightsmith.diagnostics.errors import listing
from weightsmith.reports.answers import read_answers
from weightsmith.reports.ranking import ranking
from weightsmith.reports.reading import read_record
from weightsmith.reports.schema import (
    Answer,
    AnsweredPrompt,
    Difference,
    Drift,
    Flag,
    Interval,
    ModelFacts,
    Overlap,
    ResultsData,
    Row,
    Search,
    Selection,
    Similarity,
    StageTime,
    TaskFacts,
    Trial,
    Validation,
)

__all__ = [
    "RESULTS_FILE",
    "Answer",
    "AnsweredPrompt",
    "Difference",
    "Drift",
    "Flag",
    "Interval",
    "ModelFacts",
    "Overlap",
    "Results",
    "Row",
    "Search",
    "Selection",
    "Similarity",
    "StageTime",
    "TaskFacts",
    "Trial",
    "Validation",
]

RESULTS_FILE = "results.json"


class Results(ResultsData):
    """`rows` has the base, the experts and any ensembles, then the rest from best to worst on
    validation data. With none to choose by, those are in the order given, and there is no `best`.
    Any exports come last.
    """

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a run's folder, or its `results.json`, with any answers that lie beside it."""
        results = read_record(cls, path, RESULTS_FILE, _inconsistencies)
        folder = Path(path).expanduser()
        if not folder.is_dir():
            folder = folder.parent
        return results.model_copy(update={"answers": read_answers(results, folder)})

    def __repr__(self) -> str:
        return "\n".join(ranking(self))

    __str__ = __repr__


def _inconsistencies(results: Results) -> Iterator[str]:
    names = Counter(row.name for row in results.rows)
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
