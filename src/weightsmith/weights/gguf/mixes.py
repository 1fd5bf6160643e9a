"""Which type each tensor gets. A name such as Q4_K_M stands for llama.cpp's mix of types."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from enum import Enum
from typing import Any

import numpy as np

from weightsmith.diagnostics.errors import InputError, suggestion
from weightsmith.weights.gguf.blocks import BlockType
from weightsmith.weights.tensor.dtypes import DType
from weightsmith.weights.tensor.lazy import Shape


class Mix(Enum):
    """Each has its number in `general.file_type`, and the type that most of its tensors get."""

    F32 = 0, BlockType.F32
    F16 = 1, BlockType.F16
    BF16 = 32, BlockType.BF16
    Q8_0 = 7, BlockType.Q8_0
    Q6_K = 18, BlockType.Q6_K
    Q5_K_M = 17, BlockType.Q5_K
    Q4_K_M = 15, BlockType.Q4_K
    Q4_0 = 2, BlockType.Q4_0

    def __init__(self, file_type: int, usual: BlockType) -> None:
        self.file_type = file_type
        self.usual = usual

    def __str__(self) -> str:
        return self.name

    @property
    def is_quantised(self) -> bool:
        return self.usual.dtype is None


_SPELLINGS = {**Mix.__members__, "Q4_K": Mix.Q4_K_M, "Q5_K": Mix.Q5_K_M}  # as in llama-quantize
# For rows that are not whole blocks of 256. Each is at least as exact as the type it replaces.
_FALLBACKS = {
    BlockType.Q4_K: BlockType.Q5_0,
    BlockType.Q5_K: BlockType.Q5_1,
    BlockType.Q6_K: BlockType.Q8_0,
}
_LAYER_WEIGHT = re.compile(r"blk\.(\d+)\.(\w+)\.weight")
_ROUTERS = ("ffn_gate_inp.weight", "ffn_gate_inp_shexp.weight")


def parse_mix(text: str | None, dtype: DType | None) -> Mix:
    """The mix of this name. Without one, the mix that keeps a model of this type as it is."""
    if text is None:
        if dtype is DType.float16:
            return Mix.F16
        if dtype is DType.bfloat16:
            return Mix.BF16
        return Mix.F32
    name = str(text).strip().upper()
    if name not in _SPELLINGS:
        raise InputError(
            f"A GGUF file cannot be written as {text!r}.{suggestion(name, Mix.__members__)} "
            f"The types are {', '.join(Mix.__members__)}."
        )
    return _SPELLINGS[name]


def tensor_types(
    mix: Mix,
    shapes: Mapping[str, Shape],
    metadata: Mapping[str, Any],
    importances: Collection[str] | None = None,
) -> dict[str, BlockType]:
    """The type of each tensor, by its GGUF name, as `llama-quantize` chooses it."""
    model = _Model(shapes, metadata)
    types = {}
    for name, shape in shapes.items():
        if stays_float32(name, shape):
            types[name] = BlockType.F32
            continue
        kind = _preferred(mix, name, model, bool(importances))
        if shape[-1] % kind.block:
            kind = _FALLBACKS.get(kind, kind)
        if shape[-1] % kind.block:
            kind = BlockType.F16
        types[name] = kind
    return types


class _Model:
    """What the choice of types depends on."""

    def __init__(self, shapes: Mapping[str, Shape], metadata: Mapping[str, Any]) -> None:
        family = metadata.get("general.architecture")

        def number(key: str) -> int:
            return int(np.max(metadata.get(f"{family}.{key}", 0)))

        self.layers = number("block_count")
        self.is_like_mixtral = number("expert_count") == 8
        self.output = "output.weight" if "output.weight" in shapes else "token_embd.weight"
        # llama.cpp tells a model of 70 billion parameters by its depth.
        shares_heads = number("attention.head_count_kv") not in (0, number("attention.head_count"))
        self.is_70b = self.layers == 80 and (
            family == "qwen2" or (family == "llama" and shares_heads)
        )

    def is_sensitive(self, layer: int) -> bool:
        """The first and the last eighth of the layers are, and every third one between."""
        first, last = self.layers // 8, 7 * self.layers // 8
        return not first <= layer < last or (layer - first) % 3 == 2


def stays_float32(name: str, shape: Shape) -> bool:
    """Norms, biases and routers are small, and much depends on them."""
    is_matrix = any(length > 1 for length in shape[:-1])
    return not is_matrix or name.endswith(("_norm.weight", *_ROUTERS))


def _preferred(mix: Mix, name: str, model: _Model, has_importances: bool) -> BlockType:
    if not mix.is_quantised or mix is Mix.Q8_0:
        return mix.usual
    if name == model.output:
        return BlockType.Q6_K
    match = _LAYER_WEIGHT.fullmatch(name)
    if not match:
        return mix.usual
    layer, role = int(match[1]), match[2]
    is_value, is_down = role in ("attn_v", "attn_qkv"), role.startswith("ffn_down")

    if model.is_like_mixtral:  # its attention is a small part of it, so more bits cost little
        if is_value or role == "attn_k":
            return BlockType.Q8_0
        if role == "attn_output" and mix is Mix.Q4_K_M:
            return BlockType.Q5_K
    if mix in (Mix.Q4_K_M, Mix.Q5_K_M) and (is_value or is_down) and model.is_sensitive(layer):
        return BlockType.Q6_K
    if mix is Mix.Q4_K_M and is_value and model.is_70b:
        return BlockType.Q5_K
    if mix is Mix.Q4_0 and is_down and has_importances and layer < model.layers // 8:
        return BlockType.Q4_1
    return mix.usual
