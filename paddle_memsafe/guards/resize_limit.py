"""Limits a detector's resize before it allocates. The rule for the short side can make a thin strip enormous."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..pricing import NetworkCosts, is_blown_up
from ..probes.budget import Allowance
from ..settings import Oversize
from ..terms import DeviceKind
from .measured_cost import Cost
from .tiles import capped_size

__all__ = ["ALWAYS_ALLOWED", "ResizeLimits"]

ALWAYS_ALLOWED = 4_000_000
"""Pixels. A resize to no more than this is never changed."""
_IN_A_LOADER = 64  # bytes a pixel: normalising, collating and queueing each hold float32 copies
_NORMALISING = 27  # bytes a pixel that stock cannot do without: the resized image and two float32 copies
# Bytes a pixel that no text detector can run in: about half of what the lightest takes.
_BELOW_ANY_DETECTOR = {DeviceKind.CPU: 128, DeviceKind.GPU: 64}


@dataclass(frozen=True)
class ResizeLimits:
    host: Allowance
    device: Allowance
    network: NetworkCosts
    """Its cost from a table. That sizes an image which must be limited, but never decides that one must be."""
    workers: int = 0
    """The processes that prepare images side by side."""
    cost: Cost | None = None
    """The network's own cost, where the network is at hand. It replaces the table's."""
    preparing: int = _IN_A_LOADER
    """Bytes of host memory that each pixel takes before the network runs."""

    def limited_size(self, source: tuple[int, int], size: tuple[int, int], mode: Oversize) -> tuple[int, int] | None:
        """The size to use for an image that the resize rule would take from `source` to `size`; None to keep that."""
        pixels = size[0] * size[1]
        if self._might_stock_finish(pixels) or (mode is Oversize.AUTO and self._might_bands_fit(pixels)):
            return None
        max_pixels = self._host_pixels
        # Enlarging that much adds nothing to read, so it is not worth the time, unless the exact result was asked for.
        if is_blown_up(source, size) and mode is not Oversize.BAND:
            if self.cost:
                fitting = self.cost.pixels_within(self.device.bytes)
            else:
                fitting = self.network.pixels_within(self.device.device, self.device.bytes)
            max_pixels = min(max_pixels, max(fitting, source[0] * source[1]))
        max_pixels = max(max_pixels, ALWAYS_ALLOWED)
        return capped_size(size, max_pixels) if pixels > max_pixels else None

    def can_keep(self, source: tuple[int, int], size: tuple[int, int]) -> bool:
        """Whether `size` would be kept if the exact result were asked for."""
        return self.limited_size(source, size, Oversize.BAND) is None

    def exceeded_by(self, size: tuple[int, int]) -> tuple[Allowance, int]:
        """The allowance that an input of this size does not fit in, and the bytes that it needs there."""
        pixels = size[0] * size[1]
        if pixels > self._host_pixels:
            return replace(self.host, bytes=self.host.per_worker(self.workers)), pixels * self.preparing
        return self.device, self.cost.of(pixels) if self.cost else self.network.peak(self.device.device, pixels)

    def _might_stock_finish(self, pixels: int) -> bool:
        """If it might, the image is left to the network's own guard."""
        if pixels * _NORMALISING > self.host.utmost:
            return False
        if self.cost and self.cost.is_measured:
            needed = self.cost.of(pixels)
            return self.device.is_worth_trying(needed, not self.cost.is_cautious) or needed <= self.device.utmost
        return pixels * _BELOW_ANY_DETECTOR[self.device.device] <= self.device.utmost

    def _might_bands_fit(self, pixels: int) -> bool:
        in_bands = self.network.peak_in_bands(self.device.device, pixels)
        return pixels <= self._host_pixels and in_bands <= self.device.bytes

    @property
    def _host_pixels(self) -> int:
        return self.host.per_worker(self.workers) // self.preparing
