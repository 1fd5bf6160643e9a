"""`ws.run` and `ws.evaluate`."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from weightsmith.config.composing import Source
from weightsmith.errors import InputError, Problems, WeightsmithNote, warn
from weightsmith.experiments.pools import Pools, read_experiment
from weightsmith.experiments.running import Runner
from weightsmith.experiments.store import CACHE, Store
from weightsmith.models.entries import Entry
from weightsmith.reports.results import BASE, EXPERTS, Results
from weightsmith.text import file_name
from weightsmith.training.folder import MODEL


def run(
    experiment: Source | None = None,
    /,
    *overrides: str,
    out: str | os.PathLike[str],
    quiet: bool = False,
    **keys: Any,
) -> Results:
    """Train the experts, make each merge, score all, and write the results and a report to `out`.

    `experiment` is a YAML file or a mapping. `keys` are laid over it, and may be live objects; then
    come `overrides`. Stages whose inputs are as before are not run again. A merge that fails is in
    the result's `failures`.
    """
    return run_experiment(experiment, overrides, keys, Path(out).expanduser(), quiet)


def run_experiment(
    source: Source | None, overrides: Sequence[str], keys: dict[str, Any], folder: Path, quiet: bool
) -> Results:
    started, store = time.perf_counter(), Store(folder, quiet)
    return Runner(read_experiment(source, overrides, keys), store, quiet).run(started)


def evaluate(
    experiment: Source,
    /,
    models: Mapping[str, Any] | Sequence[Any],
    *overrides: str,
    run: str | os.PathLike[str] | None = None,
    **keys: Any,
) -> Results:
    """Score models on an experiment's tasks, beside its base and experts. Nothing is written.

    `models` is a list or a dict of anything that a pool takes, lazy merges too. `run` is the folder
    in which the experiment trained its experts; by default, any that the models lie in.
    """
    named, entries, problems = _by_name(models), {}, Problems()
    with problems.collecting():
        pools = read_experiment(experiment, overrides, keys)
    for name, model in named.items():
        with problems.collecting():
            entries[name] = Entry.of(model).check()
    problems.raise_any()
    _take_trained(pools, Path(run).expanduser() if run else _run_around(named))
    return pools.tasks.evaluate(entries).model_copy(update={"name": pools.name})


def _by_name(models: Any) -> dict[str, Any]:
    if isinstance(models, dict):
        return dict(models)
    named = {}
    for number, model in enumerate(models if isinstance(models, list | tuple) else [models], 1):
        name = os.fspath(model) if isinstance(model, str | os.PathLike) else f"model {number}"
        named[f"./{name}" if name in (BASE, EXPERTS) else name] = model
    return named


def _run_around(models: Mapping[str, Any]) -> Path | None:
    paths = [Path(x) for x in models.values() if isinstance(x, str | os.PathLike)]
    for path in filter(os.path.exists, paths):
        for folder in path.absolute().parents[:3]:
            if (folder / CACHE).is_dir():
                warn(f"The trained experts are those in {folder}.", WeightsmithNote)
                return folder
    return None


def _take_trained(pools: Pools, run: Path | None) -> None:
    if run and not (run / CACHE).is_dir():
        raise InputError(
            f"{run} is not an experiment's folder. Name the --out of `weightsmith run`."
        )
    if pools.settings.pretrain:
        if not run or not (run / BASE / MODEL).is_dir():
            raise InputError(
                f"{pools.document.where('pretrain')}: This experiment trains its base. Run it, and "
                "name its folder with --run."
            )
        pools.models._set(BASE, run / BASE / MODEL)
    for name in pools.to_train() if run else ():
        if run and (path := run / EXPERTS / file_name(name) / MODEL).is_dir():
            pools.models.add(name, path)
