"""Reduces each channel of a map to one number, a band at a time."""

from __future__ import annotations

import numpy as np

from .operators import Reduction
from .planning import BandsDoNotFit

__all__ = ["Reducer"]


class Reducer:
    def __init__(self, kind: Reduction) -> None:
        self._kind = kind
        self._so_far: np.ndarray | None = None
        self._count = 0

    def add(self, band: np.ndarray) -> None:
        values = band.reshape(*band.shape[:2], -1)
        self._count += values.shape[2]
        earlier = [] if self._so_far is None else [self._so_far]
        if self._kind is Reduction.MEAN_IN_ORDER:
            running = np.concatenate([*earlier, values], axis=2)
            self._so_far = np.add.accumulate(running, axis=2, out=running)[..., -1:].copy()
        elif self._kind in (Reduction.SUM, Reduction.MEAN):
            self._so_far = sum(earlier, values.sum(axis=2, dtype=np.float64, keepdims=True))
        else:
            extreme = np.max if self._kind is Reduction.MAX else np.min
            self._so_far = extreme([*earlier, extreme(values, axis=2, keepdims=True)], axis=0)

    def result(self) -> np.ndarray:
        """`[batch, channels, 1, 1]`."""
        assert self._so_far is not None
        result = self._so_far[..., None]
        if self._kind in (Reduction.MAX, Reduction.MIN) and np.isnan(result).any():
            raise BandsDoNotFit  # what a framework's maximum makes of NaN depends on where in the map it stands
        is_mean = self._kind in (Reduction.MEAN, Reduction.MEAN_IN_ORDER)
        return result / result.dtype.type(self._count) if is_mean else result
