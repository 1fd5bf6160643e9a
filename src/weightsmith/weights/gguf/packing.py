"""Where each number of a quantised block lies in its bytes, for writing and for reading.

A block has a `unit`, and each of its sub-blocks a whole number as its `scale`. A weight is
`unit * scale * code`. Some types add `offset_unit * offset` to that.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from weightsmith.weights.gguf.blocks import BlockType
from weightsmith.weights.kernels.grids import GridFit
from weightsmith.weights.tensor.dtypes import Array


class _Bits(NamedTuple):
    """A field that holds `width` bits of each of many numbers.

    The first `run` numbers are in the lowest bits of the first `run` bytes, and the next `run`
    numbers in the bits above. When those bytes are full, the next `run` bytes follow.
    """

    field: str
    width: int
    run: int

    def read(self, blocks: Array) -> Array:
        runs = blocks[self.field].reshape(len(blocks), -1, 1, self.run)
        shifts = np.arange(0, 8, self.width, dtype=np.uint8)[:, None]
        numbers: Array = (runs >> shifts) & ((1 << self.width) - 1)
        return numbers.reshape(len(blocks), -1)

    def write(self, blocks: Array, numbers: Array) -> None:
        """Store the lowest bits of each number."""
        bits = numbers & ((1 << self.width) - 1)
        if self.width == self.run == 1:
            packed = np.packbits(bits, bitorder="little")
        else:
            runs = bits.reshape(-1, 8 // self.width, self.run)
            packed = np.ascontiguousarray(runs[:, 0])
            for index in range(1, 8 // self.width):
                packed |= runs[:, index] * (1 << index * self.width)  # quicker than shifting bytes
        blocks[self.field] = packed.reshape(len(blocks), -1)


class _Layout(NamedTuple):
    fields: list[Any]  # in the order of their bytes
    low: _Bits  # of the codes
    high: _Bits | None = None
    zero: int = 0  # what is stored for the code 0


def _bytes(name: str, count: int) -> tuple[str, str, tuple[int]]:
    return name, "u1", (count,)


_UNIT = "unit", "<f2"
_OFFSET_UNIT = "offset_unit", "<f2"
_NIBBLES = _Bits("low", 4, 16)
_FIFTH_BITS = _Bits("high", 1, 1)

_LAYOUTS = {
    BlockType.Q4_0: _Layout([_UNIT, _bytes("low", 16)], _NIBBLES, zero=8),
    BlockType.Q4_1: _Layout([_UNIT, _OFFSET_UNIT, _bytes("low", 16)], _NIBBLES),
    BlockType.Q5_0: _Layout(
        [_UNIT, _bytes("high", 4), _bytes("low", 16)], _NIBBLES, _FIFTH_BITS, zero=16
    ),
    BlockType.Q5_1: _Layout(
        [_UNIT, _OFFSET_UNIT, _bytes("high", 4), _bytes("low", 16)], _NIBBLES, _FIFTH_BITS
    ),
    BlockType.Q8_0: _Layout([_UNIT, _bytes("low", 32)], _Bits("low", 8, 32)),
    BlockType.Q2_K: _Layout(
        [_bytes("scales", 16), _bytes("low", 64), _UNIT, _OFFSET_UNIT], _Bits("low", 2, 32)
    ),
    BlockType.Q3_K: _Layout(
        [_bytes("high", 32), _bytes("low", 64), _bytes("scales", 8), _bytes("tops", 4), _UNIT],
        _Bits("low", 2, 32),
        _Bits("high", 1, 32),
        zero=4,
    ),
    BlockType.Q4_K: _Layout(
        [_UNIT, _OFFSET_UNIT, _bytes("scales", 12), _bytes("low", 128)], _Bits("low", 4, 32)
    ),
    BlockType.Q5_K: _Layout(
        [_UNIT, _OFFSET_UNIT, _bytes("scales", 12), _bytes("high", 32), _bytes("low", 128)],
        _Bits("low", 4, 32),
        _Bits("high", 1, 32),
    ),
    BlockType.Q6_K: _Layout(
        [_bytes("low", 128), _bytes("high", 64), _bytes("scales", 16), _UNIT],
        _Bits("low", 4, 64),
        _Bits("high", 2, 32),
        zero=32,
    ),
    BlockType.IQ4_NL: _Layout([_UNIT, _bytes("low", 16)], _NIBBLES),
    BlockType.IQ4_XS: _Layout(
        [_UNIT, _bytes("tops", 2), _bytes("scales", 4), _bytes("low", 128)], _NIBBLES
    ),
    BlockType.MXFP4: _Layout([("exponent", "u1"), _bytes("low", 16)], _NIBBLES),
}

# In these types, a code is a place in a table of unevenly spaced levels.
_IQ4_LEVELS = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
_LEVELS = {
    BlockType.IQ4_NL: _IQ4_LEVELS,
    BlockType.IQ4_XS: _IQ4_LEVELS,
    BlockType.MXFP4: (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12),  # twice E2M1's
}


def pack(kind: BlockType, fit: GridFit) -> Array:
    """The bytes of these blocks."""
    layout = _LAYOUTS[kind]
    blocks = np.empty(len(fit.codes), layout.fields)
    stored = fit.codes.view(np.uint8) + layout.zero
    layout.low.write(blocks, stored)
    if layout.high:
        layout.high.write(blocks, stored >> layout.low.width)
    blocks["unit"] = fit.units
    if kind in (BlockType.Q4_1, BlockType.Q5_1):
        blocks["offset_unit"] = fit.offset_units
    elif kind in (BlockType.Q4_K, BlockType.Q5_K):
        blocks["offset_unit"] = np.abs(fit.offset_units)  # these types subtract it
        blocks["scales"] = _pack_six_bits(fit.scales.view(np.uint8), fit.offsets.view(np.uint8))
    elif kind is BlockType.Q6_K:
        blocks["scales"] = fit.scales.view(np.uint8)
    return blocks.view(np.uint8)


def unpack(kind: BlockType, data: Array) -> Array:
    """The float32 weights that the bytes of whole blocks stand for."""
    layout = _LAYOUTS[kind]
    blocks = data.view(np.dtype(layout.fields))
    stored = layout.low.read(blocks)
    if layout.high:
        stored |= layout.high.read(blocks) * (1 << layout.low.width)
    if kind in _LEVELS:
        codes = np.array(_LEVELS[kind], np.int8)[stored]
    else:
        codes = stored.view(np.int8) - layout.zero
    # A damaged scale gives weights that are not finite, which the engine reports.
    with np.errstate(invalid="ignore", over="ignore"):
        steps, offsets = _steps_and_offsets(kind, blocks)
        weights = codes.astype(np.float32).reshape(*steps.shape, -1)
        weights *= steps[..., None]
        if offsets is not None:
            weights += offsets[..., None]
    return weights.reshape(-1)


def _steps_and_offsets(kind: BlockType, blocks: Array) -> tuple[Array, Array | None]:
    """For each sub-block, what its codes are multiplied by, and what is then added."""
    if kind is BlockType.MXFP4:
        return np.ldexp(np.float32(1), blocks["exponent"].astype(np.int32) - 128), None
    unit = blocks["unit"].astype(np.float32)[:, None]
    match kind:
        case BlockType.Q4_1 | BlockType.Q5_1:
            return unit, blocks["offset_unit"].astype(np.float32)[:, None]
        case BlockType.Q6_K:
            return unit * blocks["scales"].view(np.int8), None
        case BlockType.Q3_K:
            scales = _Bits("scales", 4, 8).read(blocks) | _Bits("tops", 2, 4).read(blocks) << 4
            return unit * (scales.view(np.int8) - 32), None
        case BlockType.IQ4_XS:
            scales = _Bits("scales", 4, 1).read(blocks) | _Bits("tops", 2, 1).read(blocks) << 4
            return unit * (scales.view(np.int8) - 32), None
        case BlockType.Q2_K:
            scales, offsets = blocks["scales"] & 15, blocks["scales"] >> 4
        case BlockType.Q4_K | BlockType.Q5_K:
            scales, offsets = _unpack_six_bits(blocks["scales"])
        case _:
            return unit, None
    return unit * scales, -blocks["offset_unit"].astype(np.float32)[:, None] * offsets


def _pack_six_bits(scales: Array, offsets: Array) -> Array:
    """Eight scales and eight offsets in twelve bytes.

    The first four of each have a byte to themselves. The last four share a byte for their low
    halves, and put their top two bits in the spare bits of the first four.
    """
    firsts = [numbers[:, :4] | (numbers[:, 4:] >> 4) << 6 for numbers in (scales, offsets)]
    return np.hstack([*firsts, (scales[:, 4:] & 15) | offsets[:, 4:] << 4])


def _unpack_six_bits(packed: Array) -> tuple[Array, Array]:
    scales, offsets, shared = packed[:, :4], packed[:, 4:8], packed[:, 8:]
    return (
        np.hstack([scales & 63, (shared & 15) | (scales >> 6) << 4]),
        np.hstack([offsets & 63, (shared >> 4) | (offsets >> 6) << 4]),
    )
