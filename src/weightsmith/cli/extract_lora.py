"""Turn the difference between a model and its base into a LoRA adapter."""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path

from weightsmith.cli import options as shared
from weightsmith.cli.merge_adapter import add_factoring
from weightsmith.cli.terminal import show
from weightsmith.runtime.progress import progress_display


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model, or a merge recipe's YAML file")
    parser.add_argument("--base", required=True, metavar="MODEL", help="what the adapter goes on")
    parser.add_argument(
        "--out", required=True, type=Path, help="a folder, or a .safetensors or .gguf file"
    )
    add_factoring(parser, "32", "the one that suits the model")
    parser.add_argument(
        "--allow-crimes",
        action="store_true",
        help="write the adapter even if it cannot give the base all that differs in the model",
    )
    shared.add_limits(parser)
    shared.add_output(parser)
    shared.add_plugins(parser)


def run(options: argparse.Namespace) -> None:
    from weightsmith.merging.adapters.result import check_destination
    from weightsmith.merging.api import merge
    from weightsmith.merging.extraction import extract_lora
    from weightsmith.weights.io.writer import check_output
    from weightsmith.weights.loading import load

    out = options.out.expanduser()
    check_destination(out, options.dialect, None)
    is_recipe = options.model.lower().endswith((".yml", ".yaml"))
    with shared.limits(options):
        model = merge(options.model) if is_recipe else load(options.model)
        base = load(options.base)
        both = replace(model, inputs=model.inputs | base.inputs)
        check_output(both, out, options.overwrite)
        with progress_display("Extracting", options.quiet) as progress:
            result = extract_lora(
                model,
                base,
                rank=options.rank,
                max_error=options.max_error,
                dialect=options.dialect,
                allow_crimes=options.allow_crimes,
                progress=progress,
            )
        result.save(out, overwrite=options.overwrite, fsync=not options.no_fsync)
    show(result.summary(options.out))
