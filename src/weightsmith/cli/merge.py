"""Merge models as a recipe says."""

from __future__ import annotations

import argparse
import time
from pathlib import Path

from weightsmith.cli import options as shared
from weightsmith.cli.terminal import progress_display, show
from weightsmith.config.sizes import format_size, parse_size
from weightsmith.errors import counted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a YAML file in mergekit's format")
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder to write the model to")
    parser.add_argument("--strict", action="store_true", help="treat warnings as errors")
    parser.add_argument("--seed", type=int, metavar="N", help="overrides the recipe's (default: 0)")
    shared.add_limits(parser)
    shared.add_output(parser)
    parser.add_argument(
        "--shard-size", default="5GB", metavar="SIZE", help="largest weight file (default: 5GB)"
    )
    parser.add_argument(
        "--allow-nonfinite",
        action="store_true",
        help="write NaNs and infinities instead of stopping",
    )


def run(options: argparse.Namespace) -> None:
    started = time.monotonic()
    from weightsmith.merging.planning.plan import plan_merge
    from weightsmith.merging.recipe.reading import recipe_documents

    overrides = {} if options.seed is None else {"seed": options.seed}
    shard_size = parse_size(options.shard_size)
    with shared.limits(options):
        plan = plan_merge(
            recipe_documents(options.recipe), overrides=overrides, strict=options.strict
        )
        result = plan.checkpoint
        with progress_display("Merging", options.quiet) as progress:
            result.save(
                options.out,
                overwrite=options.overwrite,
                shard_size=shard_size,
                fsync=not options.no_fsync,
                allow_nonfinite=options.allow_nonfinite,
                progress=progress,
            )
    if not options.quiet:
        stored = set(result.values())
        size, seconds = format_size(sum(x.nbytes for x in stored)), time.monotonic() - started
        show(
            [
                f"Wrote {counted(len(stored), 'tensor')}, {size}, to {options.out} in "
                f"{seconds:.1f} s."
            ]
        )
