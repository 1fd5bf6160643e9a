"""DeepSpeed's checkpoints, where each rank's optimizer holds a part of the weights in float32."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any

from weightsmith.diagnostics.errors import InputError, WeightsmithNote, listing, warn
from weightsmith.runtime.fs.files import File
from weightsmith.weights.io.formats.pickles import items_of
from weightsmith.weights.io.formats.pytorch import TorchArchive, counts, parsing, shape_of
from weightsmith.weights.io.sharded.joining import COPY_AGAIN, Chunk, joined, require_ranks
from weightsmith.weights.tensor.files import Folder
from weightsmith.weights.tensor.lazy import LazyTensor, Shape
from weightsmith.weights.tensor.structure import View

ZERO_FILE = re.compile(r"(\w+_)?mp_rank_\d+_(model|optim)_states\.pt")
_WHOLE_MODEL = "mp_rank_00_model_states.pt"  # up to stage 2
_MODEL_PART = "zero_pp_rank_{}_mp_rank_00_model_states.pt"  # in stage 3
_OPTIMIZER = re.compile(r"((?:bf16_|fp16_)?zero_pp_rank_)(0|[1-9]\d{0,8})(_mp_rank_00_optim_\S+)")
_OTHER_PARALLELISM = {
    "tensor or pipeline": re.compile(r".*mp_rank_0*[1-9].*|layer_\d+-model_.*"),
    "expert": re.compile(r".*expert_\d+_mp_rank.*|expp_rank_.*"),
}
_FLAT_GROUPS = "single_partition_of_fp32_groups", "fp32_flat_groups"  # up to stage 2, and in 3

Tensors = dict[str, LazyTensor]


@dataclass(frozen=True)
class _ModelState:
    file: File
    module: Tensors  # in the training's type; stage 3 leaves the parameters empty
    groups: list[dict[str, Shape]]  # the trained parameters, in the optimizer's order
    frozen: dict[str, Shape]
    fragments: Tensors  # this rank's part of each frozen one
    shared: dict[str, str]  # the other names of a parameter
    omits_frozen: bool
    step: object


@dataclass(frozen=True)
class _OptimizerState:
    file: File
    ranks: int
    flats: list[LazyTensor]  # this rank's part of each group, as a vector
    paddings: list[list[int]]  # after each parameter of each group, if any


def read_zero(folder: Folder) -> Tensors:
    for kind, pattern in _OTHER_PARALLELISM.items():
        if found := sorted(filter(pattern.fullmatch, folder.names)):
            raise _other_parallelism(f"{folder.label}, which has {found[0]},", kind)
    optimizers = _optimizer_states(folder)
    if _WHOLE_MODEL in folder.names:
        return _up_to_stage_2(_model_state(folder.file(_WHOLE_MODEL)), optimizers)
    parts = (re.fullmatch(_MODEL_PART.format(r"(0|[1-9]\d{0,8})"), name) for name in folder.names)
    ranks = {int(match[1]) for match in parts if match}
    if not ranks:
        raise InputError(f"{folder.label} lacks {_WHOLE_MODEL}, or its like. {COPY_AGAIN}")
    if not optimizers:
        raise InputError(
            f"{folder.label} lacks its optim_states.pt files, which in ZeRO stage 3 are the only "
            f"ones that hold the trained weights. {COPY_AGAIN}"
        )
    require_ranks(folder, ranks, len(optimizers), _MODEL_PART)
    models = [_model_state(folder.file(_MODEL_PART.format(rank))) for rank in sorted(ranks)]
    return _stage_3(models, optimizers)


def _other_parallelism(what: str, kind: str) -> InputError:
    return InputError(
        f"{what} was saved with {kind} parallelism, and only ZeRO's own sharding is supported. "
        "Export a whole model with the code that trained it."
    )


def _named(table: object) -> dict[str, Any]:
    return {_text(name): value for name, value in items_of(table or {})}


def _text(name: object) -> str:
    if not isinstance(name, str):
        raise ValueError("a parameter's name is not text")
    name.encode()  # refuses lone surrogates
    return name


def _model_state(file: File) -> _ModelState:
    with parsing(file):
        archive = TorchArchive(file)
        saved = _named(archive.root)
        if any("autoep" in key and value for key, value in saved.items()):
            raise _other_parallelism(file.label, "expert")
        if saved.get("mp_world_size", 1) != 1:
            raise _other_parallelism(file.label, "tensor or pipeline")

        def shapes(table: object) -> dict[str, Shape]:
            return {name: shape_of(shape) for name, shape in _named(table).items()}

        def tensors(table: object) -> Tensors:
            found = archive.weights(table) if table else {}
            return {name: archive.tensor(name, x) for name, x in found.items()}

        return _ModelState(
            file,
            tensors(saved["module"]),
            [shapes(group) for group in saved.get("param_shapes") or ()],
            shapes(saved.get("frozen_param_shapes")),
            tensors(saved.get("frozen_param_fragments")),
            {alias: _text(name) for alias, name in _named(saved.get("shared_params")).items()},
            omits_frozen=saved.get("frozen_param_shapes") is None,
            step=counts([saved.get("global_steps", 0)]),
        )


def _optimizer_states(folder: Folder) -> list[_OptimizerState]:
    matches = [m for m in map(_OPTIMIZER.fullmatch, sorted(folder.names)) if m]
    matches = [match for match in matches if ZERO_FILE.fullmatch(match[0])]
    if not matches:
        return []
    if len({match[1] for match in matches}) > 1:
        raise InputError(
            f"{folder.label} holds the optimizer's files of runs in two precisions. Move away "
            "those that an earlier run has left there."
        )
    states = {int(match[2]): _optimizer_state(folder.file(match[0])) for match in matches}
    first = states[min(states)]
    require_ranks(folder, states, first.ranks, f"{matches[0][1]}{{}}{matches[0][3]}")
    for state in states.values():
        if (state.ranks, len(state.flats)) != (first.ranks, len(first.flats)):
            raise _mismatch(state.file, first.file)
    return [states[rank] for rank in sorted(states)]


def _optimizer_state(file: File) -> _OptimizerState:
    with parsing(file):
        archive = TorchArchive(file)
        saved = _named(_named(archive.root)["optimizer_state_dict"])
        ranks = saved["partition_count"]
        if not isinstance(ranks, list):  # up to stage 2, there is a count for each group
            ranks = [ranks]
        if len({shape_of([count]) for count in ranks}) > 1:
            raise _other_parallelism(file.label, "expert")
        stored = saved.get(_FLAT_GROUPS[0]) or saved[_FLAT_GROUPS[1]]
        flats = [archive.tensor("the weights", x) for x in stored]
        if any(x.ndim != 1 or x.dtype is not flats[0].dtype for x in flats):
            raise ValueError("its weights are not vectors of one type")
        paddings = [
            [counts([padding])[0] for padding in group]
            for group in saved.get("param_alignment_paddings") or ()
        ]
        return _OptimizerState(file, ranks[0], flats, paddings)


def _mismatch(file: File, other: File) -> InputError:
    return InputError(
        f"{file.label} does not fit {other.label}: they are from different runs or steps, or one "
        f"is damaged. {COPY_AGAIN}"
    )


def _end_to_end(what: str, parts: list[LazyTensor]) -> LazyTensor:
    chunks, length = [], 0
    for part in parts:
        chunks.append(Chunk((length,), View(part, (part.size,))))
        length += part.size
    return joined(what, (length,), chunks)


def _up_to_stage_2(model: _ModelState, optimizers: list[_OptimizerState]) -> Tensors:
    """A group's parameters lie end to end in one vector, which is cut among the ranks."""
    if not optimizers:
        if model.groups:
            text = "has no optimizer's files beside it, so its own, rounded weights are read"
            warn(f"{model.file.label} {text}.", WeightsmithNote)
        return _completed(model, {})
    first, trained = optimizers[0], Tensors()
    paddings = first.paddings or [[0] * len(group) for group in model.groups]
    if len(first.flats) != len(model.groups) or [*map(len, paddings)] != [*map(len, model.groups)]:
        raise _mismatch(first.file, model.file)
    for number, group in enumerate(model.groups):
        parts = [state.flats[number] for state in optimizers]
        flat, start = _end_to_end(f"the weights in {first.file.label} and its like", parts), 0
        for (name, shape), padding in zip(group.items(), paddings[number], strict=True):
            trained[name] = View(flat, shape, start)
            start += math.prod(shape) + padding
        # The vector is padded to a multiple of twice the ranks, and may be saved with that.
        if not start <= flat.size <= start + -start % (2 * first.ranks):
            raise _mismatch(first.file, model.file)
    return _completed(model, trained)


