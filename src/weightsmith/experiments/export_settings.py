"""The entries of an experiment's `export`."""

from __future__ import annotations

from typing import Literal, Self

from pydantic import Field, model_validator

from weightsmith.config.blocks import Block, Located, fault

EXPORTS = "exports"
_KEYS = {"gguf": {"quantize", "imatrix"}, "adapter": {"rank", "max_error", "dialect"}}


class ExportSettings(Block):
    format: Literal["gguf", "adapter"]
    merge: str | None = Field(default=None, description="By default the best one.")
    quantize: str | None = Field(default=None, description="A GGUF type, such as Q4_K_M.")
    imatrix: Located | None = None
    rank: int | None = Field(default=None, ge=1)
    max_error: float | None = Field(default=None, gt=0, lt=1)
    dialect: Literal["peft", "kohya", "diffusers", "mlx"] | None = None

    def file_name(self, merge: str) -> str:
        """Such as `auto-Q4_K_M.gguf` or `auto-adapter-r32`. It is also the name of its row."""
        name = merge
        if self.format == "gguf":
            if self.quantize:
                name += f"-{self.quantize.upper()}"
            if self.imatrix:
                name += "-imatrix"
            return f"{name}.gguf"
        name += "-adapter"
        if self.rank:
            name += f"-r{self.rank}"
        if self.max_error:
            name += f"-e{self.max_error:g}"
        if self.dialect:
            name += f"-{self.dialect}"
        return name

    @model_validator(mode="after")
    def _has_only_its_formats_keys(self) -> Self:
        for key in sorted(self.model_fields_set - {"format", "merge", *_KEYS[self.format]}):
            raise fault((key,), f"The format {self.format} takes no `{key}`. Remove it.")
        return self
