"""The bridge to torch's modules. It is imported only once someone uses torch."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from weightsmith.diagnostics.errors import requiring
from weightsmith.runtime.fs.json_files import write_json
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.engine.evaluating import materialize
from weightsmith.weights.io.formats.side_files import find_side_files
from weightsmith.weights.tensor.files import LocalFolder
from weightsmith.weights.tensor.lazy import LazyTensor
from weightsmith.weights.tensor.torch_tensors import TorchTensor, stored_array, torch_dtype
from weightsmith.weights.tensor.wrapping import kept_tensors

with requiring():
    import torch


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """The transformers model within torch.compile or DDP, or else the module itself."""
    inner = module
    while not hasattr(type(inner), "config_class"):
        children = dict(inner.named_children())
        if list(children) not in (["module"], ["_orig_mod"]):
            return module
        (inner,) = children.values()
    return inner if len(inner.state_dict()) == len(module.state_dict()) else module


def to_torch(tensor: LazyTensor, device: str | torch.device | None = None) -> torch.Tensor:
    result = torch.empty(tensor.size, dtype=torch_dtype(tensor.dtype), device="cpu")
    if tensor.size:
        materialize(tensor, stored_array(result, tensor.dtype))
    return result.reshape(tensor.shape).to(device or "cpu")


def fill_in_place(target: TorchTensor, source: LazyTensor) -> bool:
    """Compute straight into the live memory, if it is laid out for that."""
    live = target.live
    plain = live.layout == torch.strided and live.device.type == "cpu" and live.is_contiguous()
    if plain and source.dtype is target.dtype and target.size:
        materialize(source, stored_array(live.view(-1), target.dtype))
        torch.autograd.graph.increment_version(live)
        return True
    return False


def load_module(module: torch.nn.Module) -> Checkpoint:
    """A live model's state, with its config and generation settings if it is from transformers."""
    module = unwrapped(module)  # a wrapper's names would not fit the config
    config, files = _settings(getattr(module, "config", None)), {}
    if config is not None:
        classes = (kind for kind in type(module).__mro__ if hasattr(kind, "config_class"))
        own_class = [kind.__name__ for kind in classes][:1]
        config["architectures"] = own_class or config.get("architectures")
    if generation := _settings(getattr(module, "generation_config", None)):
        files["generation_config.json"] = write_json(generation)
    name = f"a live {type(module).__name__}"
    return Checkpoint(kept_tensors(module.state_dict()), config, files, name)


def described_by(module: torch.nn.Module) -> Checkpoint:
    """A live model's labels, and the tokenizer in the folder that transformers loaded it from."""
    config, files = _settings(getattr(module, "config", None)), {}
    source = getattr(module, "name_or_path", None)
    if isinstance(source, str) and os.path.isdir(source):
        files = find_side_files(LocalFolder(Path(source)), None)
    return Checkpoint({}, config, files, f"the live {type(module).__name__}")


def _settings(config: Any) -> Any:
    if not hasattr(config, "to_json_string"):
        return None
    return json.loads(config.to_json_string())
