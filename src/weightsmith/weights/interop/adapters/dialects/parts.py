"""The tensors that make up one module's change. The dialects differ little in these."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from weightsmith.diagnostics.errors import InputError, listing
from weightsmith.weights.interop.adapters.changes import (
    Change,
    FullChange,
    Hadamard,
    Kronecker,
    LoraChange,
)
from weightsmith.weights.interop.adapters.factors import Transposed, TuckerFactor, reshaped
from weightsmith.weights.tensor.dtypes import decode
from weightsmith.weights.tensor.lazy import LazyTensor

Parts = dict[str, LazyTensor]

# Each part's name here, and the endings that it has in files.
_ENDINGS = {
    "lora_A": r"(lora_A(\.default)?|lora_down|lora\.down|lora_linear_layer\.down)(\.weight)?",
    "lora_B": r"(lora_B(\.default)?|lora_up|lora\.up|lora_linear_layer\.up)(\.weight)?",
    "lora_B.bias": r"lora_B(\.default)?\.bias",
    "lora_mid": r"lora_mid\.weight",
    "lora_embedding_A": r"lora_embedding_A(\.default)?(\.weight)?",
    "lora_embedding_B": r"lora_embedding_B(\.default)?(\.weight)?",
    "lora_magnitude_vector": r"lora_magnitude_vector(\.default)?(\.weight)?",
    "dora_scale": "dora_scale",
    "diff": "diff|w_norm",
    "diff_b": "diff_b|b_norm",
    "alpha": "alpha",
}
_OF_LYCORIS = r"hada_(w[12]_[ab]|t[12])|lokr_(w[12](_[ab])?|t2)"
_KEY = re.compile(rf"(?P<module>.+?)\.(?P<ending>{'|'.join(_ENDINGS.values())}|{_OF_LYCORIS})")
_BIASES = "lora_B.bias", "diff_b"


def _split_key(key: str) -> tuple[str, str] | None:
    """The module and the part that a tensor's name stands for."""
    if not (match := _KEY.fullmatch(key)):
        return None
    ending = match["ending"]
    names = (name for name, pattern in _ENDINGS.items() if re.fullmatch(pattern, ending))
    return match["module"], next(names, ending)


def by_module(tensors: Mapping[str, LazyTensor]) -> dict[str, Parts]:
    modules: dict[str, Parts] = {}
    unknown = []
    for key, tensor in tensors.items():
        if not (found := _split_key(key)):
            unknown.append(key)
        elif modules.setdefault(found[0], {}).setdefault(found[1], tensor) is not tensor:
            raise InputError(f"It holds {found[1]} of {found[0]} twice, under two names.")
    if unknown:
        raise InputError(
            f"Tensors like {listing(unknown, 3)} are not implemented. They are no part of LoRA, "
            "DoRA, LoHa or LoKr. Merge the adapter in the program that trained it."
        )
    return modules


def change_from(module: str, stored: Parts, scale: float | None = None) -> Change:
    """Without a `scale`, that is the module's alpha over its rank, or 1 if it has no alpha."""
    parts = dict(stored)
    alpha = parts.pop("alpha", None)
    magnitude = parts.pop("lora_magnitude_vector", None) or parts.pop("dora_scale", None)
    bias, bias_difference = (parts.pop(name, None) for name in _BIASES)
    check_floats(module, [tensor for name, tensor in stored.items() if name != "alpha"])
    change = _unscaled(module, parts)
    if scale is None:
        scale = _scale(change, alpha)
    elif alpha is not None:
        raise InputError(f"{module} has an alpha, and the config gives it another. Remove one.")
    if bias_difference is not None:  # it is added as it is, so the scale must be 1
        if bias is not None or not (isinstance(change, LoraChange) or scale == 1):
            raise InputError(f"A change to the bias of {module} is not implemented in this form.")
        if isinstance(change, LoraChange):
            change = replace(change, scale=scale).with_scale(1)
        bias, scale = bias_difference, 1
    if bias is not None and bias.shape != change.shape[:1]:
        raise InputError(f"{bias.origin} does not have one value for each output of {module}.")
    change = replace(change, scale=scale, bias=bias)
    if magnitude is None:
        return change
    # LyCORIS may take the lengths by input, and then stores them as [1, in, ...].
    by_input = "dora_scale" in stored and magnitude.shape[0] == 1 < magnitude.size
    return with_magnitude(change, magnitude, by_input)


def check_floats(module: str, tensors: Collection[LazyTensor]) -> None:
    if any(not x.ndim or not x.size or not x.dtype.is_float or x.dtype.is_fp8 for x in tensors):
        raise InputError(f"The factors of {module} are not matrices of 16, 32 or 64-bit floats.")


