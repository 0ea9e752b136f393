"""Makes threads take turns on a model. Paddle's predictor keeps its inputs and outputs in itself."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from ....runtime import current

__all__ = ["in_turn", "turn_on"]

_Result = TypeVar("_Result")


class _Locks:
    def __init__(self) -> None:
        self.by_model: weakref.WeakKeyDictionary[object, threading.RLock] = weakref.WeakKeyDictionary()


def turn_on(model: object) -> AbstractContextManager[bool]:
    """This model's lock. Take it before the `BudgetGate`, never inside it."""
    return current().state(_Locks).by_model.setdefault(model, threading.RLock())


def in_turn(stock: Callable[..., _Result], model: object, /, *args: Any, **kwargs: Any) -> _Result:
    """A patch's wrapper for a method that runs a model."""
    with turn_on(model):
        return stock(model, *args, **kwargs)
