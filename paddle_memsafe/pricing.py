"""The records in which each trainer's `costs.py` gives its figures, and the arithmetic that turns them into bytes.

CPU figures are peaks of Paddle's allocator. Paddle itself has not run on a GPU here: a GPU figure is either measured on
a PyTorch port of the same operators, on an NVIDIA H200, or derived. docs/scan.md gives the methods.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from .sizes import MIB
from .terms import DeviceKind

__all__ = [
    "DENSE_TRUTH",
    "GPU_MARGIN",
    "GPU_WORKSPACE",
    "LINE_ATTENTION",
    "MANY_BOXES",
    "MaskHead",
    "NetworkCosts",
    "border_map_bytes",
    "derived_costs",
    "is_blown_up",
    "paste_bytes",
    "rle_bytes",
]


@dataclass(frozen=True)
class MaskHead:
    """A place where stock PaddleDetection holds instances x original pixels."""

    name: str
    frames: tuple[str, ...]
    """What shows in a traceback that passes through it."""
    cpu: int
    """Peak bytes per instance and original pixel, measured."""
    gpu: int
    """The same on a GPU."""
    output: int
    """Bytes per instance and pixel of the dense result."""
    gpu_measured: bool = False
    """Whether `gpu` was measured on a PyTorch port, and not only derived from the source."""
    known: bool = True

    def basis(self, device: str) -> str:
        return f"{_origin(device, self.gpu_measured)} for {self.name}"


def _origin(device: str, gpu_measured: bool) -> str:
    if device != DeviceKind.GPU:
        return "measured"
    return "measured through a PyTorch port" if gpu_measured else "derived"


def paste_bytes(head: MaskHead, device: str, instances: int, pixels: int, batch: int = 1) -> int:
    """Stock's peak for one image of a batch. The whole batch's result is held meanwhile; on a GPU, the last one's too."""
    held = head.output * (batch - 1 + (batch if device == DeviceKind.GPU else 0))
    return instances * pixels * ((head.gpu if device == DeviceKind.GPU else head.cpu) + held)


def rle_bytes(instances: int, width: int) -> int:
    """A generous figure for the paste to RLE: working memory, and a few characters per column and instance."""
    return (4 << 20) + 8 * instances * width


GPU_WORKSPACE = 150 * MIB
"""What a step takes on a GPU whatever the input, mostly cuDNN's workspace."""
GPU_MARGIN = 1.25
"""Added to what is measured on a GPU, for the workspace and the gaps between the allocator's blocks."""
_DERIVED_MARGIN = 2
"""Where both are known, a measured GPU figure is 1.3 to 2.2 times the derived one, since the allocator reserves more
than it hands out."""


@dataclass(frozen=True)
class NetworkCosts:
    """Peak bytes per input pixel of one evaluation step."""

    name: str
    cpu: int
    gpu: int
    """What the allocator reserves, which is what must fit on the card."""
    largest: int
    """The largest single activation, which is what a failed request shows."""
    banded: int
    """The least that the exact method needs: the maps that must exist whole, and room for a band."""
    known: bool = True
    gpu_measured: bool = False
    """Whether `gpu` was measured on a PyTorch port, and not only derived."""
    reads_lines: bool = False
    """Whether it is a recogniser, to which `LINE_ATTENTION` applies."""

    def per_pixel(self, device: str) -> int:
        return self.gpu if device == DeviceKind.GPU else self.cpu

    def peak(self, device: str, pixels: int) -> int:
        return _fixed_bytes(device) + pixels * self.per_pixel(device)

    def peak_in_bands(self, device: str, pixels: int) -> int:
        margin = GPU_MARGIN if device == DeviceKind.GPU else 1
        return min(self.peak(device, pixels), _fixed_bytes(device) + int(pixels * self.banded * margin))

    def pixels_within(self, device: str, budget: int) -> int:
        return max(0, budget - _fixed_bytes(device)) // self.per_pixel(device)

    def basis(self, device: str) -> str:
        return f"{self.per_pixel(device):,} bytes a pixel, {_origin(device, self.gpu_measured)} for {self.name}"


def _fixed_bytes(device: str) -> int:
    return GPU_WORKSPACE if device == DeviceKind.GPU else 0


def derived_costs(name: str, cpu: int, alive: int, largest: int) -> NetworkCosts:
    """`alive` is the most that is alive at any layer's end on a CPU, plus a quarter for cuDNN. Bands need no more."""
    return NetworkCosts(name, cpu, _DERIVED_MARGIN * alive, largest, banded=min(cpu, alive))


LINE_ATTENTION = 1.25
"""Bytes for each squared pixel of a text line's width: attention with 8 heads over every eighth column. Derived."""


def is_blown_up(source: Sequence[int], resized: Sequence[int]) -> bool:
    """Whether a rule for the short side has made a thin image enormous."""
    return math.prod(resized) > max(8_000_000, 8 * math.prod(source))


DENSE_TRUTH = 3
"""Bytes per instance and pixel while `Poly2Mask` stacks its masks, derived from the source."""


MANY_BOXES = 500
"""In one image. From here on, label assignment can be the largest part of a training step."""


def border_map_bytes(xs: Sequence[float], ys: Sequence[float], shrink_ratio: float = 0.4) -> int:
    """What stock `MakeBorderMap` takes for one polygon: it works over the padded polygon's whole bounding box."""
    points = [(max(-1e12, min(x, 1e12)), max(-1e12, min(y, 1e12))) for x, y in zip(xs, ys)]
    edges = list(zip(points, points[1:] + points[:1]))
    area = abs(sum(a[0] * b[1] - a[1] * b[0] for a, b in edges)) / 2
    padding = 2 * area * (1 - shrink_ratio**2) / (sum(math.dist(a, b) for a, b in edges) or 1)
    width, height = (max(side) - min(side) + padding + 1 for side in zip(*points))
    return int((4 * len(points) + 65) * width * height)
