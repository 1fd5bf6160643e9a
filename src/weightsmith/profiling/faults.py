"""A fault in the profiler is noted in the profile, and never ends a run."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

OURS = ArithmeticError, AttributeError, LookupError, TypeError, ValueError
_MOST = 5
_found: dict[str, None] = {}


def guarded(function: Callable[Arguments, Result]) -> Callable[Arguments, Result | None]:
    """For the profiler's own work only: it must not call the user's code."""

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result | None:
        try:
            return function(*arguments, **keywords)
        except OURS as error:
            note(function.__qualname__, error)
        except (AssertionError, ImportError, NameError, OSError, RuntimeError) as error:
            # Handlers of signals raise these wherever the program happens to be.
            if _is_from_a_handler(error):
                raise
            note(function.__qualname__, error)
        return None

    return call


def _is_from_a_handler(error: Exception) -> bool:
    return isinstance(error, TimeoutError) or "DataLoader worker" in str(error)


def note(where: str, error: Exception) -> None:
    if len(_found) < _MOST:
        _found[f"{where}: {type(error).__name__}: {error}"[:200]] = None


def forget() -> None:
    _found.clear()


def found() -> list[str]:
    return list(_found)


def leave_out_frame(error: BaseException) -> None:
    """Keep the catching function out of the traceback, if it raises again with a bare `raise`."""
    error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)
