"""Where a service's calls wait for memory: first among the threads of their process, then among all processes."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from ....errors import BudgetError
from ....guards.ledger import Ledger
from ....guards.sharing import BudgetGate
from ....probes.budget import MemorySource, allowance
from ....probes.host import HostMemory
from ....probes.readings import MemoryLimit
from ....runtime import current, settings
from ....runtime.service import service
from ....settings import Budget
from ....sizes import format_bytes
from ....terms import DeviceKind, Refusal
from .turns import has_a_turn

__all__ = [
    "ServiceGate",
    "SharedMemory",
    "busy_if_others_are_the_cause",
    "hold_input",
    "host_ledger",
    "room_for_an_input",
]


class _Host:
    def __init__(self) -> None:
        memory = HostMemory()
        self.ledger = Ledger(memory.shared_name(), lambda: memory.shared_limit().free, is_host=True)


def host_ledger() -> Ledger:
    return current().state(_Host).ledger


class SharedMemory:
    """A `MemorySource` in which what other calls have been promised is not free."""

    def __init__(self, source: MemorySource, ledger: Ledger) -> None:
        self._source, self._ledger = source, ledger

    @property
    def device(self) -> DeviceKind:
        return self._source.device

    def limit(self) -> MemoryLimit:
        limit = self._source.limit()
        if limit.kind.is_per_process:
            return limit
        return replace(limit, free=max(0, limit.free - self._ledger.promised_to_others()))

    def release_cache(self) -> None:
        self._source.release_cache()


class ServiceGate:
    """The `Gate` of a deployed model. `threads` is the process's own gate for that device."""

    def __init__(self, threads: BudgetGate, ledger: Ledger, memory: MemorySource) -> None:
        self._threads, self._ledger, self._memory = threads, ledger, memory

    @property
    def is_held_by_this_thread(self) -> bool:
        return self._threads.is_held_by_this_thread

    @property
    def has_queue(self) -> bool:
        return self._threads.has_queue or self._ledger.others_wait()

    @contextmanager
    def shared(self, needed: int, budget: int) -> Iterator[None]:
        with ExitStack() as turns:
            with _queueing(self._memory, needed) as deadline:
                turns.enter_context(self._threads.shared(needed, budget, deadline))
                turns.enter_context(self._ledger.claim(True, needed, deadline))
            yield

    @contextmanager
    def alone(self) -> Iterator[None]:
        """A process with a budget or a limit of its own cannot take more than that, so others need not stop for it."""
        allowed = allowance(self._memory, settings().budget)
        own_limit = allowed.limit.free if allowed.limit.kind.is_per_process else None
        size = own_limit if allowed.is_automatic else allowed.bytes
        with ExitStack() as turns:
            with _queueing(self._memory, size) as deadline:
                turns.enter_context(self._threads.alone(deadline))
                turns.enter_context(self._ledger.claim(True, size, deadline))
            try:
                with busy_if_others_are_the_cause():
                    yield
            finally:
                if self._ledger.others_wait():  # they cannot use what this process keeps for its next call
                    self._memory.release_cache()


class _Input(threading.local):
    claim: ExitStack | None = None


def room_for_an_input() -> int:
    """The most host memory that this call could have, once the calls that are running have ended."""
    taken_before = host_ledger().taken_by_others()  # a call may end while the limit is being read
    allowed = allowance(HostMemory(), settings().budget)
    if not allowed.is_automatic or allowed.limit.kind.is_per_process:
        return allowed.utmost
    return allowed.utmost + max(taken_before, host_ledger().taken_by_others())


@contextmanager
def busy_if_others_are_the_cause() -> Iterator[None]:
    """A step cannot wait for the inputs of other calls. If it would fit without them, its refusal becomes `BUSY`."""
    others_ran = host_ledger().others_run()
    try:
        yield
    except BudgetError as error:
        is_shared = error.device == DeviceKind.CPU and settings().budget == Budget()
        if not is_shared or error.refusal is Refusal.BUSY or not (others_ran or host_ledger().others_run()):
            raise
        needed = error.needed or 0
        if HostMemory().limit().kind.is_per_process or not (error.budget or 0) < needed <= room_for_an_input():
            raise
        message = (
            f"{service().sample or 'A call'} needs an estimated {format_bytes(needed)}, "
            "and other calls are using part of that memory. Try again later"
        )
        raise BudgetError(
            message, device=error.device, needed=needed, budget=error.budget, refusal=Refusal.BUSY
        ) from error


def hold_input(size: int) -> None:
    """Wait until `size` more bytes of host memory are this call's, until it ends. Call it inside `service().call()`.

    A call that asks again queues again, and what it has taken so far is in use.
    A thread that holds a model's lock or a gate claims nothing: the calls that it would wait for may be waiting for it.
    """
    held = current().state(_Input)
    if has_a_turn() or current().state(BudgetGate).is_held_by_this_thread:
        return
    with service().call() as call:
        if settings().is_on("monitor") and not current().loops.innermost():
            service().recording.open()  # so that a worker that is killed before its first step is reported too
        _let_go(held)
        claim = ExitStack()
        with _queueing(HostMemory(), size) as deadline:
            claim.enter_context(host_ledger().claim(False, size, deadline))
        held.claim = claim
        call.releases[held] = lambda: _let_go(held)


def _let_go(held: _Input) -> None:
    claim, held.claim = held.claim, None
    if claim:
        claim.close()


@contextmanager
def _queueing(memory: MemorySource, needed: int | None) -> Iterator[float | None]:
    """Gives the deadline that is left of `wait`, and counts the time in the block towards the open call."""
    call, wait, began = service().open_call, settings().wait, time.monotonic()
    try:
        yield None if wait is None else began + wait - (call.waited if call else 0)
    except TimeoutError:
        allowed = allowance(memory, settings().budget)
        wanted = "the memory that it needs" if needed is None else format_bytes(needed)
        message = (
            f"{service().sample or 'A call'} has waited {wait:g} s for {wanted}, which other calls are using. "
            "Try again later, or raise memsafe.wait"
        )
        raise allowed.exceeded(message, allowed.bytes if needed is None else needed, Refusal.BUSY) from None
    finally:
        if call:
            call.waited += time.monotonic() - began
