"""Applying one step to each tensor of several models, which every function of arithmetic does."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from enum import auto
from typing import Any, TypedDict

from weightsmith.config.choices import Choice
from weightsmith.diagnostics.errors import InputError
from weightsmith.weights.belonging import why_not_added
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.comparing import matched
from weightsmith.weights.engine import steps
from weightsmith.weights.engine.evaluating import each_named
from weightsmith.weights.interop.plain import deliver, is_plain
from weightsmith.weights.io.formats.side_files import with_setting
from weightsmith.weights.loading import load
from weightsmith.weights.operands import check_operands, described
from weightsmith.weights.roles import is_head_weight, ties_embeddings, token_embedding
from weightsmith.weights.tensor.dtypes import DType, parse_result_dtype
from weightsmith.weights.tensor.lazy import LazyTensor
from weightsmith.weights.tensor.recoding import ComplexNumbers, RealPairs
from weightsmith.weights.tensor.wrapping import is_module, lazy_tensors


class KeyRule(Choice):
    STRICT = auto()
    SHARED = auto()


class Options(TypedDict, total=False):
    dtype: object  # the type to round the result to
    device: object
    allow_crimes: bool  # combine models that do not belong together
    allow_nonfinite: bool  # let NaN and infinity into a dict


def _groups(checkpoints: Sequence[Checkpoint], keys: str) -> dict[str, tuple[LazyTensor, ...]]:
    shared = KeyRule(keys) is KeyRule.SHARED
    for checkpoint in checkpoints:
        if "quantization_config" in (checkpoint.config or {}):
            raise InputError(
                f"{checkpoint.name} is quantised, so its numbers are codes and not weights. "
                "ws.merge('passthrough', [model]) gives the weights, if it can decode them."
            )
    return matched(checkpoints, shared)


def combine(
    step: Callable[..., LazyTensor],
    operands: list[Any],
    keys: str,
    options: Mapping[str, Any],
    subtracted: Sequence[bool] = (),
    is_sum: bool = True,
    is_linear: bool = True,
) -> Any:
    """`subtracted` tells for each operand whether it has a negative sign in the result.

    `is_linear` says that the step only adds its operands up, each times some real number.
    """
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    dtype = None
    if options.get("dtype"):
        dtype = parse_result_dtype(options["dtype"])
    device = options.get("device")
    is_eager = all(map(is_plain, operands))
    checkpoints = [viewed(operand) if is_eager else load(operand) for operand in operands]
    groups = _groups(checkpoints, keys)
    if not options.get("allow_crimes"):
        _check_live_tokenizers(operands, checkpoints, groups)
        if is_sum:
            _check_belonging(checkpoints)
    results = {}  # by operands, so that what is tied in all of them stays tied
    for xs in dict.fromkeys(groups.values()):
        if xs[0].dtype is DType.complex64:
            results[xs] = _on_complex(step, xs, is_linear)
        elif not xs[0].dtype.is_float:
            results[xs] = xs[0]
        elif dtype:
            results[xs] = steps.rounded(step(*xs), dtype)
        else:
            results[xs] = step(*xs)
    # The result has the config and the side files of this one.
    reference = next((c for c in checkpoints if c.config is not None), checkpoints[0])
    result = replace(
        reference.with_tensors({name: results[xs] for name, xs in groups.items()}),
        name="a result of arithmetic",
        inputs=frozenset().union(*(checkpoint.inputs for checkpoint in checkpoints)),
        device=checkpoints[0].device if device is None else str(device),
    )
    if _unties_head(result, reference):  # a loader that trusts the config would drop the head
        result = replace(result, config=with_setting(result.config, "tie_word_embeddings", False))
    signs = subtracted or [False] * len(operands)
    result = described(result, checkpoints, signs, bool(options.get("allow_crimes")))
    if is_eager:
        return deliver(result, operands[0], device, bool(options.get("allow_nonfinite")))
    return result


def _on_complex(
    step: Callable[..., LazyTensor], xs: Sequence[LazyTensor], is_linear: bool
) -> LazyTensor:
    if not is_linear or any(x.dtype is not DType.complex64 for x in xs):
        raise InputError(
            f"{xs[0].origin} is complex, and such tensors can only be added to one another, "
            "subtracted and scaled. Leave it out with select(exclude=...)."
        )
    return ComplexNumbers(step(*map(RealPairs, xs)))


def _unties_head(result: Checkpoint, reference: Checkpoint) -> bool:
    """Whether the result has a head of its own where the reference's config ties it."""
    if not token_embedding(result) or not ties_embeddings(reference.config):
        return False
    for name in filter(is_head_weight, result):
        was_tied = name not in reference or name in reference.ties
        if was_tied and name not in result.ties:
            return True
    return False


def _check_belonging(models: Sequence[Checkpoint]) -> None:
    # The first operand may be a bare dict, which tells nothing.
    described_models = [model for model in models if model.config or model.files]
    for model in described_models[1:]:
        if problem := why_not_added(described_models[0], model):
            raise InputError(
                f"{problem} To combine them all the same, call the function in `ws.arithmetic` "
                "with allow_crimes=True."
            )


def _check_live_tokenizers(
    operands: Sequence[Any], checkpoints: Sequence[Checkpoint], names: Collection[str]
) -> None:
    """A live model holds no tokenizer, but may know the folder that it was loaded from."""
    if len(operands) < 2 or not any(map(is_module, operands)):
        return
    from weightsmith.weights.interop.live import described_by

    models = list(checkpoints)
    for index, operand in enumerate(operands):
        if is_module(operand):
            models[index] = replace(models[index], files=described_by(operand).files)
    check_operands(models, names)


def viewed(model: Any) -> Checkpoint:
    """`load` for a model that is done with at once, so that its arrays need no copy."""
    if is_plain(model) and isinstance(model, Mapping):
        return Checkpoint(lazy_tensors(model), name="a state dict")
    return load(model)


def summed(
    measure: Callable[[Sequence[LazyTensor]], Any],
    operands: list[Any],
    keys: str,
    allow_crimes: bool = False,
) -> Any:
    checkpoints = [viewed(operand) for operand in operands]
    groups = _groups(checkpoints, keys)
    if not allow_crimes:
        check_operands(checkpoints, groups)
        _check_live_tokenizers(operands, checkpoints, groups)
    names = {groups[name]: name for name in sorted(groups)}
    reals = {name: [*map(_as_real, xs)] for xs, name in names.items()}
    floats = {name: xs for name, xs in reals.items() if xs[0].dtype.is_float}
    return sum(each_named(lambda _, xs: measure(xs), floats))


def _as_real(tensor: LazyTensor) -> LazyTensor:
    if tensor.dtype is DType.complex64:
        return RealPairs(tensor)
    return tensor
