"""`merge --adapter`."""

from __future__ import annotations

import argparse
from dataclasses import replace
from typing import Any

from weightsmith.cli.terminal import show
from weightsmith.diagnostics.errors import InputError
from weightsmith.runtime.progress import progress_display


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--adapter", action="store_true", help="write an adapter, and not a model")
    add_factoring(parser, "exact for a linear merge of adapters, or else 32", "the inputs'")


def add_factoring(parser: argparse.ArgumentParser, usual_rank: str, usual_dialect: str) -> None:
    parser.add_argument(
        "--rank", type=int, metavar="N", help=f"the adapter's highest rank (default: {usual_rank})"
    )
    parser.add_argument(
        "--max-error",
        type=float,
        metavar="E",
        help="give each layer the lowest rank that misses at most this share of it, such as 0.05",
    )
    parser.add_argument(
        "--dialect",
        metavar="NAME",
        help=f"of the adapter: peft, kohya, diffusers or mlx (default: {usual_dialect})",
    )


def refuse_without_adapter(options: argparse.Namespace) -> None:
    flags = {"--rank": options.rank, "--max-error": options.max_error, "--dialect": options.dialect}
    for flag, value in flags.items():
        if value is not None and not options.adapter:
            raise InputError(f"{flag} is for an adapter. Add --adapter, or leave it out.")


def run(options: argparse.Namespace, overrides: dict[str, Any]) -> list[str]:
    """Write the adapter, and say how accurate it is. Nothing is left for the caller to say."""
    from weightsmith.merging.adapter_merging import plan_adapter
    from weightsmith.merging.adapters.differences import Accuracy
    from weightsmith.merging.adapters.result import check_destination
    from weightsmith.weights.io.writer import check_output

    for flag, value in ("--ray", options.ray), ("--imatrix", options.imatrix):
        if value is not None:
            raise InputError(f"{flag} is for whole models. Leave it out, or leave out --adapter.")
    check_destination(options.out, options.dialect, options.quantize)
    if options.quantize is not None:  # so that the error counts the rounding
        overrides = {**overrides, "out_dtype": _type_of_factors(options.quantize)}
    plan = plan_adapter(
        options.recipe,
        Accuracy(options.rank, options.max_error),
        options.dialect,
        overrides=overrides,
        strict=options.strict,
        dry_run=options.dry_run,
    )
    if options.dry_run:
        show(plan.preview(options.out))
    check_output(plan.merge.checkpoint, options.out, options.overwrite)
    if options.dry_run:
        return []
    with progress_display("Merging", options.quiet) as progress:
        result = plan.run(progress)
    if result.record and not options.write_model_card:
        result = replace(result, record=replace(result.record, card=None))
    result.save(
        options.out,
        overwrite=options.overwrite,
        fsync=not options.no_fsync,
        quantize=options.quantize,
    )
    show(result.summary(options.out))  # the error is printed even in a quiet run
    return []


def _type_of_factors(quantize: str) -> str:
    from weightsmith.weights.gguf.mixes import parse_mix

    mix = parse_mix(quantize, None)
    if mix.is_quantised:
        raise InputError(
            f"An adapter's factors are too narrow for {mix}. Write them as F32, F16 or BF16."
        )
    return str(mix.usual.dtype)
