"""Where each byte of a GGUF file goes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from weightsmith.weights.gguf.arranging import ExpertStack
from weightsmith.weights.gguf.blocks import BlockType
from weightsmith.weights.gguf.container import Metadata, TensorInfo, aligned, header
from weightsmith.weights.gguf.encoding import EncodedPlace
from weightsmith.weights.io.formats.format import Layout, Place
from weightsmith.weights.tensor.arrays import ArrayTensor
from weightsmith.weights.tensor.lazy import LazyTensor
from weightsmith.weights.tensor.structure import View


def file_layout(
    file: str,
    metadata: Metadata,
    tensors: Mapping[str, LazyTensor],
    kinds: Mapping[str, BlockType],
    importances: Mapping[str, LazyTensor],
) -> Layout:
    table, size = {}, 0
    for name, tensor in tensors.items():
        table[name] = TensorInfo(tensor.shape, kinds[name].code, size)
        size = aligned(size + kinds[name].nbytes(tensor.size))
    head = header(metadata, table)
    places: dict[str, Place] = {}
    for name, tensor in tensors.items():
        offset = len(head) + table[name].offset
        place = EncodedPlace(tensor, file, offset, kinds[name], importances.get(name))
        if isinstance(tensor, ExpertStack):
            places |= _expert_places(name, place)
        else:
            places[name] = place
    end = max(place.offset + place.nbytes for place in places.values())
    if padding := len(head) + size - end:  # llama.cpp expects it after the last tensor too
        places["padding"] = Place(ArrayTensor(np.zeros(padding, np.uint8)), file, end)
    return Layout({file: head}, places)


def _expert_places(name: str, whole: EncodedPlace) -> dict[str, Place]:
    """Each is written by itself, so that what its merge holds in memory goes before the next."""
    places: dict[str, Place] = {}
    for number, expert in enumerate(whole.tensor.inputs):
        importance, width = whole.importance, expert.shape[-1]
        if importance is not None and importance.size > width:
            importance = View(importance, (width,), number * width)
        offset = whole.offset + number * whole.kind.nbytes(expert.size)
        places[f"{name}[{number}]"] = replace(
            whole, tensor=expert, offset=offset, importance=importance
        )
    return places
