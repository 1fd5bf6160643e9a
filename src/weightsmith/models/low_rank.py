"""Running a live model with low-rank changes, beside its weights or added to them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from weightsmith.models.family import Family, tied_layers
from weightsmith.models.narrow import is_plain_linear, is_transposed
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.engine.engine import running
from weightsmith.weights.engine.steps import unrounded
from weightsmith.weights.interop.adapters.lora import LowRankWeight
from weightsmith.weights.naming import match_names


class LowRank(NamedTuple):
    """The change `up @ down` to a linear layer, as in LoRA."""

    down: torch.Tensor  # rank by inputs
    up: torch.Tensor  # outputs by rank


@contextmanager
def with_low_rank(changes: Mapping[nn.Module, LowRank]) -> Iterator[None]:
    """Within the block, each layer adds its change. Gradients reach the factors."""
    with ExitStack() as stack:
        for layer, change in changes.items():
            stack.enter_context(layer.register_forward_hook(partial(_changed, change)))
        yield


def add_low_rank(changes: Mapping[nn.Module, LowRank]) -> None:
    """To the layers' own weights."""
    for layer, change in changes.items():
        weight = layer.weight.data
        if is_transposed(layer):
            weight = weight.T
        weight.addmm_(change.up.to(weight.dtype), change.down.to(weight.dtype))


def _changed(change: LowRank, _layer: nn.Module, arguments: Any, output: torch.Tensor) -> Any:
    inputs = arguments[0].reshape(-1, arguments[0].shape[-1]).to(output.dtype)
    down, up = change.down.to(output.dtype), change.up.to(output.dtype)
    rows = output.reshape(-1, output.shape[-1])
    if torch.is_grad_enabled():
        return torch.addmm(rows, inputs @ down.T, up.T).view_as(output)
    return rows.addmm_(inputs @ down.T, up.T).view_as(output)


def low_rank_changes(family: Family, checkpoint: Checkpoint) -> dict[nn.Module, LowRank] | None:
    """What a model with the weights `checkpoint.under` must add to compute the checkpoint.

    None if that is more than a plain LoRA adapter on the model's inner linear layers.
    """
    base = checkpoint.under
    if base is None or base.keys() != checkpoint.keys():
        return None
    layers, changes = _inner_layers(family), {}
    renamed = match_names(checkpoint, family.backbone.state_dict())
    for name, tensor in checkpoint.items():
        if tensor is base[name]:
            continue
        layer = layers.get(renamed.get(name, name))
        if layer is None or not isinstance(tensor, LowRankWeight) or tensor.old is not base[name]:
            return None
        if (tensor.shape, tensor.is_transposed) != (layer.weight.shape, is_transposed(layer)):
            return None
        with running():
            down, up = (unrounded(x).torch(layer.weight.device) for x in (tensor.a, tensor.b))
        changes[layer] = LowRank(down, up * tensor.scale)
    return changes


def _inner_layers(family: Family) -> dict[str, nn.Module]:
    """By the names of their weights. Tasks swap heads, and may read an output layer's weight."""
    backbone, head = family.backbone, set(family.head_parameters())
    output, tied = getattr(backbone, "get_output_embeddings", lambda: None)(), tied_layers(backbone)
    return {
        f"{name}.weight": layer
        for name, layer in backbone.named_modules()
        if is_plain_linear(layer) and layer is not output
        if name not in tied and layer.weight not in head
    }
