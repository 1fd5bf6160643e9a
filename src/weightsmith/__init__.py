"""Merge neural network checkpoints at the speed of a file copy, in constant memory."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from weightsmith._version import VERSION as __version__  # noqa: N811
from weightsmith.errors import (
    InputError,
    NonFiniteError,
    OutputError,
    WeightsmithError,
    WeightsmithNote,
    WeightsmithWarning,
)

# Imported on first use, so that `weightsmith --help` starts at once.
_LAZY = {
    "Checkpoint": "weights.checkpoint",
    "LazyTensor": "weights.tensor",
    "arithmetic": "weights.arithmetic",
    "extract_lora": "merging.extraction",
    "limits": "weights.engine",
    "load": "weights.loading",
    "merge": "merging.api",
}

__all__ = [
    "Checkpoint",
    "InputError",
    "LazyTensor",
    "NonFiniteError",
    "OutputError",
    "WeightsmithError",
    "WeightsmithNote",
    "WeightsmithWarning",
    "__version__",
    "arithmetic",
    "extract_lora",
    "limits",
    "load",
    "merge",
]

if _TYPE_CHECKING:
    from weightsmith.merging.api import merge
    from weightsmith.merging.extraction import extract_lora
    from weightsmith.weights import arithmetic
    from weightsmith.weights.checkpoint import Checkpoint
    from weightsmith.weights.engine import limits
    from weightsmith.weights.loading import load
    from weightsmith.weights.tensor import LazyTensor
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'weightsmith' has no attribute {name!r}")
        module = _import_module(f"weightsmith.{_LAZY[name]}")
        return module if module.__name__.endswith(f".{name}") else getattr(module, name)

    def __dir__() -> list[str]:
        return __all__
