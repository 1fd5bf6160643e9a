"""An adapter that was extracted or merged: how accurate it is, and saving it."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from weightsmith.config.sizes import format_size
from weightsmith.diagnostics.errors import InputError, counted, listing
from weightsmith.merging.adapters.differences import Factored
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.interop.adapters.adapter import Adapter
from weightsmith.weights.interop.adapters.dialects import written
from weightsmith.weights.io.formats.format import OutputOptions
from weightsmith.weights.io.formats.metadata import Metadata
from weightsmith.weights.io.output.record import MergeRecord
from weightsmith.weights.io.writer import check_name

_WORST_SHOWN = 5


def usual_dialect(modules: Iterable[str]) -> str:
    """peft's, but for the components of a diffusion model, which it cannot tell apart."""
    if any("/" in module for module in modules):
        return "diffusers"
    return "peft"


def is_one_file(out: Path, suffix: str) -> bool:
    return out.suffix.lower() == suffix and not out.is_dir()


def check_destination(out: Path, dialect: str | None, quantize: str | None) -> None:
    """Refuse, before the work is done, options that do not go with this name."""
    check_name(out)
    if not is_one_file(out, ".gguf"):
        OutputOptions(quantize=quantize).refuse_quantising(out)
    elif dialect is not None:
        raise InputError(f"{out} is a GGUF adapter, which has no dialects. Leave --dialect out.")


@dataclass(frozen=True)
class Extraction:
    """An adapter, and how well it reproduces the model."""

    contents: Adapter
    dialect: str  # that it is written in
    base: Checkpoint | None  # if it was at hand
    layers: Mapping[str, Factored]  # by the name of the weight
    whole: tuple[str, ...]  # tensors that are stored in full, and so are exact
    whole_norm: float = 0  # of the changes in those
    left_out: Mapping[str, float] = field(default_factory=dict)  # changes that it cannot hold
    has_peft_names: bool = False  # if so, writing that dialect needs no base
    record: MergeRecord | None = None

    @property
    def error(self) -> float:
        """The norm of all that is missed, over that of the whole difference."""
        layers, lost = self.layers.values(), self.left_out.values()
        norm = math.hypot(self.whole_norm, *lost, *(x.norm for x in layers))
        return math.hypot(*lost, *(x.residual for x in layers)) / norm

    @property
    def errors(self) -> dict[str, float]:
        """The same for each matrix that was factored, worst first."""
        errors = {name: x.residual / x.norm for name, x in self.layers.items()}
        return dict(sorted(errors.items(), key=lambda item: -item[1]))

    @property
    def ranks(self) -> dict[str, int]:
        return {name: x.a.shape[0] for name, x in self.layers.items()}

    @cached_property
    def adapter(self) -> Checkpoint:
        """The tensors and files of its folder."""
        return replace(self._written(self.dialect), record=self.record)

    def with_metadata(self, metadata: Metadata) -> Extraction:
        stored = replace(self.contents.stored, metadata=metadata)
        return replace(self, contents=replace(self.contents, stored=stored))

    def save(
        self,
        folder: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        fsync: bool = True,
        quantize: str | None = None,
    ) -> Path:
        """Write a folder, or one file if the name ends in `.safetensors` or `.gguf`."""
        out = Path(folder).expanduser()
        if is_one_file(out, ".gguf"):
            stored = replace(self._written("peft"), under=self.base)
        elif is_one_file(out, ".safetensors"):
            stored = self._written(self.dialect, one_file=True)
        else:
            stored = self.adapter
        return stored.save(out, overwrite=overwrite, fsync=fsync, quantize=quantize)

    def summary(self, out: str | os.PathLike[str]) -> list[str]:
        """What there is to say of it, once it is saved as `out`."""
        path = Path(out).expanduser()
        size = sum(file.stat().st_size for file in [path, *path.glob("*")] if file.is_file())
        kind = "GGUF" if is_one_file(path, ".gguf") else self.dialect
        lines = [
            f"Wrote an adapter of {_rank_in_words(self.ranks.values())} for "
            f"{counted(len(self.layers), 'layer')} ({kind}), {format_size(size)}, to {out}."
        ]
        if self.whole:
            lines.append(f"Stored in full: {listing(self.whole, 3)}.")
        if self.left_out:
            lines.append(f"Left out, and counted in the error: {listing(self.left_out, 3)}.")
        if not self.error:
            return [*lines, "Relative error left: 0. The factors are exact."]
        layers = self.layers.values()
        cause = f"rounding the factors to {next(iter(layers)).a.dtype}"
        if not self.left_out and all(x.residual == x.rounding for x in layers):
            return [*lines, f"Relative error left: {self.error:.3g}, all of it from {cause}."]
        if any(x.rounding for x in layers):
            lines.append(f"The error counts what is lost by {cause}.")
        lines.append(f"Relative error left: {self.error:.3g} of the difference. The worst layers:")
        worst = list(self.errors.items())[:_WORST_SHOWN]
        return lines + [f"  {error:<9.3g} {name}" for name, error in worst]

    def _written(self, dialect: str, one_file: bool = False) -> Checkpoint:
        base, metadata = self.base, dict(self.contents.stored.metadata)
        if dialect == "peft" and self.has_peft_names:
            base = None
        # Programs show these as the adapter's own, so the inputs' would mislead.
        for key in metadata.keys() & {"ss_network_dim", "ss_network_alpha"}:
            metadata[key] = str(max(self.ranks.values()))
        return written(self.with_metadata(metadata).contents, dialect, base, one_file=one_file)


def _rank_in_words(ranks: Collection[int]) -> str:
    if min(ranks) == max(ranks):
        return f"rank {min(ranks)}"
    return f"ranks {min(ranks)} to {max(ranks)}"
