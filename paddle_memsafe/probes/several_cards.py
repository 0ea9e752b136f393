"""The readings of a process that uses several cards, added up."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from ..terms import Series, Sizes
from .allocator import Allocator
from .nvml import NvmlDevice
from .readings import CardReading

__all__ = ["AllocatorGroup", "NvmlGroup"]


class AllocatorGroup:
    """Has the readings of `Allocator`."""

    def __init__(self, allocators: Sequence[Allocator]) -> None:
        self._allocators = allocators

    def sizes(self) -> Sizes:
        each = [allocator.sizes() for allocator in self._allocators]
        totals = {series: sum(sizes[series] for sizes in each) for series in (Series.GPU, Series.GPU_RESERVED)}
        return {**each[0], **totals}

    def peaks(self) -> Sizes:
        """The cards had their peaks at different times, so those say nothing of the total."""
        return {**self._allocators[0].peaks(), Series.GPU: 0}


class NvmlGroup:
    """Has the reading of `NvmlDevice`."""

    def __init__(self, cards: Mapping[int, NvmlDevice]) -> None:
        self.cards = cards
        self.latest: dict[int, CardReading] = {}
        """By ordinal, the readings that were last added up."""

    def read(self, pids: Collection[int] = ()) -> CardReading | None:
        self.latest = {ordinal: reading for ordinal, card in self.cards.items() if (reading := card.read(pids))}
        readings = self.latest.values()
        if not readings:
            return None
        others = [reading.others for reading in readings]
        return CardReading(
            used=sum(reading.used for reading in readings),
            free=sum(reading.free for reading in readings),
            total=sum(reading.total for reading in readings),
            others=None if None in others else sum(filter(None, others)),
        )
