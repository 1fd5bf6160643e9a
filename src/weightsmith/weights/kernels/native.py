"""The C back end. Calls go through ctypes, which releases the GIL."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable
from ctypes import c_int64, c_void_p
from importlib.util import find_spec

from weightsmith.weights.dtypes import Array
from weightsmith.weights.kernels.program import Kernel, Memory, Program

INSTRUCTION_SETS = ("portable", "avx2", "avx512")


def native_backends() -> list[NativeBackend]:
    """The builds that this processor runs, fastest last. None if nothing was compiled."""
    spec = find_spec("weightsmith.weights.kernels._native")
    if spec is None:
        return []
    try:
        library = ctypes.CDLL(spec.origin)
    except OSError:
        return []
    usable = INSTRUCTION_SETS[: library.best_instruction_set() + 1]
    return [NativeBackend(library, name) for name in usable]


class NativeBackend:
    def __init__(self, library: ctypes.CDLL, name: str) -> None:
        self.name = name
        self._run = library[f"run_{name}"]
        self._run.argtypes = [c_void_p, c_int64, c_int64]
        self._run.restype = c_int64
        self._multiply = library[f"multiply_{name}"]
        self._multiply.argtypes = [c_void_p] * 3 + [c_int64] * 3
        self._multiply.restype = None

    def scratch_bytes(self, program: Program) -> int:
        return 4 * _register_stride(program) * (program.registers + 1)

    def compile(self, program: Program) -> Callable[[Memory], Kernel]:
        code, operands, numbers = array("i"), array("i"), array("d")
        for step in program.instructions:
            code.extend((step.op, step.target, len(step.operands), len(operands), len(numbers)))
            operands.extend(step.operands)
            numbers.extend(step.numbers)
        tables = code, operands, numbers, array("f", numbers)
        sizes = (
            len(program.instructions),
            program.registers,
            _register_stride(program),
            program.tile,
            program.row,
            program.check_finite,
        )

        def bind(memory: Memory) -> Kernel:
            buffers = array("Q", map(_address, memory.buffers))
            pointers = [table.buffer_info()[0] for table in (*tables, buffers)]
            pointers += _address(memory.totals), _address(memory.scratch)
            fields = array("Q", (*pointers, *sizes))  # `program` in c/program.h
            address = fields.buffer_info()[0]

            # The default argument keeps alive all that the pointers point to.
            def run(start: int, count: int, _: object = (tables, buffers, fields, memory)) -> int:
                return int(self._run(address, start, count))

            return run

        return bind

    def multiply(self, left: Array, right: Array, out: Array) -> None:
        self._multiply(_address(left), _address(right), _address(out), len(left), *right.shape)


def _register_stride(program: Program) -> int:
    # Room for the last group of vectors, and a line more so that registers fall in different sets.
    return -(-program.tile // 64) * 64 + 16


def _address(buffer: Array) -> int:
    return int(buffer.ctypes.data)
