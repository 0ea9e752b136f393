"""The frontend for PaddleDetection, and for the configs that PaddleX writes for it."""

from __future__ import annotations

from ....scan.config import Config
from .datasets import describe
from .loading import SYNTAX, load

__all__ = ["SYNTAX", "describe", "load", "recognises"]


def recognises(config: Config) -> bool:
    """Any file may be one of its configs, since all of the keys can come from `_BASE_`."""
    return True
