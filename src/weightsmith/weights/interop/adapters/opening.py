"""Finding an adapter's files, in a folder or as a single file."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from weightsmith.config.paths import local_path
from weightsmith.diagnostics.errors import InputError, WeightsmithNote, listing, warn
from weightsmith.runtime.fs.files import File
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.interop.adapter_names import DIFFUSERS_WEIGHTS, MLX_WEIGHTS
from weightsmith.weights.interop.adapters.adapter import ADAPTER_CONFIG, Adapter
from weightsmith.weights.interop.adapters.dialects import parsed
from weightsmith.weights.interop.adapters.names import PREFIX
from weightsmith.weights.io.formats.side_files import (
    CONFIG,
    INDEX,
    STANDARD_NAME,
    SideFiles,
    find_side_files,
    module_folders,
    read_config,
)
from weightsmith.weights.io.locations import Location, location_of, open_hub_folder
from weightsmith.weights.io.output.layout import HEAD_FILE
from weightsmith.weights.io.sharded.own import adapter_folder
from weightsmith.weights.io.stored import head_file, open_stored
from weightsmith.weights.io.subfolders import named_file
from weightsmith.weights.io.weight_files import Tensors, is_weight_file, read_entry, read_modules
from weightsmith.weights.signatures import SIGNATURE
from weightsmith.weights.tensor.files import Folder, LocalFolder

_OF_PEFT = [f"adapter_model.{kind}{end}" for kind in ("safetensors", "bin") for end in (INDEX, "")]
_WEIGHTS = [*_OF_PEFT, MLX_WEIGHTS, DIFFUSERS_WEIGHTS, "pytorch_lora_weights.bin"]
# mlx-lm numbers the files that it saves during training.
_OF_MLX = re.compile(r"(\d+_)?adapters\.safetensors")
# LLaVA's trainers, and those that follow them, keep the fully trained tensors in these.
_APPLIED = re.compile(r"(non_lora_(state_dict|trainables)|mm_projector)\.\w+")
# The adapter itself, and the copy of it that FSDP keeps for resuming.
_OF_THE_ADAPTER = re.compile(
    r"adapter_model(-\d+-of-\d+)?\.(safetensors|bin)|pytorch_model_fsdp(_\d+)?\.bin"
)


def open_adapter(location: Location, beside: Path | None) -> Adapter:
    path = local_path(location.name, beside)
    if path is None:
        return _read_from_hub(location)
    if path.is_dir():
        return _read_folder(adapter_folder(path) or LocalFolder(path))
    if path.name in [*_OF_PEFT, ADAPTER_CONFIG] and (path.parent / ADAPTER_CONFIG).exists():
        return _read_folder(LocalFolder(path.parent))
    if _OF_MLX.fullmatch(path.name):
        adapter = _read_folder(LocalFolder(path.parent), path.name)
        place = Location(str(path.absolute()))
        return replace(adapter, stored=replace(adapter.stored, name=str(path), locations=(place,)))
    stored = open_stored(location, beside)
    return parsed(replace(stored, inputs=stored.inputs | {path.absolute()}))


def _read_from_hub(location: Location) -> Adapter:
    folder = open_hub_folder(location)
    entry = named_file(folder)
    if entry == MLX_WEIGHTS:  # its scale is in the config beside it
        parent = location._replace(name=location.name.rpartition("/")[0])
        return _read_folder(open_hub_folder(parent), entry)
    return _read_folder(folder, None if entry == ADAPTER_CONFIG else entry)


def _read_folder(folder: Folder, entry: str | None = None) -> Adapter:
    entry = entry or _weights_in(folder)
    weights, config = read_entry(folder, entry), read_config(folder)
    files: dict[str, File] = find_side_files(folder, config)
    files |= {name: folder.file(name) for name in folder.names & {ADAPTER_CONFIG, SIGNATURE}}
    extra_files, extra = tuple[str, ...](), Tensors()
    if entry in _OF_PEFT:
        extra_files, extra = _read_extra_weights(folder, files)
    else:
        _note_other_files(folder, files, entry)
    stored = Checkpoint(
        {**extra, **weights.tensors},
        config,
        files,
        name=folder.label,
        locations=(location_of(folder),),
        inputs=frozenset([folder.location]),
        metadata=weights.metadata,
        head=head_file(folder),
        weights_file=entry,
    )
    return replace(parsed(stored), extra_files=extra_files)


def _note_other_files(folder: Folder, side_files: SideFiles, entry: str) -> None:
    """They may be copies in another dialect, but also embeddings that were trained with it."""
    names = [name for name in sorted(folder.names) if _is_extra(name, folder, side_files)]
    if others := [name for name in names if name != entry and not _OF_MLX.fullmatch(name)]:
        warn(f"Of {folder.label}, {entry} is used, and not {listing(others, 3)}.", WeightsmithNote)


def _weights_in(folder: Folder) -> str:
    for name in _WEIGHTS:
        if name in folder.names:
            return name
    if ADAPTER_CONFIG in folder.names:
        raise InputError(
            f"{folder.label} has no adapter_model.safetensors or adapter_model.bin, nor MLX's "
            f"{MLX_WEIGHTS}. Download or save the adapter again."
        )
    found = sorted(name for name in folder.names if "/" not in name and is_weight_file(name))
    if not found or CONFIG in folder.names:
        raise InputError(
            f"{folder.label} is not an adapter, as it has no {ADAPTER_CONFIG} and no "
            f"{DIFFUSERS_WEIGHTS}. Name an adapter's folder, or its file."
        )
    if len(found) > 1:
        raise InputError(
            f"{folder.label} holds several weight files: {listing(found)}. Name the adapter's file."
        )
    return found[0]


def _read_extra_weights(folder: Folder, side_files: SideFiles) -> tuple[tuple[str, ...], Tensors]:
    """The files to apply with the adapter, and their tensors. Other weight files are refused."""
    names = [name for name in sorted(folder.names) if _is_extra(name, folder, side_files)]
    if unknown := [name for name in names if not _APPLIED.fullmatch(name)]:
        raise InputError(
            f"{folder.label} holds {listing(unknown)} beside the adapter, and trained tensors in "
            "there would be lost. If they replace the base's, under the same names, rename the "
            "file to non_lora_state_dict.bin. To do without them, use a copy of the folder that "
            "lacks the file."
        )
    tensors = read_modules(folder, module_folders(side_files))
    for name in names:
        for key, tensor in read_entry(folder, name).tensors.items():
            tensors[PREFIX + key.removeprefix(PREFIX)] = tensor
    return tuple(names), tensors


def _is_extra(name: str, folder: Folder, side_files: SideFiles) -> bool:
    if "/" in name or name in side_files or name == HEAD_FILE or _OF_THE_ADAPTER.fullmatch(name):
        return False
    if name.lower().endswith(".gguf"):  # the same adapter, converted for llama.cpp
        return False
    is_whole_model = CONFIG in folder.names and STANDARD_NAME.fullmatch(name)
    return not is_whole_model and (is_weight_file(name) or name.endswith((".npz", ".npy")))
