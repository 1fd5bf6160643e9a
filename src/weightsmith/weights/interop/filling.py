"""Filling a live model from a checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from tempfile import SpooledTemporaryFile
from typing import IO, TYPE_CHECKING, Any

from weightsmith.diagnostics.errors import InputError, Problems, counted, listing
from weightsmith.weights.belonging import other_settings
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.comparing import equal
from weightsmith.weights.engine.evaluating import each_named
from weightsmith.weights.engine.spilling import explained
from weightsmith.weights.engine.steps import rounded
from weightsmith.weights.interop.layouts import in_layout_of
from weightsmith.weights.interop.live import described_by, fill_in_place, unwrapped
from weightsmith.weights.naming import match_names
from weightsmith.weights.operands import compare_rows
from weightsmith.weights.roles import with_implied_head
from weightsmith.weights.tensor.arrays import ArrayTensor
from weightsmith.weights.tensor.dtypes import RESULT_TYPES
from weightsmith.weights.tensor.lazy import LazyTensor, ancestry
from weightsmith.weights.tensor.torch_tensors import (
    TorchTensor,
    from_raw_bytes,
    raw_bytes,
    storage_of,
)
from weightsmith.weights.tensor.wrapping import is_module, is_torch_tensor, lazy_tensors

if TYPE_CHECKING:
    import torch

_MOST_IN_MEMORY = 64 << 20  # bytes. The old values of a larger model wait in a temporary file.
_USE_ONE_ARCHITECTURE = "Use models of one architecture."


def fill_model(
    checkpoint: Checkpoint, model: torch.nn.Module, strict: bool, allow_crimes: bool
) -> None:
    """Fill a user's model. If anything fails, it is put back as it was."""
    filling = _Filling(checkpoint, model, strict, advice="Pass strict=False to skip them.")
    if not allow_crimes:
        live = described_by(filling.model)
        problem = compare_rows([checkpoint, live], filling.sources).problem
        if not problem:
            problem = other_settings(checkpoint, live) or ""
        if problem:
            raise InputError(
                f"{problem} Load the model with the checkpoint's config and tokenizer, or pass "
                "allow_crimes=True."
            )
    with _undone_on_failure([filling.targets[name] for name in filling.sources], filling.hand_back):
        filling.run()


def refill(checkpoint: Checkpoint, model: torch.nn.Module) -> None:
    """Fill a model of our own, whose old values are of no use."""
    _Filling(checkpoint, model, strict=True).run()


def fill_part(checkpoint: Checkpoint, part: torch.nn.Module, optional: Collection[str]) -> None:
    """`refill` a module but its `optional` names, from a checkpoint that may hold more."""
    needed = part.state_dict().keys() - set(optional)
    _Filling(checkpoint, part, strict=False, needed=needed).run()


