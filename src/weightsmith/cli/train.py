"""Train a model as a config says, or resume doing so."""

from __future__ import annotations

import argparse
from pathlib import Path

from weightsmith.cli import options as shared
from weightsmith.cli.terminal import show
from weightsmith.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s CONFIG --out DIR [options] [key=value ...]"
    parser.add_argument("config", metavar="CONFIG", help="a YAML file")
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="changes to it, such as optimizer.lr=1e-4"
    )
    parser.add_argument(
        "--out",
        required=True,
        type=Path,
        metavar="DIR",
        help="the run's folder; a run there resumes",
    )
    parser.add_argument(
        "--nproc", type=int, default=1, metavar="N", help="processes; only 1 so far"
    )
    parser.add_argument("--quiet", "-q", action="store_true", help="show only warnings and errors")
    shared.add_plugins(parser)


def run(options: argparse.Namespace) -> None:
    if options.nproc != 1:
        raise InputError("This version trains in one process. Leave --nproc out.")
    from weightsmith.profilers.profiler import Profiler

    with Profiler() as profiler:
        with profiler.span("imports"), shared.importing_torch():
            from weightsmith.training.api import run_training
            from weightsmith.training.progress import summary

        folder, overrides = options.out.expanduser(), options.overrides
        finished = run_training(options.config, overrides, {}, folder, options.quiet, profiler)
    if not options.quiet:
        show(summary(finished))
