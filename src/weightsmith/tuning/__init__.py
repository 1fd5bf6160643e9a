"""Choosing methods and coefficients, on validation data."""

from typing import Any

from weightsmith.config.registry import Registry

OBJECTIVES = Registry[Any]("objectives", "objective", __name__, {}, applied=1)
