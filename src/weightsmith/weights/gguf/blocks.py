"""The types that a GGUF file stores tensors in. Most hold blocks of codes that share a scale."""

from __future__ import annotations

from enum import Enum

from weightsmith.diagnostics.errors import InputError
from weightsmith.weights.tensor.dtypes import DType


class BlockType(Enum):
    """Each has ggml's number for it, and the elements and the bytes of one block."""

    F32 = 0, 1, 4
    F16 = 1, 1, 2
    Q4_0 = 2, 32, 18
    Q4_1 = 3, 32, 20
    Q5_0 = 6, 32, 22
    Q5_1 = 7, 32, 24
    Q8_0 = 8, 32, 34
    Q2_K = 10, 256, 84
    Q3_K = 11, 256, 110
    Q4_K = 12, 256, 144
    Q5_K = 13, 256, 176
    Q6_K = 14, 256, 210
    IQ4_NL = 20, 32, 18
    IQ4_XS = 23, 256, 136
    BF16 = 30, 1, 2
    MXFP4 = 39, 32, 17

    def __init__(self, code: int, block: int, block_bytes: int) -> None:
        self.code = code
        self.block = block
        self.block_bytes = block_bytes

    def __str__(self) -> str:
        return self.name

    @property
    def dtype(self) -> DType | None:
        """The type of its elements, if they are plain floats."""
        return _PLAIN.get(self)

    def nbytes(self, count: int) -> int:
        """Of so many elements, which fill whole blocks."""
        return count // self.block * self.block_bytes

    @classmethod
    def of_code(cls, code: int) -> BlockType:
        for kind in cls:
            if kind.code == code:
                return kind
        name = _UNSUPPORTED.get(code, f"number {code}")
        raise InputError(
            f"The GGUF tensor type {name} cannot be read. Use a file of the same model whose "
            f"tensors are of these types: {', '.join(kind.name for kind in cls)}."
        )


_PLAIN = {
    BlockType.F32: DType.float32,
    BlockType.F16: DType.float16,
    BlockType.BF16: DType.bfloat16,
}
_UNSUPPORTED = {
    9: "Q8_1",
    15: "Q8_K",
    16: "IQ2_XXS",
    17: "IQ2_XS",
    18: "IQ3_XXS",
    19: "IQ1_S",
    21: "IQ3_S",
    22: "IQ2_S",
    24: "I8",
    25: "I16",
    26: "I32",
    27: "I64",
    28: "F64",
    29: "IQ1_M",
    34: "TQ1_0",
    35: "TQ2_0",
    40: "NVFP4",
    41: "Q1_0",
}
