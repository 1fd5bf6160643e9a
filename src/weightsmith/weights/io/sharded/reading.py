"""A training checkpoint as a model: its weights, and the config and tokenizer that go with them."""

from __future__ import annotations

import re

from weightsmith.diagnostics.errors import InputError, listing
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.comparing import with_head_tied
from weightsmith.weights.io.formats.side_files import CONFIG, Json, find_side_files, read_config
from weightsmith.weights.io.sharded import own
from weightsmith.weights.io.sharded.distributed import (
    SAFETENSORS_SHARD,
    read_distributed,
    read_safetensors_shards,
)
from weightsmith.weights.io.sharded.names import unwrapped
from weightsmith.weights.io.sharded.rank_files import RANK_FILE, read_rank_files
from weightsmith.weights.io.sharded.zero import ZERO_FILE, read_zero
from weightsmith.weights.io.subfolders import subfolder
from weightsmith.weights.tensor.files import Folder, LocalFolder
from weightsmith.weights.tensor.lazy import LazyTensor

_LATEST = "latest"  # DeepSpeed's, with the name of a subfolder
_DESCRIPTION = "huggingface"  # verl's subfolder for the config and the tokenizer
# The Trainer and Accelerate put these within a checkpoint, beside its config.
_INNER_FOLDER = re.compile(r"global_step\d+|pytorch_model(_fsdp)?(_\d+)?")


def read_training_checkpoint(folder: Folder, places: list[str]) -> Checkpoint:
    """`places` are the subfolders that hold shards. The folder itself has the empty name."""
    shards = folder
    if places != [""]:
        shards = subfolder(folder, _chosen(folder, places))
    if len(shards.names & set(own.FILES)) > 1:
        model = own.read_own(shards)
    else:
        described = _described_by(folder, shards)
        config = read_config(described)
        tensors = unwrapped(shards.label, _read_shards(shards, config))
        _refuse_factors(shards, tensors)
        model = Checkpoint(tensors, config, find_side_files(described, config))
    return with_head_tied(model)


def _chosen(folder: Folder, places: list[str]) -> str:
    if _LATEST in folder.names:
        file = folder.file(_LATEST)
        latest = file.read(0, 1024).decode(errors="replace").strip()
        if latest not in places:
            raise InputError(
                f"{file.label} names {latest!r:.80}, and there is no such checkpoint. Name the "
                f"subfolder to read: {listing(places)}."
            )
        return latest
    if len(places) > 1:
        raise InputError(
            f"{folder.label} holds several checkpoints: {listing(places)}. Name the one to use."
        )
    return places[0]


def _described_by(named: Folder, shards: Folder) -> Folder:
    """The folder that has the model's config and tokenizer, if any has."""
    if any(name.startswith(f"{_DESCRIPTION}/") for name in shards.names):
        return subfolder(shards, _DESCRIPTION)
    if CONFIG in shards.names:
        return shards
    path = named.location
    is_inner = named is shards and not named.revision and _INNER_FOLDER.fullmatch(path.name)
    if is_inner and (path.parent / CONFIG).is_file():
        return LocalFolder(path.parent)
    return named


def _read_shards(folder: Folder, config: Json | None) -> dict[str, LazyTensor]:
    if any(map(RANK_FILE.fullmatch, folder.names)):
        return read_rank_files(folder)
    if any(map(ZERO_FILE.fullmatch, folder.names)):
        return read_zero(folder)
    if any(map(SAFETENSORS_SHARD.fullmatch, folder.names)):
        return read_safetensors_shards(folder, config)
    return read_distributed(folder)


def _refuse_factors(folder: Folder, tensors: dict[str, LazyTensor]) -> None:
    if factors := [name for name in tensors if ".lora_" in name]:
        raise InputError(
            f"{folder.label} holds LoRA factors, such as {factors[0]}, and shards do not record "
            "their scale. Name the adapter that the trainer saved with its adapter_config.json."
        )
