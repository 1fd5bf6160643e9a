"""The checkpoints of `weightsmith train`, as `training/checkpoints/folder.py` writes them."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from weightsmith.config.paths import local_path
from weightsmith.diagnostics.errors import InputError, WeightsmithNote, warn
from weightsmith.runtime.fs.files import File
from weightsmith.runtime.fs.json_files import read_json, write_json
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.io.formats.safetensors import read_safetensors
from weightsmith.weights.io.formats.side_files import Json, find_side_files, read_config, section
from weightsmith.weights.io.locations import Location, open_hub_folder
from weightsmith.weights.io.output.layout import HEAD_FILE
from weightsmith.weights.io.sharded.temporary import temporary_file, temporary_safetensors
from weightsmith.weights.tensor.files import Folder, LocalFolder
from weightsmith.weights.tensor.lazy import LazyTensor
from weightsmith.weights.tensor.recoding import ComplexNumbers

FILES = MANIFEST, STATE, TENSORS = "manifest.json", "state.json", "state.safetensors"
FORMAT = 1
_BLOCK = 1 << 22
_LANGUAGE_MODELS = "causal_lm", "seq2seq_lm"  # training changes nothing in their config
_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_NAME = re.compile(r"\.default(?=\.|$)")  # peft has it in memory, and not in its files


def read_own(folder: Folder) -> Checkpoint:
    """The run's final model lends its config and side files. Failing that, its base does."""
    settings, tensors = _read(folder)
    if any(".lora_" in name for name in tensors):
        raise InputError(
            f"{folder.label} holds only LoRA factors, and not the model that they were trained "
            "on. Such a checkpoint is read only for a language model that has a `path` and no "
            "`start_from`. Name the run's folder instead, for its final model."
        )
    described = _final_model(folder)
    if described is None and (described := _base(settings)):
        # The run recorded that name as it was typed, and here it may lead to another model.
        warn(
            f"The run has no final model, so the config and tokenizer are those of its base, "
            f"{described.label}.",
            WeightsmithNote,
        )
    if described is None:
        return Checkpoint(tensors)
    config = read_config(described)
    model = Checkpoint(tensors, config, find_side_files(described, config))
    if HEAD_FILE in described.names:
        return _with_head_apart(model, described.file(HEAD_FILE), folder.label)
    return model


def adapter_folder(path: Path) -> Folder | None:
    """If this is a checkpoint of a language model's LoRA run, that as peft would have saved it."""
    if not is_adapter_checkpoint(path):
        return None
    folder = LocalFolder(path)
    settings, stored = _read(folder)
    tensors = {f"base_model.model.{_ADAPTER_NAME.sub('', n)}": x for n, x in stored.items()}
    files: dict[str, File] = {}
    if final := _final_model(folder):
        files = find_side_files(final, None)
        for name in final.names & {_ADAPTER_CONFIG, "base_signature.json"}:
            files[name] = final.file(name)
    if _ADAPTER_CONFIG not in files:
        config = write_json(_adapter_config(settings, stored))
        files[_ADAPTER_CONFIG] = temporary_file(folder.file(MANIFEST).label, config)
    label = folder.file(TENSORS).label
    files["adapter_model.safetensors"] = temporary_safetensors(label, tensors, {"format": "pt"})
    return _AsAdapter(folder, files)


def is_adapter_checkpoint(path: Path) -> bool:
    if not all((path / name).is_file() for name in FILES):
        return False
    settings = _model_settings(_manifest(LocalFolder(path)))
    return settings.get("lora") is not None and _has_base(settings)


class _AsAdapter(Folder):
    def __init__(self, checkpoint: Folder, files: dict[str, File]) -> None:
        self.label, self.location = checkpoint.label, checkpoint.location
        self.names = frozenset(files)
        self._files = files

    def file(self, name: str) -> File:
        return self._files[name]


def _manifest(folder: Folder) -> Json:
    manifest: Json = read_json(folder.file(MANIFEST))
    version = manifest.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise InputError(f"{folder.label} is in format {version}. Upgrade weightsmith for it.")
    if manifest.get("checksum") != manifest_checksum(manifest):
        raise _damaged(folder.file(MANIFEST))
    return manifest


