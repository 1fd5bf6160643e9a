"""Upload a model to the Hugging Face Hub."""

from __future__ import annotations

import argparse
import os

from weightsmith.cli.terminal import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s FOLDER OWNER/NAME [--public] [options]"
    parser.add_argument(
        "folder",
        metavar="FOLDER",
        help="a model, a pipeline or an adapter, or a .gguf or .safetensors file",
    )
    parser.add_argument("repository", metavar="OWNER/NAME", help="it is created if need be")
    parser.add_argument("--public", action="store_true", help="let everyone see the model")
    parser.add_argument("--quiet", "-q", action="store_true", help="show no progress and no notes")


def run(options: argparse.Namespace) -> None:
    if options.quiet:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # it is read on import
    from weightsmith.publishing.api import push

    url = push(options.folder, options.repository, public=options.public)
    if not options.quiet:
        show([f"Pushed {options.folder} to {url} ({'public' if options.public else 'private'})."])