class _Filling:
    """The tensors of a model, and a source that fits for each that is to be filled."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        model: torch.nn.Module,
        strict: bool,
        needed: Collection[str] = (),
        advice: str = _USE_ONE_ARCHITECTURE,
    ) -> None:
        """`needed` names what must be filled even if it is not `strict`.

        `advice` ends the message about tensors that only one of the two has.
        """
        if not is_module(model):
            raise InputError(f"load_into needs an nn.Module, not a {type(model).__name__}.")
        model = unwrapped(model)
        state = model.state_dict()
        targets = {name: x for name, x in lazy_tensors(state).items() if isinstance(x, TorchTensor)}
        shapes = {name: target.shape for name, target in targets.items()}
        offered = in_layout_of(checkpoint, shapes, [checkpoint.config or {}])
        renamed = match_names(offered, targets)
        offered = {renamed.get(name, name): tensor for name, tensor in offered.items()}
        offered = with_implied_head(offered, checkpoint.config, targets)
        unmatched = offered.keys() - targets.keys() and set(needed or targets) - offered.keys()
        if unmatched and hasattr(type(model), "config_class"):
            offered = _converted(checkpoint, model, strict) or offered
        both = f"{checkpoint.name} and the {type(model).__name__}"
        sources = _pair(offered, targets, strict, both, advice)
        covered = {targets[name] for name in sources}
        if absent := sorted(
            name for name in needed if name in targets and targets[name] not in covered
        ):
            raise InputError(
                f"Of {both}, only the model has {counted(len(absent), 'tensor')}: "
                f"{listing(absent)}. {_USE_ONE_ARCHITECTURE}"
            )
        self.model, self.targets, self.sources, self._state = model, targets, sources, state

    def run(self) -> None:
        targets, sources = self.targets, dict(self.sources)
        # A model that is also an input must keep its values until all of the result is known.
        read = set(map(_storage, ancestry(sources.values())))
        postpone = any(targets[name].storage in read for name in sources)
        for name, source in sources.items():
            if source.dtype.is_float and targets[name].dtype in RESULT_TYPES:
                sources[name] = rounded(source, targets[name].dtype)
        if postpone:
            for name, values in zip(
                sources, each_named(lambda _, x: x.torch(), sources), strict=True
            ):
                targets[name].assign(values)
        else:
            filled = each_named(lambda name, x: fill_in_place(targets[name], x), sources)
            # The rest need a whole copy each, so they go one at a time, with all threads.
            for name in [name for name, done in zip(sources, filled, strict=True) if not done]:
                each_named(lambda name, x: targets[name].assign(x.torch()), {name: sources[name]})
        self.hand_back()

    def hand_back(self) -> None:
        """A hook or `get_extra_state` may hand out copies, which only the model takes back."""
        own = {storage_of(x) for x in (*self.model.parameters(), *self.model.buffers())}
        filled = [self.targets[name] for name in self.sources]
        if any(target.size and target.storage not in own for target in filled):
            self.model.load_state_dict(self._state)


def _storage(tensor: LazyTensor) -> Hashable:
    """The live memory that a tensor is a view of, if any."""
    if isinstance(tensor, TorchTensor):
        return tensor.storage
    if isinstance(tensor, ArrayTensor):
        owner: Any = tensor.owner
        if is_torch_tensor(owner):
            return storage_of(owner)
    return None


def _pair(
    offered: Mapping[str, LazyTensor],
    targets: Mapping[str, TorchTensor],
    strict: bool,
    both: str,
    advice: str,
) -> dict[str, LazyTensor]:
    """The source for each distinct tensor of the model, under one of that tensor's names."""
    problems = Problems()
    filled: dict[LazyTensor, str] = {}
    for name, target in targets.items():
        if name not in offered:
            continue
        source, first = offered[name], filled.setdefault(target, name)
        if source.shape != target.shape:
            problems.add(f"{name} is {list(source.shape)} and {list(target.shape)} in {both}.")
        elif source.dtype.is_float != target.dtype.is_float:
            problems.add(f"{name} is {source.dtype} and {target.dtype} in {both}.")
        elif str(target.live.layout) != "torch.strided":
            problems.add(f"The model holds {name} as a sparse tensor, which cannot be filled.")
        elif not equal(source, offered[first]):
            problems.add(
                f"The model ties {name} to {first}, but they differ in the checkpoint. Build the "
                "model untied (tie_word_embeddings=False)."
            )
    used = {offered[name] for name in filled.values()}
    absent = [name for name, target in targets.items() if target not in filled]
    extra = [name for name, x in offered.items() if name not in targets and x not in used]
    ending = f" {advice}" if filled else ""
    for names, owner in (absent, "model"), (extra, "checkpoint"):
        if names and (strict or not filled):
            problems.add(
                f"Of {both}, only the {owner} has {counted(len(names), 'tensor')}: "
                f"{listing(names)}.{ending}"
            )
    problems.raise_any()
    return {name: offered[name] for name in filled.values()}


def _converted(checkpoint: Checkpoint, model: Any, strict: bool) -> dict[str, LazyTensor] | None:
    """Have transformers convert a stored layout in the ways that `in_layout_of` cannot."""
    config = getattr(model, "config", None)
    if (checkpoint.config or {}).get("model_type") != getattr(config, "model_type", ""):
        return None
    twin, report = type(model).from_pretrained(
        None,
        config=config,
        state_dict=checkpoint.to(device="cpu").state_dict(),
        dtype=model.dtype,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    if report["mismatched_keys"] or report["error_msgs"] or (strict and any(report.values())):
        return None
    tensors = lazy_tensors(twin.state_dict())
    invented = {tensors.get(name) for name in report["missing_keys"]}
    return {name: x for name, x in tensors.items() if x not in invented}


@contextmanager
def _undone_on_failure(
    tensors: Sequence[TorchTensor], after_undoing: Callable[[], None]
) -> Iterator[None]:
    """If the block raises anything, Ctrl-C included, the tensors get their old bits again."""
    with SpooledTemporaryFile(_MOST_IN_MEMORY) as file:
        with explained():
            if sum(tensor.nbytes for tensor in tensors) > _MOST_IN_MEMORY:
                file.rollover()
            for tensor in tensors:
                file.write(raw_bytes(tensor.live))
            file.flush()
        try:
            yield
        except BaseException:
            _restore(tensors, file)
            after_undoing()
            raise


def _restore(tensors: Sequence[TorchTensor], file: IO[bytes]) -> None:
    done = offset = 0
    while done < len(tensors):
        try:
            tensor = tensors[done]
            file.seek(offset)
            if tensor.size:
                tensor.assign(from_raw_bytes(file.read(tensor.nbytes), tensor))
            done, offset = done + 1, offset + tensor.nbytes
        except KeyboardInterrupt:  # a second Ctrl-C must not leave the model half restored
            continue
