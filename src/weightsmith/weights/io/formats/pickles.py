"""Reads a pickle as plain data. Nothing that it names is imported, called or changed."""

from __future__ import annotations

import os
import pickletools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from weightsmith.runtime.fs.files import File

MAX_BYTES = 256 << 20
MAX_STEPS = 5_000_000  # a tensor takes about 33 instructions
MAX_DEPTH = 32
MAX_NAME = 512

_LITERALS = frozenset(
    op.name
    for op in pickletools.opcodes
    if op.arg and any(word in op.name for word in ("INT", "FLOAT", "STRING", "UNICODE", "BYTE"))
) | {"LONG", "LONG1", "LONG4"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_UNSET = object()


class LimitError(ValueError):
    """Reading on would take more memory or time than any real checkpoint does."""


@dataclass(eq=False, repr=False, slots=True)
class Placeholder:
    """Stands for the global `name` or, with `args`, for the result of calling it."""

    name: str
    args: tuple[Any, ...] | None = None
    entries: dict[Any, Any] | None = None  # set where it was filled like a dictionary
    state: Any = None  # what `__setstate__` would get: as a rule, the object's attributes


@dataclass(eq=False, slots=True)
class _Key:
    """A key other than a short string. Hashing the real one could take for ever."""

    text: str
    value: object = None

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class FilePart:
    """A run of a file's bytes, seen as a file of its own."""

    file: File
    start: int
    size: int

    def read(self, offset: int, count: int) -> bytes:
        return self.file.read(self.start + offset, max(0, min(count, self.size - offset)))


class LimitedReader:
    """A buffered, seekable view of a file that hands out `allowance` bytes at most."""

    def __init__(
        self, file: File | FilePart, position: int = 0, allowance: int = MAX_BYTES
    ) -> None:
        self._file = file
        self._position = position
        self._allowance = self._left = allowance
        self._buffer, self._buffer_start = b"", 0

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._file.size}
        position = origins[whence] + offset
        if position < 0:
            raise OSError("an offset lies before the start of the file")
        self._position = position
        return position

    def read(self, count: int = -1) -> bytes:
        at = self._position - self._buffer_start
        if not 0 <= at <= at + count <= len(self._buffer):
            rest = max(0, self._file.size - self._position)
            if count < 0 or count > rest:
                count = rest
            self._buffer = self._file.read(self._position, min(max(count, 1 << 16), self._left))
            self._buffer_start, at = self._position, 0
        if count > self._left:
            raise LimitError(f"it has over {self._allowance >> 20} MiB of data besides tensors")
        self._left -= count
        self._position += count
        return self._buffer[at : at + count]

    def readline(self) -> bytes:
        line = b""
        while not line.endswith(b"\n") and len(line) < 1 << 20 and (byte := self.read(1)):
            at = self._position - self._buffer_start
            end = self._buffer.find(b"\n", at - 1) + 1 or len(self._buffer)
            line += byte + self.read(end - at)
        return line


