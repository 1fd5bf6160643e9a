"""Arithmetic on whole models.

An operand is a `Checkpoint`, a mapping of torch tensors or NumPy arrays, or anything else that
`ws.load` takes. If all operands are plain mappings or modules, the result is a new dict of dense
tensors, each on the device of the first operand's; otherwise it is a lazy `Checkpoint`.

Integer and boolean tensors are never computed on. A result has the first operand's, and
`dot`, `norm`, `cosine`, `flatten` and `count_parameters` pass over them. Tied tensors count once.
"""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Unpack

import numpy as np

from weightsmith.diagnostics.errors import InputError, listing, suggestion
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.combining import Options, combine, summed, viewed
from weightsmith.weights.comparing import matched
from weightsmith.weights.engine import statistics, steps
from weightsmith.weights.interop.plain import convert, deliver, is_plain, plain_values
from weightsmith.weights.loading import load
from weightsmith.weights.naming import Pattern, compile_pattern, natural_order
from weightsmith.weights.operands import check_operands
from weightsmith.weights.tensor.dtypes import parse_result_dtype, promote
from weightsmith.weights.tensor.lazy import LazyTensor
from weightsmith.weights.tensor.structure import Concatenated, View
from weightsmith.weights.tensor.wrapping import is_module, lazy_tensors

__all__ = [
    "add",
    "average",
    "check_compatible",
    "cosine",
    "count_parameters",
    "divide",
    "dot",
    "flatten",
    "interpolate",
    "multiply",
    "norm",
    "power",
    "rename",
    "select",
    "subtract",
    "to",
    "total",
    "unflatten",
    "weighted_sum",
]


_DEVICE = re.compile(r"(cpu|cuda|mps|xpu|meta)(:\d+)?")


def add(a: Any, b: Any, *, keys: str = "strict", **options: Unpack[Options]) -> Any:
    """`a + b`, where either may be a number."""
    return _binary(steps.add, a, b, keys, options)


def subtract(a: Any, b: Any, *, keys: str = "strict", **options: Unpack[Options]) -> Any:
    """`a - b`, where either may be a number."""
    return _binary(lambda x, y: x - y, a, b, keys, options, subtracts=True)


def multiply(a: Any, b: Any, *, keys: str = "strict", **options: Unpack[Options]) -> Any:
    """The elementwise product, where either may be a number."""
    if _is_number(a):
        a, b = b, a
    if _is_number(b):
        return combine(lambda x: x * _number(b), [a], keys, options, [_number(b) < 0])
    return combine(steps.multiply, [a, b], keys, options, is_sum=False, is_linear=False)


def divide(a: Any, divisor: float, **options: Unpack[Options]) -> Any:
    if not _number(divisor):
        raise InputError("Cannot divide a model by zero.")
    return combine(lambda x: x / _number(divisor), [a], "strict", options, [divisor < 0])


def power(a: Any, exponent: float, **options: Unpack[Options]) -> Any:
    return combine(
        lambda x: steps.power(x, _number(exponent)), [a], "strict", options, is_linear=False
    )


def total(models: Iterable[Any], *, keys: str = "strict", **options: Unpack[Options]) -> Any:
    return combine(lambda *xs: steps.total(xs), _several(models), keys, options)


def average(models: Iterable[Any], *, keys: str = "strict", **options: Unpack[Options]) -> Any:
    return combine(lambda *xs: steps.mean(xs), _several(models), keys, options)


def weighted_sum(
    models: Iterable[Any],
    weights: Iterable[float],
    *,
    keys: str = "strict",
    **options: Unpack[Options],
) -> Any:
    operands, factors = _several(models), [_number(weight) for weight in weights]
    if len(factors) != len(operands):
        raise InputError(f"There are {len(operands)} models but {len(factors)} weights.")
    subtracted = [factor < 0 for factor in factors]
    return combine(lambda *xs: steps.weighted_sum(xs, factors), operands, keys, options, subtracted)


