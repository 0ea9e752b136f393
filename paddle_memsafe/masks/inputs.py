"""Validation shared by every way of pasting."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..errors import MemSafeError
from ..log import warn_once

__all__ = ["checked", "checked_size", "to_numpy"]


def to_numpy(value: Any) -> np.ndarray:
    """An array from an array, a list, or a Paddle or PyTorch tensor on any device."""
    if hasattr(value, "detach"):
        value = value.detach()
        if "bf" in str(value.dtype).lower():  # NumPy has no bfloat16, and Paddle would hand over its raw bits
            value = value.astype("float32") if hasattr(value, "astype") else value.float()
        return np.asarray(value.cpu().numpy())
    return np.asarray(value)


def checked_size(image_size: Any) -> tuple[int, int]:
    """`(height, width)` as positive integers."""
    try:
        height, width = (float(to_numpy(side).item()) for side in image_size)
    except (TypeError, ValueError):
        height = width = 0.0
    if not (height >= 1 and width >= 1 and height.is_integer() and width.is_integer()):
        shown = " ".join(repr(image_size).split())
        raise MemSafeError(f"image_size must be (height, width) in whole pixels, got {shown}")
    return int(height), int(width)


def checked(masks: Any, boxes: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`[N,M,M]` masks, `[N,4]` float64 boxes, and the indices of the instances that can cover any pixel."""
    masks, boxes = _numbers(masks, "masks"), _numbers(boxes, "boxes")
    if masks.shape[:1] == boxes.shape[:1] == (0,):
        return np.zeros((0, 1, 1), np.float32), np.zeros((0, 4)), np.zeros(0, np.intp)
    if masks.ndim != 3 or 0 in masks.shape[1:]:
        raise MemSafeError(f"masks must have shape [N, M, M], got {list(masks.shape)}")
    if boxes.ndim != 2 or boxes.shape[1] != 4:
        raise MemSafeError(f"boxes must have shape [N, 4] (x0, y0, x1, y1), got {list(boxes.shape)}")
    if len(masks) != len(boxes):
        raise MemSafeError(f"got {len(masks)} masks but {len(boxes)} boxes")
    boxes = boxes.astype(np.float64)
    finite = np.isfinite(masks).all(axis=(1, 2)) & np.isfinite(boxes).all(axis=1)
    if not finite.all():
        warn_once("a predicted mask or box holds NaN or infinity and gives an empty mask; has the model diverged?")
    return masks, boxes, np.flatnonzero(finite & (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1]))


def _numbers(value: Any, name: str) -> np.ndarray:
    try:
        array = to_numpy(value)
    except ValueError:
        raise MemSafeError(f"{name} must be one array, but its rows differ in length") from None
    if array.dtype.kind not in "fiub":
        raise MemSafeError(f"{name} must hold numbers, got dtype {array.dtype}")
    return array
