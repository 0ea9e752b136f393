"""Values that belong to one thread, and that a new thread takes from the thread that starts it.

Two threads that each open a `watch` block must not see each other's settings. But the thread that a data loader
starts inside such a block must. Python's context variables give the first and not the second.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

__all__ = ["ThreadValue", "ThreadValues"]

_Value = TypeVar("_Value")


class ThreadValue(Generic[_Value]):
    """None until it is set."""

    def __init__(self) -> None:
        self._own: ContextVar[_Value | None] = ContextVar("memsafe")
        self._inherited: weakref.WeakKeyDictionary[threading.Thread, _Value | None] = weakref.WeakKeyDictionary()

    def get(self) -> _Value | None:
        try:
            return self._own.get()
        except LookupError:
            return self._inherited.get(threading.current_thread())

    def set(self, value: _Value | None) -> None:
        self._own.set(value)

    @contextmanager
    def set_to(self, value: _Value) -> Iterator[None]:
        """`set`, for the length of a block."""
        before = self.get()
        self.set(value)
        try:
            yield
        finally:
            self.set(before)

    def pass_to(self, thread: threading.Thread) -> None:
        self._inherited[thread] = self.get()


class ThreadValues:
    """All such values of one runtime."""

    def __init__(self) -> None:
        self._values: list[ThreadValue[Any]] = []

    def new(self, kind: type[_Value]) -> ThreadValue[_Value]:
        """A new value. `kind` only tells the type checker what it holds."""
        value: ThreadValue[_Value] = ThreadValue()
        self._values.append(value)
        return value

    def pass_to(self, thread: threading.Thread) -> None:
        """Give the calling thread's values to a thread that has not started yet."""
        for value in self._values:
            value.pass_to(thread)
