"""Gives back what a service's calls have left behind on each device: tensors, freed heap and a card's cache."""

from __future__ import annotations

import math
import time
import weakref
from typing import Protocol

from ....probes.allocator import Allocator
from ....probes.heap import trim_heap
from ....probes.process import OwnMemory
from ....sizes import MIB
from ....terms import Series

__all__ = ["CardIdleMemory", "HostIdleMemory", "IdleMemory"]

_WORTH_RETURNING = 96 * MIB  # less than this is not worth the time that the next call needs to get it again
_SECONDS_BETWEEN_RETURNS = 30


class _KeepsTensors(Protocol):
    def clear_tensors(self) -> None: ...


_Predictors = weakref.WeakKeyDictionary[_KeepsTensors, None]


class HostIdleMemory:
    """The tensors of the predictors that are on no card that Paddle counts, and the freed heap."""

    def __init__(self) -> None:
        self.predictors: _Predictors = weakref.WeakKeyDictionary()
        self._own = OwnMemory()
        self._level = 0
        """What was held after the last return."""

    def return_if_large(self) -> None:
        if self._own.rss() - self._level > _WORTH_RETURNING:
            self.return_all()
        self._level = min(self._level, self._own.rss())

    def return_all(self) -> None:
        _clear_tensors(self.predictors)
        trim_heap()
        self._level = self._own.rss()


class CardIdleMemory:
    """The tensors of the predictors on one card, and Paddle's cache there."""

    def __init__(self, allocator: Allocator) -> None:
        self.predictors: _Predictors = weakref.WeakKeyDictionary()
        self._allocator = allocator
        self._level = 0
        """What was reserved after the last return."""
        self._last_return = -math.inf

    def return_if_large(self) -> None:
        """An ordinary page is large by this measure, and freeing stalls the card. So a busy service seldom does it."""
        is_due = time.monotonic() - self._last_return >= _SECONDS_BETWEEN_RETURNS
        if is_due and self._reserved() - self._level > _WORTH_RETURNING:
            self._last_return = time.monotonic()
            self.return_all()
        self._level = min(self._level, self._reserved())

    def return_all(self) -> None:
        _clear_tensors(self.predictors)
        self._allocator.release_cache()
        self._level = self._reserved()

    def _reserved(self) -> int:
        return self._allocator.sizes().get(Series.GPU_RESERVED, 0)


class IdleMemory:
    """The idle memory of all devices. Get this object with `Runtime.state`."""

    def __init__(self) -> None:
        self.host = HostIdleMemory()
        self._cards: dict[str, CardIdleMemory] = {}

    def on(self, allocator: Allocator) -> HostIdleMemory | CardIdleMemory:
        if allocator.gpu is None:
            return self.host
        return self._cards.setdefault(allocator.device_name, CardIdleMemory(allocator))


def _clear_tensors(predictors: _Predictors) -> None:
    for reference in predictors.keyrefs():  # a copy, since another thread may be adding one
        if predictor := reference():
            predictor.clear_tensors()
