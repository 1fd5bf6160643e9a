"""What a back end must offer, and the choice between them."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cache
from typing import Protocol

from weightsmith.errors import InputError, warn
from weightsmith.weights.dtypes import Array
from weightsmith.weights.kernels.program import Kernel, Memory, Program


class Backend(Protocol):
    name: str
    moves_data: bool  # whether it reads and writes plain runs of a file itself

    def scratch_bytes(self, program: Program) -> int:
        """Working memory that one thread needs, beyond the buffers."""

    def compile(self, program: Program) -> Callable[[Memory], Kernel]:
        """Prepare a program once. Each thread then binds it to its own memory."""

    def multiply(self, left: Array, right: Array, out: Array) -> None:
        """A float32 matrix product whose bits do not depend on how the rows are split."""


def default_backend() -> Backend:
    return named_backend(os.environ.get("WEIGHTSMITH_BACKEND", "").strip().lower())


@cache
def named_backend(name: str) -> Backend:
    """`numpy`, or one of the native builds. With no name, the fastest that runs here."""
    from weightsmith.weights.kernels.native import native_backends
    from weightsmith.weights.kernels.reference import NumpyBackend

    backends: list[Backend] = [NumpyBackend(), *native_backends()]
    if not name:
        if len(backends) == 1:
            warn(
                "The C kernels were not built, so the slower NumPy back end is used. Install a C "
                "compiler and reinstall weightsmith, or set WEIGHTSMITH_BACKEND=numpy to hide this."
            )
        return backends[-1]
    for backend in backends:
        if backend.name == name:
            return backend
    known = ", ".join(backend.name for backend in backends)
    raise InputError(f"WEIGHTSMITH_BACKEND is {name!r}, but this machine has only: {known}.")
