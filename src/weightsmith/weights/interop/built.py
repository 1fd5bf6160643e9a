"""The model that transformers builds from a config, which is where peft looks for layers."""

from __future__ import annotations

import re
import tempfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from weightsmith.diagnostics.errors import InputError, requiring
from weightsmith.runtime.fs.json_files import write_json
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.interop.conversions import renamed_by_own_rules
from weightsmith.weights.interop.layouts import in_layout_of
from weightsmith.weights.io.formats.side_files import CONFIG, Json
from weightsmith.weights.naming import match_names
from weightsmith.weights.tensor.lazy import Shape


class BuiltTensor(NamedTuple):
    shape: Shape
    takes_lora: bool  # whether factors that peft puts on its layer act as a change of it
    is_tied: bool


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
    state = model.state_dict(keep_vars=True)
    uses = Counter(map(id, state.values()))
    built = {}
    for name, tensor in state.items():
        is_tied = uses[id(tensor)] > 1
        takes_lora = not is_tied and _takes_lora(model, name.rpartition(".")[0], config)
        built[name] = BuiltTensor(tuple(tensor.shape), takes_lora, is_tied)
    return built


def _takes_lora(model: Any, path: str, config: Json) -> bool:
    import torch

    parent, _, name = path.rpartition(".")
    layer = type(model.get_submodule(path))
    # A subclass with a forward of its own, such as a grouped layer, is no plain product.
    if layer.forward is not torch.nn.Linear.forward and layer.__name__ != "Conv1D":
        return False
    # Routers, and Mamba's mixers, read some weights without calling their layers.
    owner = type(model.get_submodule(parent)).__name__
    if "Router" in owner or (re.search("Mamba|Mixer", owner) and name in ("dt_proj", "out_proj")):
        return False
    # peft renames the factors' keys as if they were old, and then skips those that it has spoilt.
    key = f"base_model.model.{path}.lora_A.weight"
    return renamed_by_own_rules(key, config) == key


def as_built(checkpoint: Checkpoint, built: Mapping[str, BuiltTensor]) -> Checkpoint:
    """The checkpoint with the names and the layout that its tensors have once it is loaded."""
    shapes = {name: tensor.shape for name, tensor in built.items()}
    tensors = in_layout_of(checkpoint.tensors, shapes, [checkpoint.config or {}])
    renamed = match_names(tensors, built)
    return replace(checkpoint, tensors={renamed.get(name, name): x for name, x in tensors.items()})