def interpolate(
    a: Any, b: Any, t: float, *, keys: str = "strict", **options: Unpack[Options]
) -> Any:
    """`(1 - t) a + t b`."""
    return weighted_sum([a, b], [1 - _number(t), t], keys=keys, **options)


def dot(a: Any, b: Any, *, keys: str = "strict", allow_crimes: bool = False) -> float:
    return float(
        summed(lambda xs: statistics.dots([(xs[0], xs[1])])[0], [a, b], keys, allow_crimes)
    )


def norm(a: Any, order: Literal[1, 2] = 2) -> float:
    if order == 1:
        return float(summed(lambda xs: statistics.exact_absolute_sum(xs[0]), [a], "strict"))
    if order != 2:
        raise InputError(f"The order of a norm is 1 or 2, not {order!r}.")
    return math.sqrt(summed(lambda xs: statistics.gram(xs)[0, 0], [a], "strict"))


def cosine(a: Any, b: Any, *, keys: str = "strict", allow_crimes: bool = False) -> float:
    """The cosine of the angle between two models, or 0 if either is all zeros."""
    gram = np.zeros((2, 2)) + summed(statistics.gram, [a, b], keys, allow_crimes)
    lengths = math.sqrt(gram[0, 0]) * math.sqrt(gram[1, 1])
    if not lengths:
        return 0.0
    return float(np.clip(gram[0, 1] / lengths, -1, 1))


def count_parameters(a: Any) -> int:
    return sum(tensor.size for tensor in _floats(viewed(a)))


def check_compatible(*models: Any) -> None:
    """Raise an `InputError` that names the keys, shapes, tokens or labels in which they differ."""
    checkpoints = [viewed(model) for model in _several(models)]
    check_operands(checkpoints, matched(checkpoints, shared=False))


def flatten(a: Any) -> Any:
    """All elements as one vector, with the tensors in the natural order of their names."""
    parts = _floats(viewed(a))
    if not parts:
        raise InputError("There are no floating-point tensors to flatten.")
    dtype = promote(part.dtype for part in parts)
    vector = Concatenated([steps.rounded(part, dtype) for part in parts])
    if is_plain(a):
        return deliver(Checkpoint({"": vector}), a, None, allow_nonfinite=True)[""]
    return vector


def unflatten(vector: Any, like: Any) -> Any:
    """The inverse of `flatten`: names, shapes, types, ties and integer tensors are `like`'s."""
    template, whole = viewed(like), lazy_tensors({"the vector": vector})["the vector"]
    if whole.shape != (size := count_parameters(template),) or not whole.dtype.is_float:
        raise InputError(
            f"The vector is {whole.dtype} {list(whole.shape)}, but the model has {size} floats."
        )
    parts, start = {}, 0
    for tensor in _floats(template):
        parts[tensor] = steps.rounded(View(whole, tensor.shape, start), promote([tensor.dtype]))
        start += tensor.size
    result = template.with_tensors({name: parts.get(x, x) for name, x in template.items()})
    if is_plain(like):
        return deliver(result, like, None, allow_nonfinite=True)
    return result


def to(a: Any, dtype: object = None, *, device: object = None, in_place: bool = False) -> Any:
    """Copy to a device, or round the floating-point tensors to a type. Sparse ones stay sparse.

    With `in_place`, the dict `a` gets the new entries once all are ready, and is returned.
    """
    if device is None and _DEVICE.fullmatch(str(dtype)):  # `to("cuda")`, as in torch
        dtype, device = None, dtype
    target = None if dtype is None else parse_result_dtype(dtype)
    if in_place and not (is_plain(a) and isinstance(a, MutableMapping)):
        raise InputError("Only a dict of tensors can be changed in place. Use the returned copy.")
    if is_plain(a):
        return convert(plain_values(a), target, device, in_place)
    if target is not None:
        return combine(lambda x: x, [a], "strict", {"dtype": target, "device": device})
    # No value changes, so a merge keeps its record.
    if device is None:
        return load(a)
    return replace(load(a), device=str(device))


