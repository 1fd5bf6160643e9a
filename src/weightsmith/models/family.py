"""A family is what the trainer needs to know of a model, besides its module."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from weightsmith.errors import InputError
from weightsmith.weights.loading import load


@dataclass(frozen=True)
class Head:
    """What a task asks of a model's last layer."""

    size: int
    labels: tuple[str, ...] | None = None  # None for regression


class Inputs:
    """Turns a sample's input into a model's. It goes to the workers, so it holds no weights."""

    tokenizer: Any = None

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str) or (isinstance(value, tuple) and isinstance(value[0], str)):
            raise InputError(
                f"The input is the text {value!r:.40}, but the model takes numbers. Use a text "
                "model, such as text_encoder, or name other columns as the task's `input`."
            )
        return value

    def save(self, folder: Path) -> None:
        """Write what is needed to feed the saved model alike."""


class Family:
    """Any torch module. It is fed tensors, and saved as its state dict."""

    def __init__(self, module: nn.Module, head: Head | None = None) -> None:
        self.module = module
        self.head = head
        self.inputs = Inputs()
        self.adapter: Any = None  # peft's wrapper; the adapter's layers are within `module`
        self.saves_adapter = False  # alone, and not merged into the weights

    @property
    def backbone(self) -> nn.Module:
        """The part that takes an adapter."""
        return self.module

    def head_parameters(self) -> list[nn.Parameter]:
        """Those that are trained in full beside an adapter."""
        return []

    def checkpoint_activations(self) -> None:
        """Compute each block's activations again in the backward pass, instead of keeping them."""
        for block in _blocks(self.module):
            block.forward = functools.partial(_recomputed, block, block.forward)

    def save(self, folder: Path) -> None:
        if self.adapter is not None:
            self.adapter.merge_and_unload()
            self.adapter = None
        self._save_whole(folder)

    def _save_whole(self, folder: Path) -> None:
        checkpoint = load(self.module)
        if self.head and self.head.labels:
            labels = {str(number): label for number, label in enumerate(self.head.labels)}
            checkpoint = replace(
                checkpoint, config={**(checkpoint.config or {}), "id2label": labels}
            )
        checkpoint.save(folder, fsync=False, allow_nonfinite=True)  # a mask may hold infinities


def _blocks(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists of layers."""
    if isinstance(module, nn.ModuleList | nn.Sequential):
        return [block for block in module if any(True for _ in block.parameters())]
    return [block for child in module.children() for block in _blocks(child)]


def _recomputed(block: nn.Module, forward: Any, *arguments: Any, **options: Any) -> Any:
    from torch.utils.checkpoint import checkpoint

    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    passes = iter([False])

    def run(*arguments: Any, **options: Any) -> Any:
        is_repeat = next(passes, True)
        # BatchNorm would count the batch twice.
        kept = [(buffer, buffer.clone()) for buffer in block.buffers()] if is_repeat else []
        try:
            return forward(*arguments, **options)
        finally:
            for buffer, values in kept:
                buffer.data.copy_(values)

    return checkpoint(run, *arguments, use_reentrant=False, **options)