def manifest_checksum(manifest: Mapping[str, Any]) -> str:
    rest = {key: value for key, value in manifest.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()


def _verify(file: File, expected: object) -> None:
    digest = hashlib.sha256()
    for offset in range(0, file.size, _BLOCK):
        digest.update(file.read(offset, _BLOCK))
    if digest.hexdigest() != expected:
        raise _damaged(file)


def _damaged(file: File) -> InputError:
    return InputError(f"{file.label} is damaged. Copy it again, or use another checkpoint.")


def _model_settings(manifest: Json) -> Json:
    return section(section(manifest, "config"), "model")


def _read(folder: Folder) -> tuple[Json, dict[str, LazyTensor]]:
    """The `model` block of the run's config, and the weights."""
    for name in FILES:
        if name not in folder.names:
            raise InputError(f"{folder.label} lacks {name}. Use another checkpoint.")
    manifest, file = _manifest(folder), folder.file(STATE)
    state, stored = read_json(file), read_safetensors(folder.file(TENSORS))[0]
    for name in STATE, TENSORS:
        _verify(folder.file(name), section(manifest, "sha256").get(name))
    tensors = {}
    try:
        for name, entry in state["model"]["dict"]:
            name.encode()  # refuses lone surrogates, and what is not text
            match entry:
                case {"tensor": key}:
                    tensors[name] = stored[key]
                case {"complex": key} if stored[key].dtype.name == "float32":
                    tensors[name] = ComplexNumbers(stored[key])
                case {"sparse": [_, {"tensor": key}]}:
                    tensors[name] = stored[key]
                case _ if not name.endswith("_extra_state"):
                    raise InputError(f"{name} in {file.label} has a type that is not supported.")
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise _damaged(file) from error
    return _model_settings(manifest), tensors


def _final_model(folder: Folder) -> Folder | None:
    checkpoints = folder.location.resolve().parent
    path = checkpoints.parent / "model"
    if folder.revision or checkpoints.name != "checkpoints" or not path.is_dir():
        return None
    return LocalFolder(path)


def _has_base(settings: Json) -> bool:
    is_named = isinstance(settings.get("path"), str) and not settings.get("start_from")
    return is_named and settings.get("type") in _LANGUAGE_MODELS


def _base(settings: Json) -> Folder | None:
    """The folder that a language model was loaded from, if it can be found from here."""
    if not _has_base(settings) or settings.get("options") or settings.get("config"):
        return None
    place = Location(settings["path"], literal=False).parsed()
    if path := local_path(place.name):
        return LocalFolder(path) if path.is_dir() else None
    if "/" not in place.name:
        return None
    try:
        return open_hub_folder(place)
    except InputError:  # as for a path that was typed in another folder
        return None


def _adapter_config(settings: Json, tensors: Mapping[str, LazyTensor]) -> Json:
    """For a run that has not written its own. The defaults are those of the `lora` block."""
    lora: dict[str, Any] = section(settings, "lora")
    rank = lora.get("rank", 16)
    place = Location(settings["path"], literal=False).parsed()
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if settings["type"] == "causal_lm" else "SEQ_2_SEQ_LM",
        "base_model_name_or_path": place.name,
        "revision": place.revision,
        "r": rank,
        "lora_alpha": lora.get("alpha") or (isinstance(rank, int) and 2 * rank),
        "use_rslora": bool(lora.get("rslora")),
        "use_dora": bool(lora.get("dora")),
        "target_modules": sorted({n.partition(".lora_")[0] for n in tensors if ".lora_" in n}),
    }


def _with_head_apart(model: Checkpoint, final_head: File, label: str) -> Checkpoint:
    """As the run saves its model: the backbone, and the task's head in a file of its own."""
    parts: dict[str, dict[str, LazyTensor]] = {"backbone": {}, "head": {}}
    for name, tensor in model.items():
        part, _, inner = name.partition(".")
        parts.setdefault(part, {})[inner] = tensor
    like, metadata = read_safetensors(final_head)
    if len(parts) > 2 or like.keys() != parts["head"].keys():
        raise InputError(f"{label} does not hold the backbone and head of {final_head.label}.")
    head = temporary_safetensors(f"the head in {label}", parts["head"], metadata)
    return replace(model, tensors=parts["backbone"], head=head)
