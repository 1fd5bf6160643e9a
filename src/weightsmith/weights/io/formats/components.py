"""The components of a diffusers pipeline, as its `model_index.json` lists them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TypeVar

from weightsmith.diagnostics.errors import InputError
from weightsmith.runtime.fs.json_files import read_json
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.io.formats.side_files import (
    CONFIG,
    PIPELINE,
    Json,
    SideFiles,
    find_side_files,
    read_config,
)
from weightsmith.weights.tensor.files import Folder

T = TypeVar("T")

DIFFUSERS_WEIGHTS = "diffusion_pytorch_model.safetensors"
UNET_IN_ONE_FILE = "model.diffusion_model."  # begins the denoiser's names in a single-file model
ABSENT = (None, None)  # the entry of a component that a pipeline does without


def is_pipeline(checkpoint: Checkpoint) -> bool:
    # The first pipelines kept their one model at the top, and are read as that model.
    return PIPELINE in checkpoint.files and not checkpoint.config


def is_of_diffusers(config: Json | None) -> bool:
    """Whether it is the config of a diffusers class, and not of a transformers class."""
    return config is not None and "_class_name" in config and "transformers_version" not in config


def component_classes(files: SideFiles) -> dict[str, str]:
    """The class of each component that the pipeline has, by the name of its subfolder."""
    classes = {}
    for name, entry in read_json(files[PIPELINE]).items():
        if name.startswith("_") or not isinstance(entry, list) or len(entry) != 2:
            continue
        if all(isinstance(text, str) for text in entry):
            if not re.fullmatch(r"\w[\w.-]*", name):
                label = getattr(files[PIPELINE], "label", PIPELINE)
                raise InputError(f"{label} lists {name!r:.60}, which is no subfolder's name.")
            classes[name] = entry[1]
    return classes


def inside(component: str, named: Mapping[str, T]) -> dict[str, T]:
    """The tensors or files of one component, under the names that they have within it."""
    prefix = f"{component}/"
    return {name.removeprefix(prefix): x for name, x in named.items() if name.startswith(prefix)}


def component(pipeline: Checkpoint, name: str) -> Checkpoint:
    """One component as a model of its own. A tokenizer or a scheduler has only files."""
    files, config = inside(name, pipeline.files), None
    if CONFIG in files:
        config = read_json(files.pop(CONFIG))
    tensors = inside(name, pipeline.tensors)
    label = f"{name} of {pipeline.name}"
    return Checkpoint(tensors, config, files, name=label, metadata=pipeline.metadata)


def component_files(folder: Folder) -> SideFiles:
    """What a component's subfolder holds besides weights. Its Python files are never run."""
    files = find_side_files(folder, read_config(folder))
    for name in sorted(folder.names | folder.uncached):
        if re.fullmatch(r"(\w+_)?config\.json|\w+\.py", name):
            files[name] = folder.file(name)
    return files
