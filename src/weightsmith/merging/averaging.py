"""`ws.average_checkpoints`: the mean, or the moving average, of a run's last checkpoints."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from weightsmith.config.paths import local_path
from weightsmith.diagnostics.errors import InputError, counted, warn
from weightsmith.merging.api import merge
from weightsmith.merging.converting import converted
from weightsmith.runtime.fs.files import File
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.engine.steps import weighted_sum
from weightsmith.weights.io.formats.safetensors import read_safetensors
from weightsmith.weights.io.locations import Location
from weightsmith.weights.io.sharded.temporary import temporary_safetensors
from weightsmith.weights.loading import ModelLoader, is_adapter

Source = str | os.PathLike[str]

# Ours and torchtitan's, the Trainer's and Accelerate's, and verl's and DeepSpeed's. Ours has a
# second number where a step was saved again.
_NUMBERED = re.compile(r"(?:step|checkpoint|global_step)[-_]?(\d{1,18})(?:\.(\d{1,9}))?")
_WITHIN_A_RUN = "checkpoints", "checkpoint", ""


class Share(NamedTuple):
    checkpoint: str
    weight: float


def average_checkpoints(
    sources: Source | Iterable[Source],
    *,
    last: int | None = None,
    ema: float | None = None,
    dtype: object = None,
    base: Source | None = None,
) -> Checkpoint:
    """Average the checkpoints of a run, or those that you list, as a lazy checkpoint.

    `last` takes only so many of the newest. `ema` is the decay of a moving average, which starts
    at the oldest one taken; without it they count equally. The checkpoints of a LoRA run are each
    applied to their base, so the result is a whole model. `base` names that where it has moved,
    and lends a config and a tokenizer to other checkpoints that have none.
    """
    return averaged(choose_checkpoints(sources, last, ema), dtype, base)


def choose_checkpoints(
    sources: Source | Iterable[Source], last: int | None, ema: float | None
) -> list[Share]:
    """The checkpoints, from the oldest to the newest, with weights that add up to one."""
    if last is not None and (not isinstance(last, int) or last < 1):
        raise InputError(f"`last` counts checkpoints, so it is 1 or more, and not {last!r}.")
    if ema is not None and not (isinstance(ema, int | float) and 0 <= ema < 1):
        raise InputError(f"`ema` is a decay from 0 to below 1, such as 0.9, and not {ema!r}.")
    if isinstance(sources, str | os.PathLike):
        sources = [sources]
    runs = _runs([os.fspath(source) for source in sources])
    if ema is not None and len(runs) > 1:
        raise InputError("A moving average follows one run. Name one, or leave `ema` out.")
    chosen = []
    for label, checkpoints in runs.items():
        if last is not None and len(checkpoints) < last:
            warn(f"{label} has only {counted(len(checkpoints), 'checkpoint')}, and not {last}.")
        chosen += checkpoints[-(last or len(checkpoints)) :]
    places = [(local_path(name) or Path(name)).resolve() for name in chosen]
    if twice := [name for name, at in zip(chosen, places, strict=True) if places.count(at) > 1]:
        raise InputError(f"{twice[0]} is named twice, perhaps once through its run. Name it once.")
    return list(map(Share, chosen, _weights(len(chosen), ema)))


def _weights(count: int, decay: float | None) -> list[float]:
    if decay is None:
        return [1 / count] * count
    # This unrolls `average = decay * average + (1 - decay) * checkpoint`.
    weights = [(1 - decay) * decay**age for age in reversed(range(count))]
    weights[0] = decay ** (count - 1)
    return weights


def _runs(sources: list[str]) -> dict[str, list[str]]:
    """Each run's checkpoints in order. Those that are named singly make one run together."""
    if not sources:
        raise InputError("Name a run's folder, or the checkpoints to average.")
    runs, singles = {}, []
    for source in sources:
        if checkpoints := _checkpoints_in(source):
            runs[source] = checkpoints
        else:
            singles.append(source)
    if len(sources) == 1 and singles and _step(singles[0]) is None:
        raise InputError(
            f"{singles[0]} is not the folder of a run with checkpoints, such as checkpoint-500 or "
            "checkpoints/step-00000500. Name such a folder, or several checkpoints."
        )
    if singles:
        runs["The list"] = _in_order(singles)
    return runs


def _in_order(checkpoints: list[str]) -> list[str]:
    """A shell lists `checkpoint-*` or `global_step_*/actor` with 1000 before 500."""
    numbered = {}
    for name in checkpoints:
        path = Path(name).absolute()
        numbered[name] = path if _step(name) else path.parent
    steps = {name: _step(path.name) or () for name, path in numbered.items()}
    if all(steps.values()) and len({path.parent for path in numbered.values()}) == 1:
        return sorted(checkpoints, key=steps.__getitem__)
    return checkpoints


def _step(name: str) -> tuple[int, int] | None:
    if match := _NUMBERED.fullmatch(Path(name).name):
        return int(match[1]), int(match[2] or 0)
    return None


def _checkpoints_in(source: str) -> list[str]:
    """There are none in a checkpoint, though DeepSpeed puts a numbered folder within it."""
    path = local_path(source)
    if path is None or _step(source):
        return []
    for inner in _WITHIN_A_RUN:
        found = [(step, x) for x in (path / inner).glob("*") if (step := _step(x.name))]
        newest = {step[0]: str(x) for step, x in sorted(found) if x.is_dir()}
        if newest:
            return list(newest.values())
    return []


def averaged(shares: list[Share], dtype: object, base: Source | None) -> Checkpoint:
    # With the newest first, it gives the config, the tokenizer and any counters.
    names, weights = zip(*(share for share in reversed(shares) if share.weight), strict=True)
    loader = ModelLoader()  # one, so that adapters share their base
    models = [_loaded(loader, name, base) for name in names]
    settings: dict[str, Any] = {}
    if dtype is not None:
        settings["dtype"] = dtype
    if len(models) == 1:
        result = merge("passthrough", models, **settings)
    else:
        result = merge("linear", models, weight=list(weights), **settings)
    return replace(result, head=_averaged_head(models, list(weights)))


def _loaded(loader: ModelLoader, name: str, base: Source | None) -> Checkpoint:
    if base is None:
        return loader.load(name)
    if is_adapter(name):
        return loader.load(os.fspath(base), Location(name, literal=False))
    return converted(loader.load(name), Path(), dialect=None, base=base)  # as for a folder


def _averaged_head(models: list[Checkpoint], weights: list[float]) -> File | None:
    """A merge leaves each task's head behind, but these checkpoints are all of one task."""
    heads = [read_safetensors(model.head) for model in models if model.head is not None]
    if not heads:
        return None
    newest, metadata = heads[0]
    if len(heads) < len(models) or any(
        (x.keys(), m) != (newest.keys(), metadata) for x, m in heads
    ):
        raise InputError(
            "These checkpoints have the heads of different tasks, which cannot be averaged. Use "
            "`weightsmith merge` for their backbones."
        )
    tensors = dict(newest)
    for name, tensor in newest.items():
        if tensor.dtype.is_float:
            tensors[name] = weighted_sum([own[name] for own, _ in heads], weights)
    return temporary_safetensors("the averaged head", tensors, metadata)
