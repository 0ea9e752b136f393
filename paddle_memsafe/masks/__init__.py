"""Mask pasting in bounded memory. Pure array code: nothing here imports Paddle."""

from .dense import paste_dense
from .inputs import to_numpy
from .paste import paste_capped_rle, paste_masks_rle
from .stack import RleMasks

__all__ = ["RleMasks", "paste_capped_rle", "paste_dense", "paste_masks_rle", "to_numpy"]
