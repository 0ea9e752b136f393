"""Under `run`, tells the supervisor of an out-of-memory error that ends a script, a thread or a child process.

Memory may be exhausted when this code runs. So it imports what it needs beforehand, and only sends the evidence:
the supervisor works out the cause, logs it and records it.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from types import TracebackType
from typing import Any

from ..diagnose.messages import first_sighting, shortage_behind
from ..monitor.board import Board
from . import patching, state
from .patching import Patch

__all__ = ["watch_for_uncaught_errors"]

_RESERVE_BYTES = 4 << 20  # room to format a traceback. Its pages are never touched, so they take no RAM
_TRACEBACK_CHARACTERS = 20_000

_reserve: list[bytes] = []


def watch_for_uncaught_errors() -> None:
    """Call once, as the interpreter starts. What Python prints, and the exit status, stay as they are."""
    _reserve.append(bytes(_RESERVE_BYTES))
    previous = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        _send_from_main_thread(error)
        previous(kind, error, frames)

    sys.excepthook = excepthook
    # A script may replace that hook. Python keeps the error in `sys.last_value` whichever hook it calls.
    atexit.register(lambda: _send_from_main_thread(getattr(sys, "last_value", None)))
    patching.install(_PATCHES)


def _send_from_main_thread(error: BaseException | None) -> None:
    if error is not None:
        _reserve.clear()
        for explain in state.on_uncaught_error:  # an open loop knows the step and the sample
            explain(error)
        _send(error)


def _send(error: BaseException | None, pid: int | None = None) -> None:
    """`pid` is the process that the failure counts for; by default this one."""
    _reserve.clear()
    with suppress(MemoryError):  # the script's own error must be the one that is shown
        if error is not None and (shortage := shortage_behind(error)) and first_sighting(error):
            frames = "".join(traceback.format_exception(type(error), error, error.__traceback__))
            Board.shared().post(
                "shortage", pid=pid or os.getpid(), shortage=asdict(shortage), frames=frames[-_TRACEBACK_CHARACTERS:]
            )


def _make_thread_hook(stock: Callable[[], Callable[[threading.Thread], None]]) -> Callable[[threading.Thread], None]:
    """Each thread makes its own caller of `threading.excepthook`, so this works whichever hook a script sets."""
    call_excepthook = stock()

    def send_then_call(thread: threading.Thread) -> None:
        _send(sys.exc_info()[1])
        call_excepthook(thread)

    return send_then_call


def _bootstrap_process(stock: Callable[..., int], process: Any, *args: Any, **kwargs: Any) -> int:
    """`multiprocessing` prints a child's error itself, and calls no hook."""
    run = process.run

    def run_and_send() -> None:
        try:
            run()
        except Exception as error:
            _send(error)
            raise

    process.run = run_and_send
    return stock(process, *args, **kwargs)


def _wrap_worker_error(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """A loader worker passes its error to the trainer, where Paddle fails to rebuild NumPy's and raises another."""
    _send(sys.exc_info()[1], pid=os.getppid())
    stock(*args, **kwargs)


_PATCHES = [
    Patch(
        "paddle.io.dataloader.worker",
        "_WorkerException.__init__",
        "self ...",
        _wrap_worker_error,
        "post-mortems of loader workers",
    ),
    Patch("threading", "_make_invoke_excepthook", "", _make_thread_hook, "post-mortems of threads"),
    Patch(
        "multiprocessing.process",
        "BaseProcess._bootstrap",
        "self ...",
        _bootstrap_process,
        "post-mortems of child processes",
    ),
]
