"""Computed tensors, and their translation into one program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from weightsmith.weights.dtypes import DType
from weightsmith.weights.engine import current_engine, remembered
from weightsmith.weights.kernels.program import FORMATS, Instruction, Op, Program
from weightsmith.weights.tensor import LazyTensor, Reader, Shape


class Expression(LazyTensor):
    """A tensor that a sweep fuses into its program, where it would read any other."""

    def open(self) -> Reader:
        from weightsmith.weights.sweeps import evaluating_reader

        return evaluating_reader(self)


class Computed(Expression):
    """One step applied to other tensors.

    Its `dtype` is what it is rounded to when read. A further step sees the value before rounding.
    """

    def __init__(
        self,
        op: Op,
        operands: Sequence[LazyTensor],
        numbers: Sequence[float],
        shape: Shape,
        dtype: DType,
        row: int = 1,
    ) -> None:
        super().__init__(shape, dtype, operands)
        self.op = op
        self.numbers = tuple(numbers)
        self.row = row


class Deferred(Expression):
    """A tensor whose steps are chosen when it is first needed, as they depend on statistics."""

    def __init__(
        self,
        shape: Shape,
        dtype: DType,
        inputs: Sequence[LazyTensor],
        build: Callable[[], LazyTensor],
    ) -> None:
        super().__init__(shape, dtype, inputs)
        self._build = build

    def resolve(self) -> LazyTensor:
        return remembered(self, self._build)


class Sink(NamedTuple):
    """What a sweep is run for: something stored, summed or counted."""

    op: Op
    operands: tuple[LazyTensor, ...]
    numbers: tuple[float, ...] = ()


def store(tensor: LazyTensor, dtype: DType) -> Sink:
    return Sink(Op.STORE, (tensor,), (FORMATS.index(dtype),))


def translate(sinks: Sequence[Sink], row: int) -> tuple[Program, list[LazyTensor]]:
    """Return the program, and the tensors that it loads. Each is loaded and computed once.

    Buffers are numbered with the sinks' first, then those of the loaded tensors.
    """
    sources: list[LazyTensor] = []
    steps: list[Instruction] = []  # until registers are assigned, a value is its step's index
    values: dict[int, int] = {}
    wide = False

    def value_of(root: LazyTensor) -> int:
        nonlocal row, wide
        pending = [root]  # a loop, since a sum of many checkpoints may be a deep chain
        while pending:
            tensor = pending[-1]
            if id(tensor) in values:
                pending.pop()
                continue
            operands: Sequence[LazyTensor] = ()
            inlined = isinstance(tensor, Computed) and (tensor.row == 1 or row in (1, tensor.row))
            if isinstance(tensor, Deferred):
                operands = [tensor.resolve()]
            elif isinstance(tensor, Computed) and inlined:
                operands, row = tensor.inputs, max(row, tensor.row)
            if missing := [operand for operand in operands if id(operand) not in values]:
                pending += reversed(missing)
                continue
            wide = wide or tensor.dtype is DType.float64
            inputs = tuple(values[id(operand)] for operand in operands)
            if isinstance(tensor, Deferred):
                values[id(tensor)] = inputs[0]
                continue
            if isinstance(tensor, Computed) and inlined:
                steps.append(Instruction(tensor.op, -1, inputs, tensor.numbers))
            else:
                buffer, format_number = len(sinks) + len(sources), FORMATS.index(tensor.dtype)
                steps.append(Instruction(Op.LOAD, -1, (buffer,), (format_number,)))
                sources.append(tensor)
            values[id(tensor)] = len(steps) - 1
        return values[id(root)]

    for buffer, sink in enumerate(sinks):
        inputs = tuple(map(value_of, sink.operands))
        last = steps[-1]
        stores_rounded = sink.op is Op.STORE and last.op is Op.ROUND and len(sinks) == 1
        if stores_rounded and last.numbers == sink.numbers:
            inputs = steps.pop().operands  # storing rounds anyway
        steps.append(Instruction(sink.op, buffer, inputs, sink.numbers))

    instructions, registers = _assign_registers(steps)
    real = DType.float64 if wide else DType.float32
    check_finite = current_engine().settings.check_finite
    return Program(instructions, registers, row, real, check_finite), sources


def _assign_registers(steps: Sequence[Instruction]) -> tuple[list[Instruction], int]:
    """Use a register again once its value is dead, so that few are needed and all stay cached."""
    last_use = {
        value: index
        for index, step in enumerate(steps)
        if step.op is not Op.LOAD
        for value in step.operands
    }
    register_of: dict[int, int] = {}
    free: list[int] = []
    count = 0
    instructions = []
    for index, (op, target, operands, numbers) in enumerate(steps):
        if op < Op.STORE:
            if not free:
                free.append(count)
                count += 1
            target = register_of[index] = free.pop()
        if op is not Op.LOAD:
            free += {register_of[value] for value in operands if last_use[value] == index}
            operands = tuple(register_of[value] for value in operands)
        instructions.append(Instruction(op, target, operands, numbers))
    return instructions, count
