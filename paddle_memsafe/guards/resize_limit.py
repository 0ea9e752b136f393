"""Limits a detector's resize before it allocates. The rule for the short side can make a thin strip enormous."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..costs import Network, is_blown_up
from ..probes.budget import Allowance
from ..settings import Oversize
from .tiles import capped_size

__all__ = ["ALWAYS_ALLOWED", "ResizeLimits"]

ALWAYS_ALLOWED = 4_000_000
"""Pixels. A resize to no more than this is never changed."""
_PREPARING = 64  # bytes a pixel: normalising, collating and queueing each hold float32 copies


@dataclass(frozen=True)
class ResizeLimits:
    host: Allowance
    device: Allowance
    network: Network
    workers: int = 0
    """The processes that prepare images side by side."""

    def limited_size(self, source: tuple[int, int], size: tuple[int, int], mode: Oversize) -> tuple[int, int] | None:
        """The size to use for an image that the resize rule would take from `source` to `size`; None to keep that."""
        max_pixels = self._host_pixels
        # Enlarging that much adds nothing to read, so it is not worth the time, unless the exact result was asked for.
        if is_blown_up(source, size) and mode is not Oversize.BAND:
            fitting = self.network.pixels_within(self.device.device, self.device.bytes)
            max_pixels = min(max_pixels, max(fitting, source[0] * source[1]))
        max_pixels = max(max_pixels, ALWAYS_ALLOWED)
        return capped_size(size, max_pixels) if size[0] * size[1] > max_pixels else None

    def exceeded_by(self, size: tuple[int, int]) -> tuple[Allowance, int]:
        """The allowance that an input of this size does not fit in, and the bytes that it needs there."""
        pixels = size[0] * size[1]
        if pixels > self._host_pixels:
            return replace(self.host, bytes=self.host.per_worker(self.workers)), pixels * _PREPARING
        return self.device, self.network.peak(self.device.device, pixels)

    @property
    def _host_pixels(self) -> int:
        return self.host.per_worker(self.workers) // _PREPARING
