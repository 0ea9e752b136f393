"""Makes threads take turns on a model. Paddle's predictor keeps its inputs and outputs in itself."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from ....runtime import current

__all__ = ["has_a_turn", "in_turn", "lock_of", "turn_on"]

_Result = TypeVar("_Result")


class _Locks:
    def __init__(self) -> None:
        self.by_model: weakref.WeakKeyDictionary[object, dict[int, threading.RLock]] = weakref.WeakKeyDictionary()


class _Turns(threading.local):
    count = 0


def lock_of(model: object) -> threading.RLock:
    """A forked process gets a new lock, since the thread that held the old one is not there to release it."""
    by_pid = current().state(_Locks).by_model.setdefault(model, {})
    return by_pid.setdefault(os.getpid(), threading.RLock())


@contextmanager
def turn_on(model: object) -> Iterator[None]:
    """Holds this model's lock. Take it before the `BudgetGate`, never inside it."""
    turns = current().state(_Turns)
    with lock_of(model):
        turns.count += 1
        try:
            yield
        finally:
            turns.count -= 1


def has_a_turn() -> bool:
    """Whether the calling thread is inside `turn_on`."""
    return current().state(_Turns).count > 0


def in_turn(stock: Callable[..., _Result], model: object, /, *args: Any, **kwargs: Any) -> _Result:
    """A patch's wrapper for a method that runs a model."""
    with turn_on(model):
        return stock(model, *args, **kwargs)
