"""Ends a record when its process leaves by `os._exit` or `exec`. Both skip all clean-up, and would look like a kill."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ..monitor.recorder import Recorder
from ..records.lines import End
from ..terms import RunState
from .patching import Patch, Patcher

__all__ = ["recording_sudden_exits"]


@contextmanager
def recording_sudden_exits(patcher: Patcher, recorder: Recorder) -> Iterator[None]:
    """Inside this block, those calls first write the `end` line of `recorder`."""
    # The other `os.exec*` functions call the last two.
    wrappers: dict[str, Callable[..., None]] = {"_exit": _exit, "execv": _exec, "execve": _exec}
    with ExitStack() as cleanup:
        for name, wrapper in wrappers.items():
            patch = Patch("os", name, "...", functools.partial(wrapper, recorder), "the end of the record")
            patcher.install_on(os, patch)
            cleanup.callback(patcher.remove, patch)
        yield


def _exit(recorder: Recorder, stock: Callable[[int], None], status: int) -> None:
    recorder.write_end(End(RunState.FAILED if status else RunState.FINISHED))
    stock(status)


def _exec(recorder: Recorder, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    recorder.write_end(End(RunState.FINISHED))
    try:
        stock(*args, **kwargs)
    except BaseException:  # no new program started, so the loop goes on
        recorder.write_resume()
        raise