def _stage_3(models: list[_ModelState], optimizers: list[_OptimizerState]) -> Tensors:
    """Each parameter is cut among the ranks, and a rank's parts lie end to end."""
    model, ranks = models[0], len(models)
    for other in models:
        if (other.step, other.groups, other.frozen) != (model.step, model.groups, model.frozen):
            raise _mismatch(other.file, model.file)

    def share(shape: Shape) -> int:
        return -(-math.prod(shape) // ranks)

    def whole(name: str, shape: Shape, parts: list[LazyTensor]) -> LazyTensor:
        return View(_end_to_end(f"{name} of {model.file.label}", parts), shape)

    shapes = {name: shape for group in model.groups for name, shape in group.items()}
    flats = []
    for state in optimizers:
        if sum(x.size for x in state.flats) != sum(map(share, shapes.values())):
            raise _mismatch(state.file, model.file)
        flats.append(_end_to_end(f"the weights in {state.file.label}", state.flats))
    tensors, start = Tensors(), 0
    for name, shape in shapes.items():
        tensors[name] = whole(name, shape, [View(flat, (share(shape),), start) for flat in flats])
        start += share(shape)
    for name, shape in model.frozen.items():
        for other in models:
            if name not in other.fragments or other.fragments[name].size != share(shape):
                raise _mismatch(other.file, model.file)
        tensors[name] = whole(name, shape, [other.fragments[name] for other in models])
    tensors = _completed(model, tensors)
    known = shapes.keys() | model.frozen.keys()
    lost = [name for name, x in tensors.items() if x.shape == (0,) and name not in known]
    if lost or model.omits_frozen:
        such_as = f" It has no values for {listing(lost, 3)}." if lost else ""
        warn(f"{model.file.label} was saved without any frozen or shared parameters.{such_as}")
    return {name: tensor for name, tensor in tensors.items() if name not in lost}


def _completed(model: _ModelState, parameters: Tensors) -> Tensors:
    """With the buffers and whatever else the module holds, and with its ties, in its order."""
    # Whole tensors show their ties by themselves, even if DeepSpeed did not list them.
    masters = {model.module[name]: x for name, x in parameters.items() if name in model.module}
    tensors = {name: masters.get(x, x) if x.size else x for name, x in model.module.items()}
    tensors |= parameters
    for alias, name in model.shared.items():
        if name in tensors and alias not in parameters:
            tensors[alias] = tensors[name]
    return tensors