def select(a: Any, *patterns: Pattern, exclude: Pattern | Sequence[Pattern] | None = None) -> Any:
    """The tensors that match any pattern (by default, all) and none in `exclude`, uncopied.

    A pattern is a whole name in which `*` stands for any text, or a compiled regular expression.
    """
    values = _values(a)
    if isinstance(exclude, str | re.Pattern):
        exclude = [exclude]
    wanted = {name for pattern in patterns or ["*"] for name in _matches(pattern, values)}
    wanted -= {name for pattern in exclude or [] for name in _matches(pattern, values)}
    return _same_kind(values, {name: values[name] for name in values if name in wanted})


def rename(a: Any, pattern: Pattern, replacement: str) -> Any:
    """Rename what matches: `rename(a, "module.*", "*")`. A compiled pattern works as in `sub`."""
    values, compiled = _values(a), compile_pattern(pattern)
    _matches(pattern, values)
    if isinstance(pattern, str):
        first, *rest = replacement.replace("\\", r"\\").split("*")
        if len(rest) > compiled.groups:
            raise InputError(f"{replacement!r} has more stars than the pattern {pattern!r}.")
        replacement = first + "".join(rf"\g<{n}>{text}" for n, text in enumerate(rest, 1))
    old_names: dict[str, str] = {}
    for name in values:
        try:
            new = compiled.sub(replacement, name)
        except (re.error, IndexError) as error:
            raise InputError(f"The replacement {replacement!r} is not valid: {error}.") from error
        if old_names.setdefault(new, name) != name:
            raise InputError(f"{old_names[new]} and {name} would both be named {new}.")
    return _same_kind(values, {new: values[old] for new, old in old_names.items()})


def _matches(pattern: Pattern, names: Mapping[str, Any]) -> list[str]:
    found = list(filter(compile_pattern(pattern).search, names))
    if not found:
        hint = suggestion(str(pattern), names) or " A pattern covers the whole name: '*.mlp.*'."
        raise InputError(f"{pattern!r} matches none of {listing(names, 3) or 'no names'}.{hint}")
    return found


def _values(model: Any) -> Mapping[str, Any]:
    if is_plain(model):
        return plain_values(model)
    return load(model)


def _same_kind(original: Mapping[str, Any], values: dict[str, Any]) -> Any:
    if isinstance(original, Checkpoint):
        return original.with_tensors(values)
    return values


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()


def _number(value: Any) -> float:
    if not _is_number(value) or not math.isfinite(number := float(value)):
        raise InputError(f"Expected a finite number, not {value!r:.80}.")
    return number


def _several(models: Iterable[Any]) -> list[Any]:
    one = isinstance(models, Mapping | str) or is_module(models)  # nn.Sequential is iterable
    if one or not isinstance(models, Iterable) or not (operands := list(models)):
        raise InputError("Expected a list of one or more models.")
    return operands


def _floats(checkpoint: Checkpoint) -> list[LazyTensor]:
    ties = checkpoint.ties
    names = sorted(checkpoint.keys() - ties, key=lambda name: (natural_order(name), name))
    return [checkpoint[name] for name in names if checkpoint[name].dtype.is_float]


def _binary(
    step: Callable[..., LazyTensor],
    a: Any,
    b: Any,
    keys: str,
    options: Mapping[str, Any],
    subtracts: bool = False,
) -> Any:
    if _is_number(a):

        def from_number(y: LazyTensor) -> LazyTensor:
            return step(steps.constant(_number(a), y), y)

        return combine(from_number, [b], keys, options, [subtracts], is_linear=not _number(a))
    if _is_number(b):
        return combine(lambda x: step(x, _number(b)), [a], keys, options, is_linear=not _number(b))
    return combine(step, [a, b], keys, options, [False, subtracts])
