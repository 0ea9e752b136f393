"""Keeps text recognition within a budget. Its inputs are lines of one height, padded to the widest of their batch."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from ..costs import LINE_ATTENTION, SERVER_DETECTOR
from .retry import attempt

__all__ = ["LineCost", "plan_batches"]

_PROBE_WIDTH = 1600
_LONG_LINE = 3200  # pixels at the network. PaddleX squeezes every line to this
_OUTLIER = 2  # a long line runs by itself if it is this many times as wide as the next in its batch


class LineCost:
    """The memory of one recogniser. It is measured once, when a batch might not fit.

    `measure(width)` gives the peak bytes for one blank line, or None.
    """

    def __init__(self, height: int) -> None:
        self._per_column = float(SERVER_DETECTOR.cpu * height)  # no known recogniser takes more
        self._is_measured = False

    def of(self, width: int) -> int:
        """For one line."""
        return int(self._per_column * width + LINE_ATTENTION * width**2)

    def max_width(self, budget: int) -> int:
        """The widest line that fits alone."""
        root = math.sqrt(self._per_column**2 + 4 * LINE_ATTENTION * max(0, budget))
        return int((root - self._per_column) / (2 * LINE_ATTENTION))

    def is_in_doubt(self, lines: int, width: int, budget: int) -> bool:
        return not self._is_measured and lines * self.of(width) > budget

    def measure(self, measure: Callable[[int], int | None]) -> None:
        success = attempt(functools.partial(measure, _PROBE_WIDTH))
        self._is_measured = success is not None
        if success and success.result:
            self._per_column = success.result / _PROBE_WIDTH


def plan_batches(widths: Sequence[int], batch_size: int, fits: Callable[[int, int], bool]) -> list[list[int]]:
    """Batches of indices into `widths`, narrowest first, as PaddleOCR makes them.

    A batch is split only if it does not fit, or if one very long line would set the width of much shorter ones.
    `fits(lines, width)` says whether so many lines of that width fit at once.
    """
    order = sorted(range(len(widths)), key=widths.__getitem__)
    batches: list[list[int]] = []
    for start in range(0, len(order), batch_size):
        batch: list[int] = []
        for index in order[start : start + batch_size]:
            width = widths[index]
            is_outlier = bool(batch) and width > max(_LONG_LINE, _OUTLIER * widths[batch[-1]])
            if batch and (is_outlier or not fits(len(batch) + 1, width)):
                batches.append(batch)
                batch = []
            batch.append(index)
        batches.append(batch)
    return batches
