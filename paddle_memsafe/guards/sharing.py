"""Lets the threads of a process share the budget of each device."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

from ..terms import DeviceKind

__all__ = ["BudgetGate", "Gate"]


class Gate(Protocol):
    """What a guard needs of a `BudgetGate`. A service's gate also waits for other processes."""

    @property
    def is_held_by_this_thread(self) -> bool: ...

    @property
    def has_queue(self) -> bool: ...

    def shared(self, needed: int, budget: int) -> AbstractContextManager[None]: ...

    def alone(self) -> AbstractContextManager[None]: ...


class BudgetGate:
    """Calls run side by side while their estimates fit the budget together. The others wait, in order of arrival.

    A wait that lasts until `time.monotonic()` passes a `deadline` raises TimeoutError.
    A new gate is the host's. Each card has its own, from `for_device`.
    """

    def __init__(self) -> None:
        self._by_device: dict[str, BudgetGate] = {DeviceKind.CPU: self}
        self._start_afresh()

    def for_device(self, name: str) -> BudgetGate:
        """The gate of a device such as `cpu` or `gpu:1`. Calls on different devices do not wait for each other."""
        gate = BudgetGate()
        gate._by_device = self._by_device
        return self._by_device.setdefault(name, gate)

    @property
    def is_held_by_this_thread(self) -> bool:
        """Whether the calling thread is inside `shared` or `alone`, on any device.

        It must not enter a gate again: two threads that each held one and wanted the other would wait for ever.
        """
        pid, caller = os.getpid(), threading.get_ident()
        return any(gate._pid == pid and caller in gate._running for gate in list(self._by_device.values()))

    @property
    def has_queue(self) -> bool:
        """Whether a call is waiting for its turn."""
        return bool(self._waiting)

    @contextmanager
    def shared(self, needed: int, budget: int, deadline: float | None = None) -> Iterator[None]:
        """Wait until `needed` bytes fit in `budget` beside the running calls, or until none is running."""
        with self._turn(min(1.0, needed / max(1, budget)), deadline):
            yield

    @contextmanager
    def alone(self, deadline: float | None = None) -> Iterator[None]:
        """Wait until no call is running, and keep the others waiting."""
        with self._turn(float("inf"), deadline):
            yield

    @contextmanager
    def _turn(self, share: float, deadline: float | None) -> Iterator[None]:
        if self._pid != os.getpid():  # a forked child has none of its parent's other threads
            self._start_afresh()
        caller = threading.get_ident()

        def is_due() -> bool:
            fits = not self._running or sum(self._running.values()) + share <= 1
            return self._waiting[0] == caller and fits

        with self._changed:
            self._waiting.append(caller)
            try:
                if not self._changed.wait_for(is_due, None if deadline is None else deadline - time.monotonic()):
                    raise TimeoutError
                self._running[caller] = share
            finally:
                self._waiting.remove(caller)
                self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._running.pop(caller, None)
                self._changed.notify_all()

    def _start_afresh(self) -> None:
        self._pid = os.getpid()
        self._changed = threading.Condition()
        self._waiting: list[int] = []
        self._running: dict[int, float] = {}
        """By thread, its share of the budget."""
