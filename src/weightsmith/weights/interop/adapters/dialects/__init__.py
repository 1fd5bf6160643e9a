"""The dialects of adapter files. Each maps its names and scales to an `Adapter`, and back."""

from __future__ import annotations

import json
from dataclasses import replace

from weightsmith.diagnostics.errors import InputError, listing, suggestion
from weightsmith.runtime.fs.json_files import read_json
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.interop.adapter_names import DIFFUSERS_WEIGHTS, is_factor
from weightsmith.weights.interop.adapters.adapter import ADAPTER_CONFIG, BASE_KEY, LABELS, Adapter
from weightsmith.weights.interop.adapters.applying import apply_adapter
from weightsmith.weights.interop.adapters.dialects import diffusers, kohya, mlx, peft, peft_writing
from weightsmith.weights.interop.adapters.dialects.renaming import renamed_for
from weightsmith.weights.io.formats.metadata import lasting
from weightsmith.weights.io.formats.side_files import Json
from weightsmith.weights.signatures import SIGNATURE, BaseSignature, typed_name
from weightsmith.weights.tensor.structure import View

DIALECTS = "peft", "kohya", "diffusers", "mlx"
# A single file has no config beside it, so its header holds that under this key.
_CONFIG_IN_HEADER = "adapter_config"


def parsed(stored: Checkpoint) -> Adapter:
    """The adapter that these tensors are, with the config among their files or in their header."""
    files = dict(stored.files)
    config, signature = files.pop(ADAPTER_CONFIG, None), files.pop(SIGNATURE, None)
    settings = None if config is None else read_json(config)
    if stored.config is None and LABELS in files:
        stored = replace(stored, config=read_json(files[LABELS]))
    try:
        adapter = _read(replace(stored, files=files), settings)
    except InputError as error:
        where = f"Cannot read the adapter {stored.name}"
        raise InputError(*(f"{where}: {problem}" for problem in error.problems[:5])) from error
    if signature is None:
        return adapter
    if isinstance(signature, bytes):  # just made, by an extraction
        return replace(adapter, signature=BaseSignature.model_validate_json(signature))
    return replace(adapter, signature=BaseSignature.read(signature))


def _read(stored: Checkpoint, settings: Json | None) -> Adapter:
    if not stored:
        raise InputError("It holds no tensors. Download or save it again.")
    if settings is None and _CONFIG_IN_HEADER in stored.metadata:
        settings = read_json(stored.metadata[_CONFIG_IN_HEADER].encode(errors="replace"))
    if mlx.recognises(stored, settings or {}):
        return mlx.read(stored, settings or {})
    if kohya.recognises(stored):
        return kohya.read(stored)
    if settings is not None and stored.weights_file != DIFFUSERS_WEIGHTS:
        return peft.read(stored, settings)
    if not any(map(is_factor, stored)):
        raise InputError("It is not an adapter, as it holds no factors of LoRA, LoHa or LoKr.")
    if diffusers.recognises(stored):
        return diffusers.read(stored)
    raise InputError(
        f"It holds LoRA factors, but their scale is in the {ADAPTER_CONFIG} that peft's "
        "save_pretrained() writes. Put that beside it, and name the file adapter_model.safetensors."
    )


def checked_dialect(name: str | None) -> str | None:
    """The dialect that a user names, in any case."""
    if name is None:
        return None
    if str(name).lower() not in DIALECTS:
        raise InputError(
            f"There is no dialect {name!r:.40}.{suggestion(str(name), DIALECTS)} The dialects are "
            f"{listing(DIALECTS)}."
        )
    return name.lower()


def written(
    adapter: Adapter, dialect: str, base: Checkpoint | None = None, *, one_file: bool = False
) -> Checkpoint:
    """What `save` writes as that dialect's folder, or as its single file.

    The `base` settles names that the adapter leaves open, and the adapter must fit it.
    """
    if base is not None:
        apply_adapter(base, adapter)  # computes nothing, and refuses what does not fit
        if not adapter.settings.get(BASE_KEY) and len(base.locations) == 1:
            adapter = replace(adapter, settings={**adapter.settings, BASE_KEY: typed_name(base)})
    try:
        own = _write(renamed_for(dialect, adapter, base), dialect, base)
    except InputError as error:
        where = f"Cannot write {adapter.name} in the {dialect} dialect"
        raise InputError(*(f"{where}: {problem}" for problem in error.problems[:5])) from error
    files = {**adapter.stored.files, **own.files}
    metadata = lasting(adapter.stored.metadata)
    for key in _CONFIG_IN_HEADER, diffusers.HEADER_KEY:  # they describe the old tensors
        metadata.pop(key, None)
    if one_file and ADAPTER_CONFIG in files:
        metadata[_CONFIG_IN_HEADER] = json.dumps(read_json(files.pop(ADAPTER_CONFIG)))
    if adapter.signature is not None and not one_file:
        files[SIGNATURE] = adapter.signature.to_bytes()
    return replace(
        own,
        # Other programs read no aliases, so a factor that layers share is stored for each.
        tensors={name: View(tensor, tensor.shape) for name, tensor in own.items()},
        files=files,
        name=adapter.name,
        inputs=adapter.stored.inputs | (base.inputs if base is not None else frozenset()),
        under=base,
        metadata={**metadata, **own.metadata},
    )


def _write(adapter: Adapter, dialect: str, base: Checkpoint | None) -> Checkpoint:
    if dialect == "peft":
        return peft_writing.write(adapter)
    if not adapter.changes:
        raise InputError("It has no factors, and only the peft dialect can hold whole tensors.")
    if dialect == "kohya":
        return kohya.write(adapter)
    if dialect == "diffusers":
        return diffusers.write(adapter)
    return mlx.write(adapter, base)
