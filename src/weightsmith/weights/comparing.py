"""Whether tensors are equal, and whether checkpoints fit together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from weightsmith.diagnostics.errors import Problems, counted, listing
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.engine.engine import running
from weightsmith.weights.engine.sweeps import split
from weightsmith.weights.roles import (
    is_head_weight,
    ties_embeddings,
    token_embedding,
    with_implied_head,
)
from weightsmith.weights.tensor.dtypes import Array, decode
from weightsmith.weights.tensor.files import FileTensor
from weightsmith.weights.tensor.lazy import LazyTensor


def equal(x: LazyTensor, y: LazyTensor) -> bool:
    """Compare every value, and stop at the first block that differs."""
    if x.shape != y.shape:
        return False
    if x is y or not x.size:
        return True
    with running():
        readers = [(tensor.open(), tensor.dtype) for tensor in (x, y)]
        for span in split(range(x.size), 1 << 18):
            blocks = []
            for read, dtype in readers:
                read(span.start, block := np.empty(len(span), dtype.storage))
                if x.dtype is not y.dtype:
                    block = decode(block, dtype)
                blocks.append(block)
            if not np.array_equal(blocks[0], blocks[1]):
                return False
    return True


def peek(tensor: LazyTensor, start: int, count: int) -> Array:
    """A few values, without downloading the file that they lie in."""
    count = min(count, tensor.size - start)
    if isinstance(tensor, FileTensor):
        size = tensor.dtype.itemsize
        data = tensor.file.read(tensor.offset + start * size, count * size)
        return decode(np.frombuffer(data, tensor.dtype.storage), tensor.dtype)
    with running():
        tensor.open()(start, stored := np.empty(count, tensor.dtype.storage))
    return decode(stored, tensor.dtype)


def look_equal(x: LazyTensor, y: LazyTensor) -> bool:
    """Compare only a sample from the middle, where `equal` would read too much."""
    if x is y or x.shape != y.shape or not x.size:
        return x.shape == y.shape
    start = max(0, x.size // 2 - 2048)
    return np.array_equal(peek(x, start, 4096), peek(y, start, 4096))


def with_head_tied(model: Checkpoint) -> Checkpoint:
    """Training checkpoints mostly store a tied head as a second copy of the embedding."""
    tensors, embedding = dict(model.tensors), token_embedding(model)
    if embedding and ties_embeddings(model.config):
        for name in filter(is_head_weight, model):
            if equal(tensors[name], tensors[embedding]):
                tensors[name] = tensors[embedding]
    return replace(model, tensors=tensors)


def matched(checkpoints: Sequence[Checkpoint], shared: bool) -> dict[str, tuple[LazyTensor, ...]]:
    """Each name's tensor in every checkpoint. With `shared`, names that some lack are left out.

    A name that one checkpoint ties need not be stored by the others: its partner stands in.
    """
    ties = [pair for checkpoint in checkpoints for pair in checkpoint.ties.items()]
    unshared = set().union(*checkpoints) - set(checkpoints[0]).intersection(*checkpoints)
    if unshared:
        views = [with_implied_head(c, c.config, unshared) for c in checkpoints]
    else:
        views = [dict(c) for c in checkpoints]
    for view in views:
        for absent_name, partner in [*((name, alias) for alias, name in ties), *ties]:
            if partner in view:
                view.setdefault(absent_name, view[partner])
    labels = [f"input {number} ({c.name})" for number, c in enumerate(checkpoints, 1)]
    common = [name for name in views[0] if all(name in view for view in views)]
    problems = Problems()
    if not shared or not common:
        everything = dict.fromkeys(name for view in views for name in view)
        advice = " To use only the shared names, pass keys='shared'." if common else ""
        for label, view in zip(labels, views, strict=True):
            if absent := [name for name in everything if name not in view]:
                problems.add(
                    f"{label} lacks {counted(len(absent), 'tensor')}: {listing(absent)}.{advice}"
                )
    for label, view in zip(labels[1:], views[1:], strict=True):
        pairs = [(name, views[0][name], view[name]) for name in common]
        differences = [
            f"{name} is {x.dtype} {list(x.shape)} and {y.dtype} {list(y.shape)}"
            for name, x, y in pairs
            if x.shape != y.shape or x.dtype.is_float != y.dtype.is_float
        ]
        if differences:
            problems.add(f"{labels[0]} and {label} do not fit: {listing(differences)}.")
    problems.raise_any()
    return {name: tuple(view[name] for view in views) for name in common}
