"""Loads the modules that the registry names."""

from __future__ import annotations

import importlib
from types import ModuleType

from ... import trainers

__all__ = ["module_of"]


def module_of(name: str) -> ModuleType:
    """`name` is a field of a `Trainer`, such as its `frontend`."""
    return importlib.import_module(f".{name}", trainers.__name__)
