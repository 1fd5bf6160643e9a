"""One `torch.save` of the sharded state dictionary for each rank, as FSDP and verl write them."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from weightsmith.diagnostics.errors import InputError, listing
from weightsmith.weights.io.formats.pickles import Placeholder, attributes
from weightsmith.weights.io.formats.pytorch import TorchArchive, counts, parsing, shape_of
from weightsmith.weights.io.sharded.joining import COPY_AGAIN, Chunk, joined, require_ranks
from weightsmith.weights.tensor.files import Folder
from weightsmith.weights.tensor.lazy import LazyTensor, Shape

RANK_FILE = re.compile(r"model_world_size_([1-9]\d{0,8})_rank_(0|[1-9]\d{0,8})\.pt")


class _Cut(NamedTuple):
    """How one axis of a mesh of devices divides a tensor."""

    axis: int  # of the tensor
    after: int  # into how many parts the later axes of the mesh have divided that one first


class _OnMesh(NamedTuple):
    """A rank's part of a DTensor."""

    local: LazyTensor
    coordinate: Shape
    cuts: tuple[_Cut | None, ...]  # None where an axis of the mesh holds replicas


@dataclass
class _Parts:
    shapes: set[Shape] = field(default_factory=set)  # of the whole, as the ranks give it
    chunks: list[Chunk] = field(default_factory=list)
    on_mesh: list[_OnMesh] = field(default_factory=list)


def read_rank_files(folder: Folder) -> dict[str, LazyTensor]:
    matches = [match for match in map(RANK_FILE.fullmatch, folder.names) if match]
    sizes = sorted({int(match[1]) for match in matches})
    if len(sizes) > 1:
        raise InputError(
            f"{folder.label} holds the files of runs with {listing(map(str, sizes))} ranks. Move "
            "away those that you do not mean."
        )
    pattern = f"model_world_size_{sizes[0]}_rank_{{}}.pt"
    require_ranks(folder, {int(match[2]) for match in matches}, sizes[0], pattern)
    parts: defaultdict[str, _Parts] = defaultdict(_Parts)
    for rank in range(sizes[0]):
        with parsing(file := folder.file(pattern.format(rank))):
            archive = TorchArchive(file)
            for name, found in archive.weights().items():
                _collect(archive, name, found, parts[name])
    return {name: _whole(f"{name} in {folder.label}", own) for name, own in parts.items()}


def _collect(archive: TorchArchive, name: str, found: Placeholder, parts: _Parts) -> None:
    match found.args:
        case (Placeholder(), Placeholder(kind), (_, _, shape, *_), state) if kind.endswith(
            ".DTensor"
        ):
            parts.shapes.add(shape_of(shape))
            own = attributes(Placeholder(kind, state=state))
            local, layout = archive.tensor(name, own["_local_tensor"]), attributes(own["_spec"])
            coordinate = attributes(layout["mesh"])["_coordinate_on_dim"]
            if coordinate is not None:  # a rank outside the mesh holds nothing
                parts.on_mesh.append(_OnMesh(local, counts(coordinate), _cuts(local, layout)))
        case (Placeholder(), Placeholder(kind), (_, _, shape, *_), (shards, *_)) if kind.endswith(
            ".ShardedTensor"
        ):
            parts.shapes.add(shape_of(shape))
            for shard in map(attributes, shards):
                offsets = counts(attributes(shard["metadata"])["shard_offsets"])
                parts.chunks.append(Chunk(offsets, archive.tensor(name, shard["tensor"])))
        case _:
            tensor = archive.tensor(name, found)
            parts.shapes.add(tensor.shape)
            parts.chunks.append(Chunk((0,) * tensor.ndim, tensor))


def _cuts(local: LazyTensor, layout: dict[str, Any]) -> tuple[_Cut | None, ...]:
    cuts: list[_Cut | None] = []
    for placement in layout["placements"]:
        if not isinstance(placement, Placeholder):
            raise ValueError("a DTensor has a bad placement")
        kind = placement.name.rpartition(".")[2]
        if kind == "Replicate":
            cuts.append(None)
        elif kind in ("Shard", "_StridedShard"):
            own = attributes(placement)
            cuts.append(_Cut(*counts([own["dim"], own.get("split_factor", 1)])))
        else:
            raise _unsupported(local, f"the placement {kind}")
    for entry in layout.get("shard_order") or ():
        match entry:
            case Placeholder(args=(_, order)) if list(counts(order)) != sorted(order):
                if all(cut is None or cut.after == 1 for cut in cuts):
                    raise _unsupported(local, "a shard order of its own")
    return tuple(cuts)


def _unsupported(local: LazyTensor, what: str) -> InputError:
    return InputError(
        f"{local.origin} is a DTensor with {what}, which is not supported. Save the model with "
        "torch.distributed.checkpoint, or as a full state dict."
    )


def _whole(what: str, parts: _Parts) -> LazyTensor:
    layouts = {(part.cuts, len(part.coordinate)) for part in parts.on_mesh}
    if len(parts.shapes) > 1 or len(layouts) > 1:
        raise InputError(f"The ranks disagree on the shape or layout of {what}. {COPY_AGAIN}")
    (shape,) = parts.shapes
    # Each version of torch stores a mesh in another way. With every rank at hand, the largest
    # coordinates give its shape.
    coordinates = [part.coordinate for part in parts.on_mesh]
    mesh = [1 + max(along) for along in zip(*coordinates, strict=True)]
    return joined(what, shape, [*parts.chunks, *(_placed(x, shape, mesh) for x in parts.on_mesh)])


def _placed(part: _OnMesh, shape: Shape, mesh: list[int]) -> Chunk:
    cuts = [cut for cut in part.cuts if cut]
    if len(part.cuts) != len(mesh) or any(cut.axis >= len(shape) for cut in cuts):
        raise InputError(f"{part.local.origin} has placements that fit no mesh. {COPY_AGAIN}")
    offsets, sizes = [0] * len(shape), list(shape)
    for axis in range(len(shape)):
        for along in _cutting_order(part, axis, mesh):
            # As in torch.chunk, the parts have equal lengths, and the last ones get what is left.
            length = -(-sizes[axis] // mesh[along])
            skipped = min(length * part.coordinate[along], sizes[axis])
            offsets[axis] += skipped
            sizes[axis] = min(length, sizes[axis] - skipped)
    if tuple(sizes) != part.local.shape and (0 not in sizes or part.local.size > 0):
        raise InputError(
            f"{part.local.origin} has shape {list(part.local.shape)}, but that rank's share is "
            f"{sizes}. {COPY_AGAIN}"
        )
    return Chunk(tuple(offsets), part.local)


def _cutting_order(part: _OnMesh, axis: int, mesh: list[int]) -> list[int]:
    """The axes of the mesh cut in turn, but FSDP's waits for those of tensor parallelism."""
    order: list[int] = []
    for along, cut in reversed(list(enumerate(part.cuts))):
        if cut is None or cut.axis != axis:
            continue
        made = [math.prod(mesh[other] for other in order[:n]) for n in range(len(order) + 1)]
        if cut.after not in made:
            raise _unsupported(part.local, "shards that interleave")
        order.insert(made.index(cut.after), along)
    return order
