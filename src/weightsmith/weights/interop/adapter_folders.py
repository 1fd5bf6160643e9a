"""Telling an adapter's folder from a model's, without importing what reads adapters."""

from __future__ import annotations

import os
from collections.abc import Set
from pathlib import Path

from weightsmith.diagnostics.errors import InputError
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.interop.adapter_names import DIFFUSERS_WEIGHTS, is_factor
from weightsmith.weights.io.formats.side_files import INDEX
from weightsmith.weights.io.sharded.format import ShardedFormat
from weightsmith.weights.io.sharded.own import is_adapter_checkpoint
from weightsmith.weights.tensor.files import LocalFolder

_CONFIGS = "adapter_config.json", "config.json"
_OF_MODELS = "config.json", "model_index.json"
_MAIN_FILES = [
    stem + end for stem in ("model.safetensors", "pytorch_model.bin") for end in ("", INDEX)
]


def is_model_folder(path: Path) -> bool:
    """Whether its files' names already say so, which spares reading its weights' headers."""
    if not path.is_dir():
        return False
    folder = LocalFolder(path)
    return not folder.names.isdisjoint(_OF_MODELS) or ShardedFormat().detect(folder)


def has_adapter_files(path: Path) -> bool:
    if not path.is_dir():
        is_part = path.name.startswith(("adapter_model.", "adapter_config."))
        return is_part and (path.parent / "adapter_config.json").exists()
    if not os.path.exists(path / "adapter_config.json"):
        present = {name for name in (DIFFUSERS_WEIGHTS, *_OF_MODELS) if os.path.exists(path / name)}
        return is_diffusers_adapter(present) or is_adapter_checkpoint(path)
    if whole := model_beside_adapter(path):
        raise mixed_refusal(str(path), f"Name {whole}")
    return True


def is_diffusers_adapter(names: Set[str]) -> bool:
    """Its folder often holds a second copy in kohya's dialect."""
    return DIFFUSERS_WEIGHTS in names and names.isdisjoint(_OF_MODELS)


def holds_adapter(stored: Checkpoint) -> bool:
    """On the Hub an adapter is told by its tensors, as a cache may lack its config."""
    prefixes = "base_model.model.", "prompt_embeddings"
    return any(name.startswith(prefixes) or is_factor(name) for name in stored)


def mixed_refusal(name: str, for_the_model: str) -> InputError:
    return InputError(
        f"{name} holds a whole model and an adapter, which may or may not be merged into it. "
        f"{for_the_model} for the model alone, or {name}+{name} to apply the adapter to it."
    )


def model_beside_adapter(path: Path | None) -> Path | None:
    """The main weight file in a folder that holds a whole model as well as an adapter."""
    if path is None:
        return None
    present = {name for name in (*_CONFIGS, *_MAIN_FILES) if (path / name).exists()}
    if file := model_among(present):
        return path / file
    return None


def model_among(names: Set[str]) -> str | None:
    """The main weight file, if these files are those of both a whole model and an adapter."""
    if not all(config in names for config in _CONFIGS):
        return None
    return next((file for file in _MAIN_FILES if file in names), None)
