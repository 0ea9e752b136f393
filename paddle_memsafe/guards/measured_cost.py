"""Finds what a network's forward pass costs, by running it on small blank inputs."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Union

__all__ = ["Cost", "Measure", "Probe", "fit_cost"]

_PROBE_SIDES = (128, 256, 384, 512, 768, 1024)
_FURTHER_SIDES = (1536, 2048, 3072, 4096, 6144, 8192)
_SLOPES_AGREE = 1.1
_MAPS_OF_ATTENTION = 3  # its products, their scaled copy and their softmax


class Probe(NamedTuple):
    peak: int
    attention: int = 0
    """The largest result of a softmax, where that can be seen."""


Measure = Callable[[int], Union[Probe, int, None]]
"""Gives the peak bytes for a blank square input of this side, or None if it cannot."""


@dataclass(frozen=True)
class Cost:
    """Peak bytes as a straight line in the number of input pixels, until attention takes more than that."""

    per_pixel: float
    fixed: int = 0
    is_cautious: bool = False
    """Whether too few probes fitted, so that the true cost may be much lower."""
    is_measured: bool = True
    """False for a figure from a table, which stands in for a network that cannot be measured."""
    per_squared_pixel: float = 0

    def of(self, pixels: int) -> int:
        return self.fixed + int(max(self.per_pixel, self.per_squared_pixel * pixels) * pixels)

    def pixels_within(self, budget: int) -> int:
        room = max(0, budget - self.fixed)
        for_attention = math.sqrt(room / self.per_squared_pixel) if self.per_squared_pixel else math.inf
        return int(min(room / self.per_pixel, for_attention))


def fit_cost(measure: Measure, budget: int, in_doubt: int = 0) -> Cost | None:
    """No probe should exceed `budget`. The arguments are those of `_fit_line`.

    Attention is too small to set the peak of a probe, and yet can be most of a large input's. It shows by growing faster
    than the pixels.
    """
    attention: dict[int, int] = {}

    def peak(side: int) -> int | None:
        probe = measure(side)
        if not isinstance(probe, Probe):
            return probe
        attention[side * side] = probe.attention
        return probe.peak

    line = _fit_line(peak, budget, in_doubt)
    if line and len(attention) > 1:
        (fewer, smaller), (pixels, larger) = list(attention.items())[-2:]
        if larger > smaller * (pixels / fewer) ** 1.5:
            return replace(line, per_squared_pixel=_MAPS_OF_ATTENTION * larger / pixels**2)
    return line


def _fit_line(measure: Callable[[int], int | None], budget: int, in_doubt: int) -> Cost | None:
    """On a GPU, a workspace of about 150 MB sets the peak of a small input, and hides the slope. So the probes grow until
    two slopes in a row agree and most of the peak depends on the size. If they must stop before that, the largest
    probe's bytes per pixel are used, which errs on the high side. Returns None if nothing could be measured.

    `in_doubt` is the pixels of an input that must not be misjudged. The probes grow further while the cautious figure
    says that this input does not fit.
    """
    cautious, last_slope, last_probe = None, 0.0, None
    for side in (*_PROBE_SIDES, *_FURTHER_SIDES):
        pixels = side * side
        if cautious and side in _FURTHER_SIDES and cautious.of(in_doubt) <= budget:
            break
        peak = None if cautious and cautious.of(pixels) > budget else measure(side)
        if not peak:
            break
        cautious = Cost(peak / pixels, is_cautious=True)
        if last_probe:
            slope = (peak - last_probe[1]) / (pixels - last_probe[0])
            steepest = max(slope, last_slope)
            if steepest <= _SLOPES_AGREE * min(slope, last_slope) and steepest * pixels >= peak / 2:
                return Cost(steepest, max(0, int(peak - steepest * pixels)))
            last_slope = slope
        last_probe = pixels, peak
    return cautious
