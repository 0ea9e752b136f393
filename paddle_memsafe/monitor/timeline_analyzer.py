"""Looks for spikes and leaks in a process whose steps cannot be seen. Time takes the place of steps."""

from __future__ import annotations

import statistics
from collections import deque

from ..diagnose.trends import Growth, LeakDetector
from ..sizes import GIB
from ..terms import Series, Sizes

__all__ = ["TimelineAnalyzer"]

_START_UP_SECONDS = 60  # imports and data set loading grow steadily too
_READINGS_KEPT = 600
_READINGS_BEFORE_A_SPIKE = 6  # fewer do not show what is usual
_LEAST_SPIKE = GIB // 2


class TimelineAnalyzer:
    def __init__(self) -> None:
        self._totals: deque[int] = deque(maxlen=_READINGS_KEPT)
        self._leaks = LeakDetector()
        self._last_second = _START_UP_SECONDS

    def spike(self, sizes: Sizes) -> int | None:
        """Take a reading. If host memory has just fallen back from over twice its usual level, return the rise."""
        now = sizes[Series.RSS] + sizes[Series.WORKERS]
        self._totals.append(now)
        top = max(self._totals)
        before = list(self._totals)[: self._totals.index(top)]
        if len(before) < _READINGS_BEFORE_A_SPIKE:
            return None
        usual = max(statistics.median_high(before), now)
        if top - usual <= max(_LEAST_SPIKE, usual):
            return None
        self._totals.clear()
        return top - usual

    def growth(self, sizes: Sizes, seconds: float) -> Growth | None:
        """Take a reading from `seconds` after the start. One is used each second, and counts as a step."""
        if int(seconds) <= self._last_second:
            return None
        self._last_second = int(seconds)
        own = {series: sizes[series] for series in (Series.RSS, Series.WORKERS)}
        if Series.CARD_USED in sizes:
            own[Series.GPU] = sizes[Series.CARD_USED] - sizes.get(Series.CARD_OTHERS, 0)
        return self._leaks.add(own)
