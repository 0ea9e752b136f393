"""Solve for the run ends of pasted masks, without visiting their pixels. docs/paste.md has the derivation.

A mask with a rim of zeros is a lattice of *cells*, each between four samples. The pasted value in a cell lies between
its corners, so only a cell with corners on both sides of the threshold can hold a run end. Down one pixel column the
value in a cell is linear, so the crossing is one division. A *strip* is a column of cells.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

__all__ = ["outline_toggles"]

# Pixel columns x cells handled at once. Small enough to stay in cache, large enough to hide NumPy's call overhead.
_WORK = 20_000
_SAMPLES = 1 << 18
# Keeps a blend of two negative corners negative after rounding, so neighbouring cells never disagree on a sign.
_BELOW_ONE = 1 - 2.0**-40


def outline_toggles(
    masks: np.ndarray, boxes: np.ndarray, size: tuple[int, int], threshold: float
) -> Iterator[tuple[np.ndarray, int]]:
    """Yield `(toggles, count)` for consecutive groups of instances, as `encode_toggles` takes them.

    Masks must be finite and boxes not empty.
    """
    step = max(1, _SAMPLES // ((masks.shape[1] + 2) * (masks.shape[2] + 2)))
    for first in range(0, len(masks), step):
        lattice = _Lattice(masks[first : first + step], boxes[first : first + step], size, threshold)
        yield from lattice.groups()


def _spans(work: np.ndarray) -> Iterator[tuple[int, int]]:
    """Cut a list of jobs into stretches of about `_WORK`, of at least one job each."""
    done = np.cumsum(work)
    start = 0
    while start < len(work):
        stop = max(start + 1, int(done.searchsorted(done[start] - work[start] + _WORK, "right")))
        yield start, stop
        start = stop


class _Lattice:
    """The cells of some masks that the outline passes through, ordered by instance, strip and row."""

    def __init__(self, masks: np.ndarray, boxes: np.ndarray, size: tuple[int, int], threshold: float) -> None:
        count, mask_height, mask_width = masks.shape
        self.height, self.width = size
        self.stride = self.height * self.width + 1
        self.strips = mask_width + 2
        rows = mask_height + 2
        level = np.float32(threshold)
        self.background_set = bool(level <= 0)

        grid = np.zeros((count, self.strips, rows), np.float32)
        grid[:, 1:-1, 1:-1] = masks.transpose(0, 2, 1)
        samples = grid.reshape(-1)
        # Cells that wrap around a strip or an instance have four rim corners, so the flat view is safe.
        above = samples >= level
        down = above[:-1] != above[1:]
        mixed = down[:-rows] | down[rows:]
        mixed |= above[: -rows - 1] != above[rows:-1]
        cells = np.flatnonzero(mixed)

        self.top = np.subtract(samples.take(cells), level, dtype=np.float64)
        self.bottom = np.subtract(samples[1:].take(cells), level, dtype=np.float64)
        self.top_slope = np.subtract(samples[rows:].take(cells), level, dtype=np.float64) - self.top
        self.bottom_slope = np.subtract(samples[rows + 1 :].take(cells), level, dtype=np.float64) - self.bottom

        # Coordinates are shifted by half a pixel, so that pixel centres are whole numbers.
        strip = cells // rows
        instance = strip // self.strips
        cell_height = (boxes[:, 3] - boxes[:, 1]) / mask_height
        self.cell_height = cell_height.take(instance)
        self.cell_row = (cells - strip * rows).astype(np.float64)
        self.lattice_y = (boxes[:, 1] - cell_height / 2 - 0.5).take(instance)

        cell_width = (boxes[:, 2] - boxes[:, 0]) / mask_width
        knots = boxes[:, :1] - 0.5 + (np.arange(self.strips + 1) - 0.5) * cell_width[:, None]
        edges = np.ceil(knots).clip(0, self.width).astype(np.int64)
        self.strip_x = knots[:, :-1].reshape(-1)
        self.strip_width = np.repeat(cell_width, self.strips)
        self.first_column = edges[:, :-1].reshape(-1)
        self.cell_count = np.bincount(strip, minlength=count * self.strips)
        self.first_cell = np.cumsum(self.cell_count) - self.cell_count
        self.column_count = (edges[:, 1:] - edges[:, :-1]).reshape(-1) * (self.cell_count > 0)

    def groups(self) -> Iterator[tuple[np.ndarray, int]]:
        work = self.column_count * self.cell_count
        totals = work.reshape(-1, self.strips).sum(axis=1)
        for first, last in _spans(totals):
            start, stop = first * self.strips, last * self.strips
            if totals[first] <= _WORK:
                toggles = self._solve(start, stop, first)
            else:
                parts = [self._solve(start + a, start + b, first) for a, b in _spans(work[start:stop])]
                toggles = np.concatenate(parts)
            if self.background_set:
                origins = np.arange(last - first) * self.stride
                toggles = np.sort(np.concatenate([origins, toggles, origins + self.stride - 1]))
            yield toggles, last - first

    def _solve(self, start: int, stop: int, first_instance: int) -> np.ndarray:
        """The toggles in strips `start` to `stop`. Going column by column, top down, leaves them sorted."""
        columns = self.column_count[start:stop]
        strip = np.repeat(np.arange(start, stop), columns)
        x = np.arange(len(strip)) + np.repeat(self.first_column[start:stop] - columns.cumsum() + columns, columns)
        blend = (x - self.strip_x.take(strip)) / self.strip_width.take(strip)
        blend.clip(0, _BELOW_ONE, out=blend)
        origin = (strip // self.strips - first_instance) * self.stride + x * self.height

        depth = self.cell_count.take(strip)
        column = np.repeat(np.arange(len(strip)), depth)
        cell = (self.first_cell.take(strip) - depth.cumsum() + depth).take(column)
        cell += np.arange(len(cell))
        blend = blend.take(column)
        top = self.top_slope.take(cell)
        top *= blend
        top += self.top.take(cell)
        bottom = self.bottom_slope.take(cell)
        bottom *= blend
        bottom += self.bottom.take(cell)

        hit = np.flatnonzero((top >= 0) != (bottom >= 0))
        cell, y = cell.take(hit), top.take(hit)
        y /= y - bottom.take(hit)
        y += self.cell_row.take(cell)  # added before scaling, so that rounding cannot reorder a column's crossings
        y *= self.cell_height.take(cell)
        y += self.lattice_y.take(cell)
        toggles = np.ceil(y, out=y).clip(0, self.height, out=y).astype(np.int64)
        toggles += origin.take(column.take(hit))
        return toggles
