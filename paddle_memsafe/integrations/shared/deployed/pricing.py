"""Finds what the calls of one exported model cost, in the pixels that an `OversizeGuard` counts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Optional

import numpy as np

from ....guards.measured_cost import Cost, Measure
from ....pricing import NetworkCosts
from ....probes.budget import Allowance
from ....trainers.ppocr.costs import SERVER_DETECTOR
from .exported import Outline

__all__ = ["Pricing"]

_Peak = Callable[[Sequence[np.ndarray]], Optional[int]]
_LEAST_PIXELS = 128 * 128  # a smaller sample, or one that is no image, is priced as so many


class Pricing:
    """A model that takes images of any size is measured on small blank ones.

    Any other is measured on one real sample, once its program shows that one fits. `outline` reads that program.
    """

    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._takes_any_size: bool | None = None
        self._assumed: NetworkCosts | None = None
        self._is_known = False
        self._largest_probe = 0

    def expect_any_size(self) -> None:
        """For a model whose kind is known. Its program then need not be read."""
        if self._takes_any_size is None:
            self._takes_any_size = self._is_known = True
            self._assumed = SERVER_DETECTOR

    @property
    def takes_any_size(self) -> bool:
        if self._takes_any_size is None:
            self._takes_any_size = self._outline.takes_any_size
        return self._takes_any_size

    def priced_pixels(self, pixels: int, cost: Cost | None) -> int:
        """For one sample. Unless a `cost` tells the fixed part from the rest, none is cheaper than the one measured."""
        is_line = self.takes_any_size and not (cost and cost.is_cautious)
        return max(pixels, _LEAST_PIXELS, 0 if is_line else self._largest_probe)

    def assumed(self, sample: Sequence[np.ndarray], pixels: int) -> NetworkCosts:
        """What stands in until the model has been measured."""
        if self._assumed is None:
            peak = None if self.takes_any_size else self._outline.estimated_peak([each.shape for each in sample])
            per_pixel = math.ceil(peak / pixels) if peak else 0
            self._assumed = replace(SERVER_DETECTOR, cpu=per_pixel, gpu=per_pixel) if peak else SERVER_DETECTOR
        return self._assumed

    def measure(
        self, peak_of: _Peak, sample: Sequence[np.ndarray], pixels: int, allowed: Callable[[], Allowance]
    ) -> Measure:
        """For the call that `sample`, priced as `pixels`, comes from. `peak_of` runs the model on some inputs."""
        of_sample: list[int | None] = []

        def measure(side: int) -> int | None:
            if self.takes_any_size:
                blank = [np.zeros((1, sample[0].shape[1], side, side), np.float32)]
                # Some models take much for the smallest image. Later probes are judged by the earlier ones.
                if not (self._is_known or self._largest_probe or self._is_safe_to_run(blank, side * side, allowed())):
                    return None
                peak = peak_of(blank)
                if peak or self._largest_probe:
                    self._largest_probe = max(self._largest_probe, side * side if peak else 0)
                    return peak
                self._takes_any_size = False
            if not of_sample:
                of_sample.append(peak_of(sample) if self._is_safe_to_run(sample, pixels, allowed()) else None)
                self._largest_probe = pixels if of_sample[0] else self._largest_probe
            return of_sample[0] and math.ceil(of_sample[0] * side * side / pixels)

        return measure

    def _is_safe_to_run(self, sample: Sequence[np.ndarray], pixels: int, allowed: Allowance) -> bool:
        if allowed.can_just_try:
            return True
        peak = self._outline.estimated_peak([each.shape for each in sample])
        return (peak or SERVER_DETECTOR.per_pixel(allowed.device) * pixels) <= min(allowed.utmost, allowed.limit.free)
