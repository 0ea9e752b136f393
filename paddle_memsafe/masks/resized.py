"""A bilinear resize to the whole image is a paste too, so heads that resize share the code of heads that paste."""

from __future__ import annotations

import numpy as np

from .dense import pasted_pieces

__all__ = ["as_paste", "just_above", "mean_probability"]


def as_paste(masks: np.ndarray, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Masks and boxes whose paste equals resizing `[N, h, w]` masks to `size`.

    A resize repeats its edge where a paste fades out. So the edge is repeated once, and the box grows by that one
    cell, which moves the fade outside the image.
    """
    down, across = size[0] / masks.shape[1], size[1] / masks.shape[2]
    box = [-across, -down, size[1] + across, size[0] + down]
    return np.pad(masks, ((0, 0), (1, 1), (1, 1)), mode="edge"), np.tile(box, (len(masks), 1))


def just_above(threshold: float) -> float:
    """The threshold at which `>=` does what `>` does at this one."""
    return max(float(np.nextafter(np.float32(threshold), np.float32(np.inf))), threshold + 1e-30)


def mean_probability(logits: np.ndarray, box: np.ndarray, size: tuple[int, int], level: float) -> float:
    """The mean sigmoid of one pasted mask, over the pixels whose logit is above `level`. Only their region is visited."""
    excess = logits.astype(np.float32) - np.float32(level)
    rows, columns = (np.flatnonzero((excess > 0).any(axis=axis)) for axis in (1, 0))
    if not len(rows) or not np.isfinite(excess).all():
        return 0.0
    top, left = max(0, rows[0] - 1), max(0, columns[0] - 1)
    region = excess[top : rows[-1] + 2, left : columns[-1] + 2]
    cell = (box[2:] - box[:2]) / logits.shape[::-1]
    corner = box[:2] + cell * (left, top)
    total, count = 0.0, 0
    for _, _, values in pasted_pieces(region, np.concatenate([corner, corner + cell * region.shape[::-1]]), size):
        inside = values[values > 0]
        total += float((1 / (1 + np.exp(-np.float32(level) - inside))).sum(dtype=np.float64))
        count += len(inside)
    return total / (count + 1e-6)
