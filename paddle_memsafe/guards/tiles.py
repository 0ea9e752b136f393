"""Runs a dense predictor on overlapped tiles and stitches its maps."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

__all__ = ["SMALLEST_INPUT", "STRIDE", "Span", "capped_size", "plan_tiles", "run_tiled"]

STRIDE = 32
"""Tiles start on multiples of this, so that a network's strides fall where they would on the whole image."""
SMALLEST_INPUT = 128 * 128
_OVERLAP = 128


class Span(NamedTuple):
    """Along one axis: what a tile reads, and the part of it, away from the seams, that is kept."""

    read: slice
    keep: slice


def plan_tiles(size: tuple[int, int], max_pixels: int) -> tuple[list[Span], list[Span]]:
    """Row and column spans of tiles of at most `max_pixels`, computing the fewest pixels twice."""
    overlap = _OVERLAP if max_pixels >= 384 * 384 else _OVERLAP // 2
    best: tuple[float, list[Span], list[Span]] = (math.inf, [], [])
    for height in range(min(2 * overlap, size[0]), size[0] + STRIDE, STRIDE):
        width = max_pixels // min(height, size[0])
        if width < min(2 * overlap, size[1]):
            break
        rows, columns = _spans(size[0], height, overlap), _spans(size[1], width, overlap)
        work = math.prod(sum(span.read.stop - span.read.start for span in spans) for spans in (rows, columns))
        best = min(best, (work, rows, columns), key=lambda plan: plan[0])
    return best[1], best[2]


def _spans(length: int, longest: int, overlap: int) -> list[Span]:
    if length <= longest:
        return [Span(slice(0, length), slice(0, length))]
    units = math.ceil((length - overlap) / STRIDE)
    count = math.ceil(units / ((longest - overlap) // STRIDE))
    starts = [units * index // count * STRIDE for index in range(count + 1)]
    seams = [0, *(start + overlap // 2 for start in starts[1:-1]), length]
    return [
        Span(slice(starts[i], min(length, starts[i + 1] + overlap)), slice(seams[i], seams[i + 1]))
        for i in range(count)
    ]


def run_tiled(
    predict: Callable[[slice, slice], Mapping[Any, np.ndarray]], size: tuple[int, int], max_pixels: int
) -> dict[Any, np.ndarray]:
    """`predict(rows, columns)` returns named `[..., height, width]` maps for that part of the image."""
    maps: dict[Any, np.ndarray] = {}
    rows, columns = plan_tiles(size, max_pixels)
    for row in rows:
        for column in columns:
            y, x = (slice(s.keep.start - s.read.start, s.keep.stop - s.read.start) for s in (row, column))
            for name, tile in predict(row.read, column.read).items():
                if name not in maps:
                    maps[name] = np.empty((*tile.shape[:-2], *size), tile.dtype)
                maps[name][..., row.keep, column.keep] = tile[..., y, x]
    return maps


def capped_size(size: tuple[int, int], max_pixels: int) -> tuple[int, int]:
    """The largest size of about the same shape, in multiples of the stride, within `max_pixels`."""
    scale = min(1.0, math.sqrt(max_pixels / (size[0] * size[1])))
    short = max(STRIDE, int(min(size) * scale) // STRIDE * STRIDE)
    long = max(STRIDE, int(min(max(size) * scale, max_pixels / short)) // STRIDE * STRIDE)
    return (short, long) if size[0] <= size[1] else (long, short)
