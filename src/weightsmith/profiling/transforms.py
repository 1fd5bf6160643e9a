"""Finding a data set's transforms, and standing in for them while one batch is timed."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from types import MethodType
from typing import Any

_NAMES = re.compile(r"transform|augment|preprocess|^_?(tfms?|augs?)$", re.IGNORECASE)
_WRAPPED = "dataset", "datasets", "subset"
_MOST, _DEEPEST = 24, 6

Place = tuple[Any, Any]  # a dict or a list, and a key in it


class Transforms:
    """Only `vars` are read, so that searching runs none of the user's code."""

    def __init__(self) -> None:
        self._swapped: list[tuple[Any, _StandIn]] = []

    def swap(self, owners: Sequence[Any], timed: Callable[[str, Any], Callable[..., Any]]) -> None:
        self.restore()
        places = {(id(x), key): (x, key) for owner in owners for x, key in _of(owner, 0)}
        counts: Counter[str] = Counter()
        for holder, key in list(places.values())[:_MOST]:
            counts[name := _name(holder[key])] += 1
            name += f" ({counts[name]})" if counts[name] > 1 else ""
            holder[key] = _StandIn(holder[key], timed(name, holder[key]))
            self._swapped.append((holder, holder[key]))

    def restore(self) -> None:
        """The data set may have moved or replaced one meanwhile."""
        while self._swapped:
            holder, stand_in = self._swapped.pop()
            for each in list(holder) if isinstance(holder, dict) else range(len(holder)):
                if holder[each] is stand_in:
                    holder[each] = stand_in.__wrapped__


class _StandIn:
    __slots__ = ("__wrapped__", "_timed_call")

    def __init__(self, transform: Any, timed: Callable[..., Any]) -> None:
        object.__setattr__(self, "__wrapped__", transform)
        object.__setattr__(self, "_timed_call", timed)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._timed_call(*arguments, **keywords)

    def __getattribute__(self, name: str) -> Any:
        if name in _StandIn.__slots__:
            return object.__getattribute__(self, name)
        return getattr(object.__getattribute__(self, "__wrapped__"), name)  # `__class__` too

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def _of(owner: Any, depth: int) -> Iterator[Place]:
    while isinstance(owner, functools.partial | MethodType):
        owner = owner.func if isinstance(owner, functools.partial) else owner.__self__
    attributes = _attributes(owner)
    for name in [name for name in attributes if _NAMES.search(str(name))]:
        yield from _leaves(attributes, name, 0)
    for inner in (attributes.get(name) for name in _WRAPPED) if depth < _DEEPEST else ():
        for each in inner[:_MOST] if isinstance(inner, list | tuple) else [inner]:
            yield from () if each is None else _of(each, depth + 1)


def _leaves(holder: Any, key: Any, depth: int) -> Iterator[Place]:
    """A list, a `Compose` or a `Sequential` stands for its parts."""
    value = holder[key]
    if type(value) is _StandIn or isinstance(value, type):
        return
    attributes = _attributes(value)
    parts = value if type(value) is list else attributes.get("transforms")
    if type(value).__name__ == "Sequential":
        parts = attributes.get("_modules")
    if isinstance(parts, list | dict) and len(parts) <= _MOST and depth < _DEEPEST:
        for each in list(parts) if isinstance(parts, dict) else range(len(parts)):
            yield from _leaves(parts, each, depth + 1)
    elif callable(value) and not any(hasattr(type(value), x) for x in ("__len__", "__iter__")):
        yield holder, key


def _attributes(value: Any) -> dict[str, Any]:
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found if type(found) is dict else {}


def _name(transform: Any) -> str:
    while isinstance(transform, functools.partial):
        transform = transform.func
    return str(getattr(transform, "__name__", type(transform).__name__))[:60]
