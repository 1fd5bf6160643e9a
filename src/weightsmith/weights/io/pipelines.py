"""Reading a diffusers pipeline. Its tensors and files are named `component/name`."""

from __future__ import annotations

import re

from weightsmith.diagnostics.errors import InputError, Problems, warn
from weightsmith.runtime.fs.files import File
from weightsmith.runtime.fs.json_files import read_json, write_json
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.io.formats.components import ABSENT, component_classes, component_files
from weightsmith.weights.io.formats.format import FolderFormat
from weightsmith.weights.io.formats.metadata import combined
from weightsmith.weights.io.formats.side_files import CONFIG, PIPELINE, STANDARD_NAME, read_config
from weightsmith.weights.io.subfolders import subfolder
from weightsmith.weights.io.weight_files import Tensors, fetch_again, read_entry, usual_entry
from weightsmith.weights.tensor.files import Folder

_WITHOUT_WEIGHTS = re.compile(r"Tokenizer|Processor|Extractor|Scheduler|Guidance")
_OFTEN_DELETED = ("safety_checker", "feature_extractor")


class PipelineFormat(FolderFormat):
    def detect(self, folder: Folder) -> bool:
        if PIPELINE not in folder.names | folder.uncached:
            return False
        # The first pipelines kept their one model at the top, and are read as that model.
        is_flat = CONFIG in folder.names and any(map(STANDARD_NAME.fullmatch, folder.names))
        return not is_flat or any(name.endswith(f"/{CONFIG}") for name in folder.names)

    def read(self, folder: Folder) -> Checkpoint:
        files: dict[str, File | bytes] = {**own_files(folder)}
        tensors: Tensors = {}
        metadata, problems = [], Problems()
        for name, kind in component_classes(files).items():
            with problems.collecting():
                part = _read_component(folder, name, kind)
                if part is None:
                    warn(f"{folder.label} lists a {name} but lacks its files, so it is left out.")
                    files[PIPELINE] = write_json(read_json(files[PIPELINE]) | {name: ABSENT})
                    continue
                tensors |= {f"{name}/{key}": tensor for key, tensor in part.items()}
                files |= {f"{name}/{key}": file for key, file in part.files.items()}
                metadata.append(part.metadata)
        problems.raise_any()
        if not tensors:
            raise InputError(
                f"{folder.file(PIPELINE).label} lists no component that has weights. Name the "
                "folder or the file that holds them."
            )
        return Checkpoint(tensors, files=files, metadata=combined(metadata))


def own_files(folder: Folder) -> dict[str, File]:
    """The index, and the code of a custom pipeline. That is copied, and never run."""
    files = {PIPELINE: folder.file(PIPELINE)}
    named = read_json(files[PIPELINE]).get("_class_name")
    if isinstance(named, list) and named:
        code = f"{named[0]}.py"
        if "/" not in code and code in folder.names:
            files[code] = folder.file(code)
    return files


def _read_component(pipeline: Folder, name: str, kind: str) -> Checkpoint | None:
    """Return None for a missing component that the pipeline can do without."""
    if not any(file.startswith(f"{name}/") for file in pipeline.names):
        if name in _OFTEN_DELETED:
            return None
        raise InputError(
            f"{pipeline.file(PIPELINE).label} lists {name}, but that subfolder is missing or "
            f"empty. {fetch_again(pipeline)}"
        )
    folder = subfolder(pipeline, name)
    files, entry = component_files(folder), usual_entry(folder)
    if entry is None and _WITHOUT_WEIGHTS.search(kind):
        return Checkpoint({}, files=files)
    config = read_config(folder)
    if entry is None or config is None:
        lacking = "weights" if entry is None else CONFIG
        raise InputError(f"{folder.label} is a {kind}, but has no {lacking}. {fetch_again(folder)}")
    if config.get("quantization_config"):
        raise InputError(
            f"{folder.label} is quantised. Use the unquantised pipeline, or name this subfolder "
            "alone."
        )
    weights = read_entry(folder, entry)
    return Checkpoint(weights.tensors, files=files, metadata=weights.metadata)
