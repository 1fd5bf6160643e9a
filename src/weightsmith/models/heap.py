"""Keeping the process near the size of its tensors while a training pass piles up activations.

On a CPU, each layer frees temporary tensors between those that it keeps for the backward pass.
glibc cannot fit the next layer's tensors into most of those holes, which so double the memory.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from weightsmith.data.collation import bytes_in
from weightsmith.models.family import blocks_of
from weightsmith.models.probing import device_of

# Of the blocks' outputs between two trims. The holes are about 20 times as large.
_OUTPUT_BYTES = 4_000_000

_TRIM = None
if sys.platform == "linux":
    _TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)  # musl has none


def _trim(*_: Any) -> None:
    if _TRIM:
        _TRIM(0)


@contextmanager
def trimming_heap(model: nn.Module) -> Iterator[None]:
    """Within the block, the holes go back to the system after every few layers."""
    untrimmed = 0

    def count(_block: nn.Module, _arguments: Any, output: Any) -> None:
        nonlocal untrimmed
        untrimmed += bytes_in(output)
        if untrimmed > _OUTPUT_BYTES:
            _trim()
            untrimmed = 0
            if isinstance(output, tuple):
                output = output[0]
            if isinstance(output, torch.Tensor) and output.requires_grad:
                output.register_hook(_trim)  # The backward pass leaves holes too.

    with ExitStack() as hooks:
        if torch.is_grad_enabled() and device_of(model).type == "cpu":
            for block in blocks_of(model):
                hooks.enter_context(block.register_forward_hook(count))
        yield
