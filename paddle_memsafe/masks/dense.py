"""Dense pasting, computed inside each box, a band of rows at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from .inputs import checked

__all__ = ["paste_dense", "pasted_pieces"]

PIECE_BYTES = 4 << 20  # larger pieces fall out of cache and are no faster
_BYTES_PER_PIXEL = 16  # two float32 gathers, and the caller's temporaries


def paste_dense(masks: Any, boxes: Any, out: np.ndarray, threshold: float | None, budget: int = PIECE_BYTES) -> None:
    """Paste into `out`, `[N, height, width]` and zeroed: 0 or 1, or probabilities if `threshold` is None.

    Working memory beyond `out` stays near `budget`, whatever the size of a box.
    """
    masks, boxes, usable = checked(masks, boxes)
    for index in usable:
        if threshold is not None and threshold <= 0:
            out[index] = 1
        for rows, columns, values in pasted_pieces(masks[index], boxes[index], out.shape[1:], budget):
            out[index, rows, columns] = values if threshold is None else values >= np.float32(threshold)


def pasted_pieces(
    mask: np.ndarray, box: np.ndarray, size: tuple[int, ...], budget: int = PIECE_BYTES
) -> Iterator[tuple[slice, slice, np.ndarray]]:
    """Yield `(rows, columns, float32 values)` pieces that cover all of the image that one mask can reach."""
    grid = np.pad(mask.astype(np.float32), 1)
    y, row, down = _samples(box[1], box[3], mask.shape[0], size[0])
    x, column, right = _samples(box[0], box[2], mask.shape[1], size[1])
    pixels = max(1, min(budget, PIECE_BYTES) // _BYTES_PER_PIXEL)
    width = max(1, min(len(column), pixels))
    height = max(1, pixels // width)
    for i in range(0, len(row), height):
        top, weight = row[i : i + height], down[i : i + height, None]
        band = grid[top] * (1 - weight) + grid[top + 1] * weight
        slope = np.diff(band, axis=1)
        for j in range(0, len(column), width):
            values = slope.take(column[j : j + width], axis=1)
            values *= right[j : j + width]
            values += band.take(column[j : j + width], axis=1)
            yield slice(y + i, y + i + values.shape[0]), slice(x + j, x + j + values.shape[1]), values


def _samples(low: float, high: float, cells: int, pixels: int) -> tuple[int, np.ndarray, np.ndarray]:
    """Along one axis: the first pixel reached, then each pixel's cell in the rimmed mask and its place in that cell."""
    cell = (high - low) / cells
    first, stop = (int(np.clip(np.ceil(edge - 0.5), 0, pixels)) for edge in (low - cell / 2, high + cell / 2))
    position = ((np.arange(first, stop) + 0.5 - low) / cell + 0.5).clip(0, cells + 1)
    index = np.minimum(position.astype(np.intp), cells)
    return first, index, (position - index).astype(np.float32)
