"""`ws.convert`: one model or adapter, in another format."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from weightsmith.config.paths import local_path
from weightsmith.diagnostics.errors import InputError, listing
from weightsmith.merging.architecture.layers import in_layer
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.comparing import with_head_tied
from weightsmith.weights.io.formats.side_files import belongs_to_tokenizer, vocabulary_files
from weightsmith.weights.io.writer import check_name
from weightsmith.weights.loading import ModelLoader, load, load_adapter
from weightsmith.weights.naming import match_names

if TYPE_CHECKING:
    from weightsmith.weights.interop.adapters.adapter import Adapter


def convert(
    model: Any,
    out: str | os.PathLike[str],
    *,
    dialect: str | None = None,
    base: Any = None,
    **options: Any,
) -> Path:
    """Write a model, a training checkpoint or an adapter in the format that `out` names.

    An adapter stays an adapter, in its own dialect unless you name another. `base` lends a config
    and a tokenizer to a model that has none, or its tensors' names to an adapter. `options` are
    those of `Checkpoint.save`, such as `quantize`.
    """
    path = Path(out).expanduser()
    return converted(model, path, dialect, base).save(path, **options)


def converted(source: Any, out: Path, dialect: str | None, base: Any) -> Checkpoint:
    """What is to be saved as `out`."""
    check_name(out)
    if isinstance(source, os.PathLike) and local_path(os.fspath(source)):
        source = os.fspath(source)
    loader, is_named = ModelLoader(), isinstance(source, str)
    if is_named and loader.names_adapter(source):
        return _converted_adapter(source, out, dialect, base)
    if dialect is not None:
        raise InputError("Only an adapter has a dialect, and this is a model. Leave --dialect out.")
    # The loader has read the headers already.
    model = loader.load(source) if is_named else load(source)
    if base is None:
        return model
    return with_head_tied(_with_files_of(model, _lender(base)))


def _converted_adapter(source: Any, out: Path, dialect: str | None, base: Any) -> Checkpoint:
    from weightsmith.merging.adapters.result import is_one_file
    from weightsmith.weights.interop.adapters.dialects import checked_dialect, written

    model = None if base is None else _lender(base)
    adapter, dialect = load_adapter(source, model), checked_dialect(dialect)
    if is_one_file(out, ".gguf"):
        if dialect is not None:
            raise InputError("A GGUF adapter has no dialect. Leave --dialect out.")
        dialect = "peft"  # the GGUF writer starts from peft's names
        if model is None:
            model = _own_base(adapter)
    # A base without weights lends only its config.
    with_weights = model or None
    one_file = is_one_file(out, ".safetensors")
    result = written(adapter, dialect or adapter.dialect, with_weights, one_file=one_file)
    return replace(result, under=model)


def _own_base(adapter: Adapter) -> Checkpoint:
    try:
        return ModelLoader().load_tokenizer(adapter.base(), None)
    except InputError as error:
        raise InputError(
            f"A GGUF adapter needs the config of the base of {adapter.name}: {error} Name the "
            "base with --base."
        ) from error


def _lender(base: Any) -> Checkpoint:
    """A folder with only a config and a tokenizer will do."""
    if isinstance(base, str | os.PathLike):
        return ModelLoader().load_tokenizer(os.fspath(base), None)
    return load(base)


def _with_files_of(model: Checkpoint, base: Checkpoint) -> Checkpoint:
    """What the model has itself always wins."""
    if model.config is None and base:
        renamed = match_names(model, base)
        model = model.with_tensors({renamed.get(name, name): x for name, x in model.items()})
        _check_fit(model, base)
    lent = dict(base.files)
    if vocabulary_files(model.files):
        lent = {name: x for name, x in lent.items() if not belongs_to_tokenizer(name)}
    return replace(
        model,
        config=model.config or base.config,
        files={**lent, **model.files},
        inputs=model.inputs | base.inputs,
    )


def _check_fit(model: Checkpoint, base: Checkpoint) -> None:
    """Under another model's config, it would load with fresh weights or not at all."""
    held = {tensor for name, tensor in base.items() if name in model}
    missing = [name for name, tensor in base.items() if tensor not in held]
    reshaped = [name for name in base if name in model and model[name].shape != base[name].shape]
    layers = {place.number for name in base if (place := in_layer(name))}
    deeper = [name for name in model if (place := in_layer(name)) and place.number not in layers]
    faults = {"lacks": missing, "has another shape for": reshaped, "has more layers, with": deeper}
    for fault, names in faults.items():
        if names:
            raise InputError(
                f"The config of {base.name} does not describe {model.name}, which {fault} "
                f"{listing(names, 3)}. As --base, name the model that it was trained from, or a "
                "folder with only its own config and tokenizer."
            )