class Unpickler:
    """Builds lists, tuples, dictionaries and scalars, and a `Placeholder` for anything else.

    A malformed pickle raises ValueError, LookupError or TypeError. One budget of steps covers all
    that is loaded, and another all that is walked.
    """

    def __init__(self, persistent: Callable[[Any], object], max_steps: int | None = None) -> None:
        self._persistent = persistent
        self._max_steps = max_steps or MAX_STEPS
        self._steps = 0
        self._visits = 0

    def load(self, stream: LimitedReader) -> Any:
        stack: list[Any] = []
        outer: list[list[Any]] = []  # the stacks below each mark
        memo: list[Any] = []
        arg: Any
        for opcode, arg, _ in pickletools.genops(stream):  # type: ignore[arg-type]
            self._spend(1)
            op = opcode.name
            if op in _LITERALS:
                stack.append(arg)
            elif op in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
                index = len(memo) if arg is None else arg
                if not 0 <= index < max(self._steps, MAX_STEPS):
                    raise ValueError("a memo index is out of range")
                memo += [_UNSET] * (index + 1 - len(memo))
                memo[index] = stack[-1]
            elif op in ("BINGET", "LONG_BINGET", "GET"):
                if not 0 <= arg < len(memo) or memo[arg] is _UNSET:
                    raise ValueError("the pickle refers to a value that it lacks")
                stack.append(memo[arg])
            elif op == "MARK":
                outer.append(stack)
                stack = []
            elif pickletools.markobject in opcode.stack_before or (op == "POP" and not stack):
                marked, stack = stack, outer.pop()
                self._close_mark(op, arg, marked, stack)
            else:
                self._apply(op, arg, stack)
        return stack.pop()

    def placeholders(
        self, value: object, name: str, depth: int = 0
    ) -> Iterator[tuple[str, Placeholder]]:
        """Each placeholder in nested dictionaries and lists, with its dotted name."""
        entries = as_dict(value)
        if entries is None and not isinstance(value, list | tuple):
            if isinstance(value, Placeholder):
                yield name, value
            return
        if depth >= MAX_DEPTH:
            raise LimitError(f"its entries are nested over {MAX_DEPTH} deep")
        inside: Any = value
        for key, child in enumerate(inside) if entries is None else entries.items():
            self._visits += 1
            if self._visits > MAX_STEPS:
                raise LimitError(f"it has over {MAX_STEPS:,} entries")
            if isinstance(child, Placeholder | dict | list | tuple):
                path = str(key)
                if name:
                    # Cut one past the limit, so that the caller can tell that it was too long.
                    path = f"{name}.{path}"[: MAX_NAME + 1]
                yield from self.placeholders(child, path, depth + 1)

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > self._max_steps:
            raise LimitError(f"its pickle takes over {self._max_steps:,} steps")

    def _apply(self, op: str, arg: Any, stack: list[Any]) -> None:
        if op in _CONSTANTS:
            stack.append(_CONSTANTS[op])
        elif op in _TUPLES:
            stack.append(tuple(_take(stack, _TUPLES[op])))
        elif op in ("REDUCE", "NEWOBJ"):
            stack.append(self._call(*_take(stack, 2)))
        elif op == "NEWOBJ_EX":
            callee, args, _keywords = _take(stack, 3)
            stack.append(self._call(callee, args))
        elif op == "BINPERSID":
            stack.append(self._persistent(stack.pop()))
        elif op == "PERSID":
            stack.append(self._persistent(arg))
        elif op == "EMPTY_DICT":
            stack.append({})
        elif op in ("EMPTY_LIST", "EMPTY_SET"):  # as a list, a set needs no hashing
            stack.append([])
        elif op == "APPEND":
            self._close_mark("APPENDS", None, _take(stack, 1), stack)
        elif op == "SETITEM":
            self._close_mark("SETITEMS", None, _take(stack, 2), stack)
        elif op == "GLOBAL":
            stack.append(_global(*arg.split(" ", 1)))
        elif op == "STACK_GLOBAL":
            stack.append(_global(*_take(stack, 2)))
        elif op in ("EXT1", "EXT2", "EXT4"):
            stack.append(Placeholder(f"extension {arg}"))
        elif op == "BUILD":
            state = stack.pop()
            if isinstance(stack[-1], Placeholder):
                stack[-1].state = state
        elif op == "POP":
            stack.pop()
        elif op == "DUP":
            stack.append(stack[-1])
        elif op not in ("PROTO", "FRAME", "STOP", "READONLY_BUFFER"):
            raise ValueError(f"the pickle instruction {op} is out of place")

    def _close_mark(self, op: str, arg: Any, marked: list[Any], stack: list[Any]) -> None:
        if op in ("TUPLE", "FROZENSET"):
            stack.append(tuple(marked))
        elif op == "LIST":
            stack.append(marked)
        elif op in ("DICT", "SETITEMS"):
            if op == "DICT":
                stack.append({})
            target = stack[-1]
            if isinstance(target, Placeholder):
                target.entries = target.entries or {}
                target = target.entries
            if not isinstance(target, dict):
                raise ValueError("the pickle sets an item in what is not a dictionary")
            target.update(zip(map(_key, marked[::2]), marked[1::2], strict=True))
        elif op in ("APPENDS", "ADDITEMS"):
            if isinstance(stack[-1], list):
                stack[-1] += marked
            elif not isinstance(stack[-1], Placeholder):
                raise ValueError("the pickle appends to what is not a list")
        elif op == "INST":
            stack.append(self._call(_global(*arg.split(" ", 1)), tuple(marked)))
        elif op == "OBJ":
            callee = marked.pop(0)
            stack.append(self._call(callee, tuple(marked)))

    def _call(self, callee: object, args: object) -> object:
        if not isinstance(callee, Placeholder) or not isinstance(args, tuple):
            raise ValueError("the pickle calls what is not a function")
        if callee.name != "collections.OrderedDict":
            return Placeholder(callee.name, args)
        pairs = args[0] if args else ()  # Python 2 passed the entries as an argument
        self._spend(len(pairs))
        return {_key(key): value for key, value in pairs}


def as_dict(value: object) -> dict[Any, Any] | None:
    """The entries of a dictionary, or of an object of some subclass of it."""
    if isinstance(value, Placeholder):
        return value.entries
    return value if isinstance(value, dict) else None


def items_of(value: object) -> list[tuple[Any, Any]]:
    """The pairs of a dictionary whose keys are objects."""
    entries = as_dict(value)
    if entries is None:
        raise ValueError("a table is missing")
    return [(key.value if isinstance(key, _Key) else key, x) for key, x in entries.items()]


def attributes(value: object) -> dict[Any, Any]:
    """An object's attributes. Those of a class with slots come as the second of a pair."""
    match value:
        case Placeholder(state=dict(own)) | Placeholder(state=(None, dict(own))):
            return own
        case Placeholder(state=(dict(own), dict(slots))):
            return own | slots
    raise ValueError("an object lacks its attributes")


def _take(stack: list[Any], count: int) -> list[Any]:
    if len(stack) < count:
        raise ValueError("a pickle instruction lacks its operands")
    taken = stack[-count:]
    del stack[-count:]
    return taken


def _global(module: object, name: object) -> Placeholder:
    if not isinstance(module, str) or not isinstance(name, str):
        raise ValueError("the name of a global is not text")
    if module == "__builtin__":  # Python 2's name for it
        module = "builtins"
    return Placeholder(f"{module[:100]}.{name[:100]}")


def _key(key: object) -> object:
    if isinstance(key, str) and len(key) <= MAX_NAME:
        return key
    if isinstance(key, str):
        return _Key(key[: MAX_NAME + 1])
    if isinstance(key, int) and key.bit_length() <= 64:
        return _Key(str(key))
    return _Key("?", key)
