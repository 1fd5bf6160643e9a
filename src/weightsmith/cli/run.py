"""Train experts, merge them in each way, score all, and write a report."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from weightsmith.cli import options as shared
from weightsmith.cli.terminal import show
from weightsmith.diagnostics.errors import WeightsmithError, listing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s EXPERIMENT --out DIR [options] [key=value ...]"
    parser.add_argument("experiment", metavar="EXPERIMENT", help="a YAML file")
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="changes to it, such as seed=1"
    )
    parser.add_argument(
        "--out",
        required=True,
        type=Path,
        metavar="DIR",
        help="the experiment's folder; stages that are done there are not run again",
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="check all, list the stages, estimate time and memory, and write nothing",
    )
    parser.add_argument("--quiet", "-q", action="store_true", help="show no progress and no notes")
    shared.add_limits(parser)
    shared.add_device(parser)
    shared.add_ray(parser, "the experts, merges and trials")
    shared.add_plugins(parser)
    shared.add_trust(parser)


def run(options: argparse.Namespace) -> None:
    out = options.out.expanduser()
    if not options.dry_run:
        with shared.limits(options):
            run_and_show(options.experiment, options.overrides, out, options.quiet, options.ray)
        return
    with shared.importing_torch():
        from weightsmith.experiments.api import preview_experiment

    with shared.limits(options):
        show(preview_experiment(options.experiment, options.overrides, out))


def run_and_show(
    experiment: str | Path, overrides: Sequence[str], out: Path, quiet: bool, ray: str | None = None
) -> None:
    with shared.importing_torch():
        from weightsmith.experiments.api import run_experiment
        from weightsmith.reports.ranking import ranking
        from weightsmith.reports.standings import Standings
        from weightsmith.reports.verdict import verdict

    results = run_experiment(experiment, overrides, {}, out, quiet, ray)
    lines = [*ranking(results), ""]
    standings = Standings(results)
    is_advised_against = verdict(standings).tone == "stop"
    if results.best and not is_advised_against and (recipe := results[results.best].recipe):
        lines.append(f"The model {results.best} is in {(out / recipe).parent}.")
    if standings.exports:
        lines.append(f"The exports are in {out / 'exports'}.")
    show([*lines, f"The report is {out / 'report.html'}."])
    if failed := list(results.failures):
        raise WeightsmithError(f"{standings.failed} failed: {listing(failed)}.")
