"""GGUF's entry among the formats. Every run imports this, so it imports its work late."""

from __future__ import annotations

from pathlib import Path

from weightsmith.diagnostics.errors import InputError
from weightsmith.runtime.fs.files import File
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.io.formats.format import Layout, OneFileFormat, OutputOptions


class GgufFormat(OneFileFormat):
    suffixes = (".gguf",)

    def detect(self, head: bytes) -> bool:
        return head.startswith(b"GGUF")

    def companions(self, out: Path) -> list[str]:
        return [f"{out.stem}.Modelfile"]

    def read(self, file: File) -> Checkpoint:
        raise InputError(f"{file.label} is in the GGUF format, which cannot be read.")

    def layout(self, checkpoint: Checkpoint, out: Path, options: OutputOptions) -> Layout:
        raise InputError(f"{out} cannot be written in the GGUF format.")
