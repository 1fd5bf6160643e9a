"""Options that several commands share."""

from __future__ import annotations

import argparse
import gc
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from weightsmith.diagnostics.errors import requiring

_added_variables: list[str] = []


def set_for_a_quick_start() -> None:
    """Together these take a quarter off the start: no idle BLAS threads, no search of every
    installed package for pydantic plugins, and no garbage collection during imports."""
    for name, value in ("OPENBLAS_NUM_THREADS", "1"), ("PYDANTIC_DISABLE_PLUGINS", "__all__"):
        if name not in os.environ:
            os.environ[name] = value
            _added_variables.append(name)
    gc.set_threshold(200_000)


def callers_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _added_variables}


def add_limits(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threads",
        type=int,
        metavar="N",
        help="threads to merge on (default: every usable core)",
    )
    parser.add_argument(
        "--max-memory", metavar="SIZE", help="memory to merge within (default: 256MB)"
    )
    parser.set_defaults(device=None)  # `limits` reads it, and only some commands have the option


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        help="cuda, cuda:N, mps or auto: merge there, by default within 2GB (default: cpu)",
    )


def add_ray(parser: argparse.ArgumentParser, spread: str) -> None:
    parser.add_argument(
        "--ray",
        metavar="ADDRESS",
        help=f"spread {spread} over a Ray cluster with shared storage: HOST:PORT, auto or local",
    )


def limits(options: argparse.Namespace) -> AbstractContextManager[object]:
    from weightsmith.weights.engine import engine

    return engine.limits(
        threads=options.threads, max_memory=options.max_memory, device=options.device
    )


def add_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="replace a model that is there")
    parser.add_argument(
        "--no-fsync", action="store_true", help="do not wait for the result to reach the disk"
    )
    parser.add_argument("--quiet", "-q", action="store_true", help="show no progress and no notes")


def add_gguf(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--quantize",
        metavar="TYPE",
        help="for a .gguf file: Q4_K_M, Q5_K_M, Q6_K, Q8_0, Q4_0, BF16, F16 or F32 (default: the "
        "model's own type)",
    )
    parser.add_argument(
        "--imatrix", metavar="FILE", help="llama-imatrix's file, of which weights matter most"
    )


@contextmanager
def importing_torch() -> Iterator[None]:
    with requiring():
        yield
    gc.freeze()  # what was imported stays, and need not be searched again
    gc.set_threshold(2000)  # a cycle that holds tensors must not wait long


def add_plugins(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--plugin",
        action="append",
        metavar="MODULE",
        help="a .py file or a module to import first, for the names that it registers",
    )


def add_trust(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trust-remote-code",
        action="append_const",
        dest="flag_overrides",
        const="model.options.trust_remote_code=true",
        help="run the code that comes with the model; no config file can switch this on",
    )


def load_plugins(options: argparse.Namespace) -> None:
    for name in options.plugin or ():
        from weightsmith.config.plugins import load_plugin

        load_plugin(name)
