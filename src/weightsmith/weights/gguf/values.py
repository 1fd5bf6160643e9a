"""Settings from a config or from GGUF's metadata, each checked as it is read."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from weightsmith.diagnostics.errors import InputError

LARGEST_COUNT = (1 << 31) - 1


class Values:
    """Messages name a key with its `prefix`. A null counts as absent."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self._values = values
        self._prefix = prefix

    def get(self, key: str, default: Any = None) -> Any:
        value = self._values.get(key)
        return default if value is None else value

    def count(
        self, key: str, default: int | None = None, least: int = 1, most: int = LARGEST_COUNT
    ) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self._fault(key, f"a whole number from {least} to {most:,}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not _is_positive(value):
            raise self._fault(key, "a positive number")
        return float(value)

    def numbers(self, key: str, length: int) -> list[float]:
        values = self.entries(key, length)
        if not all(map(_is_positive, values)):
            raise self._fault(key, f"{length} positive numbers")
        return [float(value) for value in values]

    def entries(self, key: str, length: int, default: list[Any] | None = None) -> list[Any]:
        values = self.get(key, default)
        if not isinstance(values, list | tuple) or len(values) != length:
            raise self._fault(key, f"a list of {length}")
        return list(values)

    def unsupported(self, key: str, instead: str) -> InputError:
        """For a setting that llama.cpp does not follow. `instead` says what it does."""
        return InputError(
            f"Its {self._prefix}{key} is {self.get(key)!r:.60}, but llama.cpp {instead}, and "
            "would compute another model."
        )

    def _fault(self, key: str, wanted: str) -> InputError:
        if self.get(key) is None:
            return InputError(f"It lacks the setting {self._prefix}{key}, which is {wanted}.")
        return InputError(f"Its {self._prefix}{key} should be {wanted}, not {self.get(key)!r:.60}.")


def _is_positive(value: Any) -> bool:
    """Within what a float32 holds."""
    return type(value) in (int, float) and 1e-37 < value < 1e38
