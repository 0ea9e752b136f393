"""Under `run`, tells the supervisor of an out-of-memory error that ends a script, a thread or a child process.

Memory may be exhausted when this code runs. So it imports what it needs beforehand, and only sends the evidence:
the supervisor works out the cause, logs it and records it.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType
from typing import Any

from ..monitor.channel import Channel
from ..monitor.live_errors import trace_of
from ..monitor.messages import UncaughtError, UncaughtShortage
from ..shortages import is_first_sighting, shortage_behind
from .core import current
from .patching import Patch
from .setup import setup_of

__all__ = ["send_shortage", "watch_for_uncaught_errors"]

_RESERVE_BYTES = 4 << 20  # room to format a traceback. Its pages are never touched, so they take no RAM


class _Reserve:
    """Memory that is held back until an error has to be sent."""

    held = b""


def watch_for_uncaught_errors() -> None:
    """Call once, as the interpreter starts. What Python prints, and the exit status, stay as they are."""
    current().state(_Reserve).held = bytes(_RESERVE_BYTES)
    previous = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        _send_from_main_thread(error)
        previous(kind, error, frames)

    sys.excepthook = excepthook
    # A script may replace that hook. Python keeps the error in `sys.last_value` whichever hook it calls.
    atexit.register(lambda: _send_from_main_thread(getattr(sys, "last_value", None)))
    current().patcher.install(_PATCHES)


def _send_from_main_thread(error: BaseException | None) -> None:
    if error is not None:
        current().state(_Reserve).held = b""
        for loop in current().loops.innermost():  # an open loop knows the step and the sample
            loop.explain(error)
        send_shortage(error)
        with suppress(MemoryError):
            Channel.shared().send(UncaughtError(os.getpid(), shortage_behind(error) is not None))


def send_shortage(error: BaseException | None, pid: int | None = None) -> None:
    """Send `error` if it is about memory. `pid` is the process that the failure counts for; by default this one."""
    with suppress(MemoryError):  # the script's own error must be the one that is shown
        current().state(_Reserve).held = b""
        if error is not None and (shortage := shortage_behind(error)) and is_first_sighting(error):
            Channel.shared().send(UncaughtShortage(pid or os.getpid(), shortage, trace_of(error), setup_of(current())))


def _make_thread_hook(stock: Callable[[], Callable[[threading.Thread], None]]) -> Callable[[threading.Thread], None]:
    """Each thread makes its own caller of `threading.excepthook`, so this works whichever hook a script sets."""
    call_excepthook = stock()

    def send_then_call(thread: threading.Thread) -> None:
        send_shortage(sys.exc_info()[1])
        call_excepthook(thread)

    return send_then_call


def _bootstrap_process(stock: Callable[..., int], process: Any, *args: Any, **kwargs: Any) -> int:
    """`multiprocessing` prints a child's error itself, and calls no hook."""
    run = process.run

    def run_and_send() -> None:
        try:
            run()
        except Exception as error:
            send_shortage(error)
            raise

    process.run = run_and_send
    return stock(process, *args, **kwargs)


_PATCHES = [
    Patch("threading", "_make_invoke_excepthook", "", _make_thread_hook, "post-mortems of threads"),
    Patch(
        "multiprocessing.process",
        "BaseProcess._bootstrap",
        "self ...",
        _bootstrap_process,
        "post-mortems of child processes",
    ),
]
