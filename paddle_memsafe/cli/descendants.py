"""Finds and ends the processes that a script leaves behind, and no others."""

from __future__ import annotations

import ctypes
import os
import signal
import sys
from contextlib import suppress

import psutil

__all__ = ["Descendants", "die_with_parent"]

_MARK_VARIABLE = "PADDLE_MEMSAFE_RUN_ID"
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SECONDS_TO_EXIT = 2


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def die_with_parent() -> None:
    """Have Linux kill the calling process when its parent ends."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


class Descendants:
    """The processes of a script. Make this object before the script starts, and start it with `environment`.

    On Linux this process adopts orphans, so that none is lost from sight. It may also have children that it never
    started: a shell leaves them behind with `> >(gzip)` or `helper & exec ...`. Their orphans are adopted too. In
    that case a process counts as the script's only if its ancestry, its group or its environment shows that it is.
    """

    def __init__(self) -> None:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        self.environment = {_MARK_VARIABLE: os.urandom(8).hex()}
        self._has_inherited_children = bool(psutil.Process().children())
        self._seen: set[psutil.Process] = set()

    def remember(self, script_pid: int) -> None:
        """Note the script's present descendants, where they could not be recognised once they are orphans."""
        if self._has_inherited_children or sys.platform != "linux":
            with suppress(psutil.Error):
                living = {process for process in self._seen if process.is_running()}
                self._seen = living | set(psutil.Process(script_pid).children(recursive=True))

    def end(self, script_pid: int) -> None:
        """Ask them to end, then kill those that do not."""
        found = set(self._seen)
        for child in psutil.Process().children():
            with suppress(psutil.Error, OSError):
                if self._is_from_script(child, script_pid):
                    found.update([child, *child.children(recursive=True)])
        left = list(found)
        for stop in (psutil.Process.terminate, psutil.Process.kill):
            for process in left:
                with suppress(psutil.Error):
                    stop(process)
            _, left = psutil.wait_procs(left, timeout=_SECONDS_TO_EXIT)

    def _is_from_script(self, child: psutil.Process, script_pid: int) -> bool:
        if not self._has_inherited_children or child in self._seen:
            return True
        if os.name == "posix" and os.getpgid(child.pid) == script_pid:
            return True
        return bool(child.environ().get(_MARK_VARIABLE) == self.environment[_MARK_VARIABLE])
