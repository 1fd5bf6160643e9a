"""A task's data, read through once: its hashes, and what would make its scores mislead."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from weightsmith.data.hashing import hash_of
from weightsmith.data.randomness import HeldGenerators, seed_host
from weightsmith.data.splits import Phase, column, is_stream, sample_id, stored
from weightsmith.errors import InputError, counted, listing
from weightsmith.tasks.supervised import Classification
from weightsmith.tasks.task import Task


@dataclass
class DataFacts:
    hashes: dict[str, str] = field(default_factory=dict)  # by split; a stream has none
    doubts: list[str] = field(default_factory=list)


def check_data(task: Task, scored: Phase) -> DataFacts:
    facts = DataFacts()
    inputs: dict[Phase, dict[bytes, int]] = {}
    for phase in Phase if task.data else ():
        if (dataset := getattr(task.data, phase)) is None or is_stream(dataset):
            continue
        if not len(dataset):
            raise InputError(f"The {phase} split is empty. Fill it, or leave it out.")
        whole, inputs[phase] = hashlib.sha256(), {}
        for index, sample in _samples(dataset):
            whole.update(hash_of(sample))
            if phase in (Phase.TRAIN, scored):
                inputs[phase].setdefault(hash_of(_input(task, sample)), index)
        facts.hashes[str(phase)] = whole.hexdigest()
    if scored is not Phase.TRAIN and inputs.keys() >= {Phase.TRAIN, scored}:
        facts.doubts += _shared(task, scored, inputs)
        facts.doubts += _unseen(task, scored) if isinstance(task, Classification) else []
    return facts


def _samples(dataset: Any) -> Iterator[tuple[int, Any]]:
    seed_host(0)  # a data set may augment its samples itself
    HeldGenerators(dataset).seed(0)
    for index in range(len(dataset)):
        try:
            yield index, stored(dataset, index)
        except Exception:  # noqa: BLE001 - it is reported when its batch is loaded
            continue


def _input(task: Task, sample: Any) -> Any:
    keys = getattr(task, "_input_keys", None)
    if keys and isinstance(sample, Mapping):
        return [_plain(sample.get(key)) for key in keys]
    return [_plain(sample[key]) for key in keys] if keys else sample


def _plain(value: Any) -> Any:
    """Letter case and spacing do not make another example, and nor does an image's file name."""
    if isinstance(value, str):
        return " ".join(value.casefold().split())
    return value.get("bytes") or value if isinstance(value, dict) else value


def _shared(task: Task, scored: Phase, inputs: dict[Phase, dict[bytes, int]]) -> list[str]:
    train, held = inputs[Phase.TRAIN], inputs[scored]
    if not (both := [key for key in held if key in train]):
        return []
    places = (sample_id(getattr(task.data, x), inputs[x][both[0]]) for x in (scored, Phase.TRAIN))
    return [
        f"The training data holds {counted(len(both), 'input')} of the {len(held):,} in the "
        f"{scored} split, so the scores may be too high. The first is {' and '.join(places)}."
    ]


def _unseen(task: Classification, scored: Phase) -> list[str]:
    """A label that is no class at all is refused when the task meets its model."""
    found = []
    for phase in Phase.TRAIN, scored:
        values = column(getattr(task.data, phase), task._target_keys[0])
        if values is None or not task.labels:
            return []
        found.append(task._labels_in(values))
    if not (unseen := [label for label in task.labels if label in found[1] - found[0]]):
        return []
    return [f"No training sample has the label {listing(map(repr, unseen))}, which is in {scored}."]
