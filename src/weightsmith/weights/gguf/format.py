"""GGUF's entry among the formats. Every run imports this, so it imports its work late."""

from __future__ import annotations

from pathlib import Path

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
        from weightsmith.weights.gguf.parts import holds_adapter, read_stored

        if holds_adapter((stored := read_stored(file)).metadata):
            from weightsmith.weights.gguf.adapters import read_adapter
            from weightsmith.weights.interop.adapters.dialects import written

            return written(read_adapter(file, stored), "peft")
        from weightsmith.weights.gguf.reading import read_model

        return read_model(file, stored)

    def layout(self, checkpoint: Checkpoint, out: Path, options: OutputOptions) -> Layout:
        (modelfile_name,) = self.companions(out)
        if "adapter_config.json" in checkpoint.files or "adapter_config" in checkpoint.metadata:
            from weightsmith.weights.gguf.adapter_writing import adapter_layout

            return adapter_layout(checkpoint, out, modelfile_name, options)
        from weightsmith.weights.gguf.writing import model_layout

        return model_layout(checkpoint, out, modelfile_name, options)