def rank_for_alpha(change: Change) -> int | None:
    """What alpha is divided by. LyCORIS ignores alpha where nothing is of low rank."""
    if isinstance(change, LoraChange):
        return change.rank
    if isinstance(change, Hadamard):
        return change.first.rank
    if isinstance(change, Kronecker):
        factor = change.parts.get("lokr_w2_b") or change.parts.get("lokr_w1_b")
        return factor.shape[0] if factor else None
    return None


def _scale(change: Change, alpha: LazyTensor | None) -> float:
    rank = rank_for_alpha(change)
    if alpha is None or rank is None:
        return 1.0
    value = math.nan
    if alpha.size == 1:
        alpha.open()(0, stored := np.empty(1, alpha.dtype.storage))
        value = float(decode(stored, alpha.dtype)[0].real)
    if not abs(value) < 1e30:
        raise InputError(f"{alpha.origin} should be one finite number. Save the adapter again.")
    return value / rank


def with_magnitude(change: Change, magnitude: LazyTensor, by_input: bool) -> Change:
    if not by_input and magnitude.size != change.shape[0]:
        raise InputError(
            f"{magnitude.origin} has {magnitude.size} elements, and needs {change.shape[0]}."
        )
    lengths = reshaped(magnitude, (magnitude.size,))
    return replace(change, magnitude=lengths, magnitude_by_input=by_input)


def _unscaled(module: str, parts: Parts) -> Change:
    names = set(parts)
    if names == {"lora_A", "lora_B"}:
        return low_rank(module, parts["lora_A"], parts["lora_B"])
    if names == {"lora_embedding_A", "lora_embedding_B"}:
        pair = low_rank(module, parts["lora_embedding_A"], parts["lora_embedding_B"])
        return replace(pair, is_embedding=True)
    if names == {"lora_A", "lora_mid", "lora_B"}:
        return low_rank(
            module, _joined(module, parts["lora_mid"], parts["lora_A"]), parts["lora_B"]
        )
    if names == {"diff"}:
        return FullChange(parts["diff"])
    left = dict(parts)
    change: Change | None = None
    if "hada_w1_a" in names:
        first, second = (_take_pair(module, left, "hada", number) for number in "12")
        if first and second and first.shape == second.shape:
            change = Hadamard(first, second, parts)
    else:
        outer, inner = (_take_matrix(module, left, number) for number in "12")
        if outer and inner and outer.ndim == 2 <= inner.ndim:
            change = Kronecker(outer, inner, parts)
    if change is None or left:
        raise InputError(
            f"{module} has {listing(sorted(names), 8) if names else 'no factors'}, which do not "
            "make a whole LoRA, LoHa or LoKr. Download or save the adapter again."
        )
    return change


def low_rank(module: str, a: LazyTensor, b: LazyTensor) -> LoraChange:
    if min(a.ndim, b.ndim) < 2 or b.shape[1] != a.shape[0] or math.prod(b.shape[2:]) != 1:
        raise _misfit(module, b, a)
    return LoraChange(a, reshaped(b, b.shape[:2]))


def _take_matrix(module: str, parts: Parts, number: str) -> LazyTensor | None:
    """One of LoKr's two matrices, which is stored whole or as factors."""
    if pair := _take_pair(module, parts, "lokr", number):
        return pair.delta()
    return parts.pop(f"lokr_w{number}", None)


def _take_pair(module: str, parts: Parts, kind: str, number: str) -> LoraChange | None:
    """LyCORIS calls the outputs' factor `a`, and stores it transposed beside a Tucker core."""
    names = f"{kind}_w{number}_a", f"{kind}_w{number}_b"
    if not all(name in parts for name in names):
        return None
    outputs, inputs = map(parts.pop, names)
    if (core := parts.pop(f"{kind}_t{number}", None)) is None:
        return low_rank(module, inputs, outputs)
    return low_rank(module, _joined(module, core, inputs), Transposed(outputs))


def _joined(module: str, core: LazyTensor, inputs: LazyTensor) -> LazyTensor:
    is_matrix = inputs.ndim >= 2 and math.prod(inputs.shape[2:]) == 1
    if not is_matrix or core.ndim < 2 or core.shape[1] != inputs.shape[0]:
        raise _misfit(module, core, inputs)
    return TuckerFactor(core, inputs)


def _misfit(module: str, left: LazyTensor, right: LazyTensor) -> InputError:
    return InputError(
        f"The factors of {module} have shapes {list(left.shape)} and {list(right.shape)}, which "
        "cannot be multiplied. The file is damaged, or the layer is of a kind that is not "
        "implemented, such as a grouped convolution."
    )
