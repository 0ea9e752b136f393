"""Knows which watched loops are open, and in which thread."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from ..terms import SampleName
from .batches import Batch, Position
from .threads import ThreadValue, ThreadValues

if TYPE_CHECKING:
    from ..monitor.recorder import Recorder

__all__ = ["OpenLoop", "OpenLoops"]


class OpenLoop(Protocol):
    """What the code that runs inside a `Loop` may ask of it. `Loop` explains each member."""

    recorder: Recorder | None
    sample: SampleName | None
    thread: int
    group: object
    end_if_abandoned: Callable[[], None]

    def take_batch(self, batch: Batch, guess: Position | None = None) -> None: ...

    def pause(self) -> None: ...

    def explain(self, error: BaseException) -> None: ...

    def force_end(self, error: BaseException | None) -> None: ...


class OpenLoops:
    def __init__(self, threads: ThreadValues) -> None:
        self._all: list[OpenLoop] = []
        self._nested: ThreadValue[tuple[OpenLoop, ...]] = threads.new(tuple)
        """The loops around the calling code, outermost first. Some may have ended since."""

    def add(self, loop: OpenLoop) -> None:
        self._nested.set((*self._around_caller(), loop))
        self._all.append(loop)

    def remove(self, loop: OpenLoop) -> None:
        self._all.remove(loop)
        self._nested.set(tuple(self._around_caller()))

    def innermost(self) -> list[OpenLoop]:
        """The loop that the calling code runs in, if any. There are several if several callbacks watch one `fit`."""
        loops = self._around_caller()
        return loops if len(loops) < 2 else [loop for loop in loops if loop.group is loops[-1].group]

    def in_thread(self, thread: int) -> list[OpenLoop]:
        """The loops that this thread opened, outermost first."""
        return [loop for loop in list(self._all) if loop.thread == thread]

    def writing_to(self, recorder: object) -> list[OpenLoop]:
        return [loop for loop in list(self._all) if loop.recorder is recorder]

    def end_abandoned(self) -> None:
        """End the calling thread's loops that an exception has left open, so that a new loop does not join them."""
        for loop in reversed(self._around_caller()):
            loop.end_if_abandoned()

    def end_all(self, error: BaseException | None = None) -> None:
        self.end_abandoned()
        for loop in reversed(list(self._all)):
            loop.force_end(error)

    def _around_caller(self) -> list[OpenLoop]:
        return [loop for loop in self._nested.get() or () if loop in self._all]
