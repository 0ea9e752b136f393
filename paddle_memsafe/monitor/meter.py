"""This process's memory at the edges of steps, and its peak between them."""

from __future__ import annotations

from ..probes.allocator import Allocator
from ..probes.process import OwnMemory, peak_rss
from .gauges import Gauges

__all__ = ["StepMeter"]

_ALLOCATOR = "Paddle allocator"
_PEAK_KEYS = {key: f"{key}_peak" for key in ("rss", "cpu", "gpu")}


class StepMeter:
    """`lap` runs at every step with cold caches, where each call and dictionary shows. So it is kept flat."""

    def __init__(self, gauges: Gauges) -> None:
        self._gauges = gauges
        self._own = OwnMemory()
        self.allocator: Allocator | None = gauges.ask(_ALLOCATOR, Allocator.find, None)
        self.floor: dict[str, int] = {}
        """The sizes at the last lap."""
        self._polled: dict[str, int] = {}
        self._highest: dict[str, int] = {}
        self.lap()

    def read(self) -> dict[str, int]:
        """The sizes now."""
        now = {"rss": self._own.rss()}
        if self.allocator:
            now |= self._gauges.ask(_ALLOCATOR, self.allocator.sizes, {})
        return now

    def poll(self) -> dict[str, int]:
        """Called from the sampling thread."""
        now, polled = self.read(), self._polled
        for key, size in now.items():
            if size > polled.get(key, 0):
                polled[key] = size
        return now

    def lap(self) -> tuple[dict[str, int], dict[str, int]]:
        """The sizes for a record line, and how far each peak rose above the floors on either side of it.

        A peak is exact if it is the highest yet. A lower one is as `poll` saw it.
        """
        polled, self._polled = self._polled, {}
        before, previous = self.floor, self._highest
        now = self.floor = self.read()
        highest = self._highest = {"rss": peak_rss()}
        if self.allocator:
            highest |= self._gauges.ask(_ALLOCATOR, self.allocator.peaks, {})
        sizes, excess = now.copy(), {}
        for key, top in highest.items():
            floor = max(before.get(key, 0), now.get(key, 0))
            sizes[_PEAK_KEYS[key]] = peak = max(floor, top if top > previous.get(key, top) else polled.get(key, 0))
            excess[key] = peak - floor
        return sizes, excess
