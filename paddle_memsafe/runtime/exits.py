"""Ends the open records when the process leaves by `os._exit` or `exec`. Both skip all clean-up, and look like a kill."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any

from ..monitor.recorder import Recorder
from ..records.lines import End
from ..terms import RunState
from .patching import Patch, Patcher

__all__ = ["SuddenExits"]


class SuddenExits:
    """Those functions are patched only while some recorder is running. Get this object with `Runtime.state`."""

    def __init__(self) -> None:
        self._recorders: list[Recorder] = []
        self._lock = threading.Lock()
        # The other `os.exec*` functions call the last two.
        wrappers: dict[str, Callable[..., None]] = {"_exit": self._exit, "execv": self._exec, "execve": self._exec}
        self._patches = [Patch("os", name, "...", wrapper, "the record's end") for name, wrapper in wrappers.items()]

    def add(self, patcher: Patcher, recorder: Recorder) -> None:
        with self._lock:
            for patch in () if self._recorders else self._patches:
                patcher.install_on(os, patch)
            if recorder not in self._recorders:
                self._recorders.append(recorder)

    def remove(self, patcher: Patcher, recorder: Recorder) -> None:
        with self._lock:
            self._recorders = [other for other in self._recorders if other is not recorder]
            for patch in () if self._recorders else self._patches:
                patcher.remove(patch)

    def _exit(self, stock: Callable[[int], None], status: int) -> None:
        for recorder in self._recorders:
            recorder.write_end(End(RunState.FAILED if status else RunState.FINISHED))
        stock(status)

    def _exec(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        for recorder in self._recorders:
            recorder.write_end(End(RunState.FINISHED))
        try:
            stock(*args, **kwargs)
        except BaseException:  # no new program started, so the loops go on
            for recorder in self._recorders:
                recorder.write_resume()
            raise
