"""The model that transformers builds from a config, which is where peft looks for layers."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from weightsmith.diagnostics.errors import InputError, requiring
from weightsmith.runtime.fs.json_files import write_json
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.interop.layouts import in_layout_of
from weightsmith.weights.io.formats.side_files import CONFIG, Json
from weightsmith.weights.naming import match_names
from weightsmith.weights.tensor.lazy import Shape


class BuiltTensor(NamedTuple):
    shape: Shape
    is_linear: bool  # whether it belongs to a Linear or Conv1D layer


def built_tensors(config: Json) -> dict[str, BuiltTensor] | None:
    """None if transformers has no such class. No memory is taken for the weights."""
    with requiring():
        import torch
        import transformers

    kind = getattr(transformers, str(next(iter(config.get("architectures") or ()), "")), None)
    if kind is None:
        return None
    try:
        # Only from a file does transformers read its own spelling of infinity.
        with tempfile.TemporaryDirectory() as folder, torch.device("meta"):
            path = Path(folder, CONFIG)
            path.write_bytes(write_json(config))
            model = kind(kind.config_class.from_json_file(path))
    except Exception as error:
        raise InputError(f"transformers cannot build a {kind.__name__}: {error!s:.200}.") from error
    linear = {
        name
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear) or type(layer).__name__ == "Conv1D"
    }
    return {
        name: BuiltTensor(tuple(tensor.shape), name.rpartition(".")[0] in linear)
        for name, tensor in model.state_dict().items()
    }


def as_built(checkpoint: Checkpoint, built: Mapping[str, BuiltTensor]) -> Checkpoint:
    """The checkpoint with the names and the layout that its tensors have once it is loaded."""
    shapes = {name: tensor.shape for name, tensor in built.items()}
    tensors = in_layout_of(checkpoint.tensors, shapes, [checkpoint.config or {}])
    renamed = match_names(tensors, built)
    return replace(checkpoint, tensors={renamed.get(name, name): x for name, x in tensors.items()})
