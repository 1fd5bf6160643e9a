"""The components and the files that a saved diffusers pipeline consists of."""

from __future__ import annotations

from contextlib import suppress

from weightsmith.diagnostics.errors import InputError, listing
from weightsmith.runtime.fs.files import File
from weightsmith.runtime.fs.json_files import read_json, write_json
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.io.formats.components import (
    ABSENT,
    component,
    component_classes,
    component_files,
)
from weightsmith.weights.io.formats.side_files import PIPELINE
from weightsmith.weights.io.subfolders import subfolder
from weightsmith.weights.tensor.files import Folder

LOADED_FROM = "_name_or_path"  # diffusers keeps an input's path here, which is not the result's


def split_pipeline(pipeline: Checkpoint) -> tuple[dict[str, File | bytes], dict[str, Checkpoint]]:
    """The files at the top, and the components. One that has lost all its tensors is left out."""
    classes = component_classes(pipeline.files)
    parts = {name: component(pipeline, name) for name in classes}
    models = [name for name, part in parts.items() if part.config is not None]
    prefixes = tuple(f"{name}/" for name in models)
    if strays := [name for name in pipeline if not name.startswith(prefixes)]:
        raise InputError(
            f"{pipeline.name} is a pipeline, but {listing(strays, 3)} would belong to none of its "
            f"components. Each name must begin with one of: {listing(prefixes, 8)}."
        )
    index = read_json(pipeline.files[PIPELINE])
    index.pop(LOADED_FROM, None)
    for name in models:
        if not parts[name].tensors and "Tokenizer" not in classes[name]:
            del parts[name]
            index[name] = ABSENT
    files = {name: file for name, file in pipeline.files.items() if "/" not in name}
    return files | {PIPELINE: write_json(index)}, parts


def side_files_of_components(folder: Folder) -> dict[str, list[str]]:
    """By each subfolder that a pipeline's index lists. What cannot be read is left out."""
    found: dict[str, list[str]] = {}
    with suppress(InputError):
        for name in component_classes({PIPELINE: folder.file(PIPELINE)}):
            with suppress(InputError):
                found[name] = list(component_files(subfolder(folder, name)))
    return found
