"""The frontend for PaddleSeg."""

from __future__ import annotations

from ....scan.config import Config
from .datasets import describe
from .loading import SYNTAX, load

__all__ = ["SYNTAX", "describe", "load", "recognises"]


def recognises(config: Config) -> bool:
    return bool(config.values.keys() & {"_base_", "train_dataset", "val_dataset"})
