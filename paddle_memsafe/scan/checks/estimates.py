"""A predicted peak of memory, and the few largest of a data set."""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from enum import IntEnum, auto
from typing import NamedTuple

from ..resize import Size

__all__ = ["Estimate", "Site", "WorstEstimates"]

_KEPT = 32


class Site(IntEnum):
    """A place where a sample takes memory."""

    INPUT = auto()
    """The sample as a loader hands it over."""
    NETWORK = auto()
    """The activations of an evaluation step."""
    PASTE = auto()
    BORDER_MAP = auto()
    TRUTH_MASKS = auto()
    MATCHING = auto()
    """Label assignment, which is only a part of a training step."""
    DECODING = auto()
    """All that a deployed pipeline holds for a page outside its networks."""


class Estimate(NamedTuple):
    bytes: int
    """In this run as it is configured, and so with its guards."""
    site: Site
    sample: str
    """The image's path."""
    shape: Size
    """The height and width that the site works on."""
    instances: int = 0
    guard: str | None = None
    """The setting without which this would be over the budget."""


class WorstEstimates:
    """Keeps the largest estimates of each site, in memory that does not grow with the data set."""

    def __init__(self) -> None:
        self._heaps: dict[Site, list[tuple[int, int, Estimate]]] = defaultdict(list)
        self._order = itertools.count(0, -1)  # among equals, the earlier sample is kept

    def add(self, estimate: Estimate) -> None:
        heap = self._heaps[estimate.site]
        if len(heap) < _KEPT:
            heapq.heappush(heap, (estimate.bytes, next(self._order), estimate))
        elif estimate.bytes > heap[0][0]:
            heapq.heapreplace(heap, (estimate.bytes, next(self._order), estimate))

    def at(self, site: Site) -> list[Estimate]:
        """Up to 32, the largest first."""
        return [estimate for _, _, estimate in sorted(self._heaps[site], reverse=True)]
