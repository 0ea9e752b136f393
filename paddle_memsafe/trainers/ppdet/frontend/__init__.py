"""The frontend for PaddleDetection, and for the configs that PaddleX writes for it."""

from __future__ import annotations

from ....scan.config import Config
from .datasets import QUIRK_EFFECTS, describe
from .loading import FLAGS, load

__all__ = ["FLAGS", "QUIRK_EFFECTS", "describe", "load", "recognises"]


def recognises(config: Config) -> bool:
    """Any file may be one of its configs, since all of the keys can come from `_BASE_`."""
    return True
