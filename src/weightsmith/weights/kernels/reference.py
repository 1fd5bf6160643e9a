"""The NumPy back end: the readable definition of each operation, and the one for float64."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from weightsmith.weights.dtypes import Array, DType, decode, encode
from weightsmith.weights.kernels.program import (
    FORMATS,
    Instruction,
    Kernel,
    Memory,
    Op,
    Place,
    Program,
)

_CHECKED = (Op.LOAD, Op.ROUND, Op.POWER, Op.STORE)


class NumpyBackend:
    name = "numpy"
    moves_data = False

    def scratch_bytes(self, program: Program) -> int:
        # NumPy allocates for itself; asking for as much keeps that within the memory limit.
        return program.grain * (program.real.itemsize * program.registers + 48)

    def compile(self, program: Program) -> Callable[[Memory], Kernel]:
        return lambda memory: partial(_run, program, memory)

    def multiply(self, left: Array, right: Array, out: Array) -> None:
        out[...] = 0
        for column, row in zip(left.T, right, strict=True):
            out += column[:, None] * row


def _run(program: Program, memory: Memory, start: int, count: int) -> int:
    registers: dict[int, Array] = {}
    with np.errstate(all="ignore"):
        for at in range(0, count, program.grain):
            part = slice(at, min(at + program.grain, count))
            for index, step in enumerate(program.instructions):
                if step.op is Op.LOAD:
                    stored = memory.buffers[step.operands[0]][part]
                    result = decode(stored, _format(step)).astype(program.real.storage, copy=False)
                    registers[step.target] = result
                else:
                    xs = [registers[register] for register in step.operands]
                    if step.op < Op.STORE:
                        positions = range(start + part.start, start + part.stop)
                        result = registers[step.target] = _compute(program, step, xs, positions)
                    elif step.op is Op.STORE:
                        stored = memory.buffers[step.target][part] = encode(xs[0], _format(step))
                        result = decode(stored, _format(step))
                    else:
                        _reduce(program, step, xs, memory, at)
                        continue
                checked = program.check_finite and step.op in _CHECKED
                if checked and not np.isfinite(result).all():
                    return index
    return -1


def _format(step: Instruction) -> DType:
    return FORMATS[int(step.numbers[0])]


def _compute(program: Program, step: Instruction, xs: Sequence[Array], positions: range) -> Array:
    real = program.real.storage
    rounded = np.array(step.numbers, real)
    result: Array
    match step.op:
        case Op.ROUND:
            result = decode(encode(xs[0], _format(step)), _format(step)).astype(real)
        case Op.CONSTANT:
            result = np.full(len(positions), rounded[0])
        case Op.WEIGHTED_SUM:
            result = _weighted_sum(xs, rounded)
        case Op.PRODUCT:
            result = xs[0] * xs[1]
        case Op.QUOTIENT:
            result = xs[0] / xs[1]
        case Op.POWER:
            result = (xs[0].astype(np.float64) ** step.numbers[0]).astype(real)
        case Op.ABSOLUTE:
            result = np.abs(xs[0])
        case Op.CLAMP:
            low, high = rounded
            result = np.where(xs[0] < low, low, np.where(xs[0] > high, high, xs[0]))
        case Op.CHOOSE:
            size = np.abs(xs[0])
            chosen = ~(size <= rounded[0])  # a NaN is kept, so that it shows
            ties_left = int(np.clip(step.numbers[1] - positions.start, 0, len(positions)))
            chosen[:ties_left] |= size[:ties_left] == rounded[0]
            result = np.where(chosen, xs[1], xs[2])
        case Op.DRAW:
            limit, *keys = map(int, step.numbers)
            result = np.where(_hash(positions, *keys) < limit, xs[0], 0)
        case Op.RANKED_DRAW:
            result = _ranked_draw(xs[0], step.numbers, positions, program.row)
        case Op.VOTE:
            result = _vote(xs, rounded[: len(xs)], rounded[len(xs) : -1], bool(rounded[-1]))
    return result


def _weighted_sum(xs: Sequence[Array], weights: Array) -> Array:
    total: Array = weights[0] * xs[0]
    for weight, x in zip(weights[1:], xs[1:], strict=True):
        total += weight * x
    return total


def _hash(positions: range, first_key: int, second_key: int) -> Array:
    x = np.arange(positions.start, positions.stop).astype(np.uint32)
    x = x * np.uint32(0x9E3779B1) + np.uint32(first_key)
    x = (x ^ x >> 16) * np.uint32(0x21F0AAAD) ^ np.uint32(second_key)
    x = (x ^ x >> 15) * np.uint32(0x735A2D97)
    return np.asarray((x ^ x >> 15) >> 1)


def _ranked_draw(x: Array, numbers: Sequence[float], positions: range, row: int) -> Array:
    low, high, first_key, second_key, stride = map(int, numbers)
    steps = 1 + (
        _hash(positions, second_key, first_key).astype(np.int64) * (row // stride - 1) >> 31
    )
    own = np.arange(len(x))
    rival = own - own % row + (own + steps * stride) % row
    size = np.abs(x)
    wins = (size > size[rival]) | ((size == size[rival]) & (own < rival))
    return np.where(_hash(positions, first_key, second_key) < np.where(wins, high, low), x, 0)


def _vote(xs: Sequence[Array], voices: Array, weights: Array, average: bool) -> Array:
    negative = _weighted_sum(xs, voices) < 0
    total, divisor = np.zeros_like(xs[0]), np.zeros_like(xs[0])
    for x, voice, weight in zip(xs, voices, weights, strict=True):
        said = voice * x
        agrees = (negative & (said < 0)) | (~negative & (said > 0))
        total += np.where(agrees, weight * x, 0)
        divisor += agrees * weight
    return total / np.where(divisor == 0, 1, divisor) if average else total


def _reduce(
    program: Program, step: Instruction, xs: Sequence[Array], memory: Memory, at: int
) -> None:
    buffer, totals = memory.buffers[step.target], memory.totals[step.target]
    if step.op is Op.TALLY:
        low, high = np.array(step.numbers, program.real.storage)
        size = np.abs(xs[0])
        between = size[(size > low) & (size < high)]
        buffer[int(totals[Place.BETWEEN]) :][: len(between)] = between
        at_low = np.count_nonzero(size == low) if low != high else 0
        totals += (
            np.count_nonzero(size > high),
            np.count_nonzero(size == high),
            len(between),
            at_low,
        )
        return
    x, y = (operand.astype(np.float64).reshape(-1, program.row) for operand in (xs[0], xs[-1]))
    rows = slice(at // program.row, at // program.row + len(x))
    match step.op:
        case Op.SUM_ABSOLUTE:
            totals[0] += np.abs(x).sum()
        case Op.DOT:
            totals[0] += (x * y).sum()
        case Op.ROW_DOT:
            buffer[rows] = (x * y).sum(axis=1)
        case Op.COLUMN_DOT:
            buffer += (x * y).sum(axis=0)
        case Op.ROW_DIVERGENCE:
            x, y = x - x.max(axis=1, keepdims=True), y - y.max(axis=1, keepdims=True)
            p, q = np.exp(x), np.exp(y)
            x_mass, y_mass = p.sum(axis=1), q.sum(axis=1)
            buffer[rows] = (p * (x - y)).sum(axis=1) / x_mass - np.log(x_mass / y_mass)
