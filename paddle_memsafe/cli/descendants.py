"""Ends the workers that a killed script leaves behind. Any other process that it started lives on, as under Python."""

from __future__ import annotations

import ctypes
import os
import signal
import sys
import tempfile
from contextlib import suppress

import psutil

from ..runtime.daemons import LIST_VARIABLE, read_daemons

__all__ = ["OrphanedWorkers", "die_with_parent"]

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SECONDS_TO_EXIT = 2
_CLOCK_SLACK = 3  # seconds. The system gives a process's creation time only roughly


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def die_with_parent() -> None:
    """Have Linux kill the calling process when its parent ends."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


class OrphanedWorkers:
    """Make this object before the script starts, and start the script with `environment`.

    On Linux this process adopts orphans, so that it can collect those that it ends. A container may have no other
    process that would.
    """

    def __init__(self) -> None:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        self._list = ""
        with suppress(OSError):
            descriptor, self._list = tempfile.mkstemp(prefix="memsafe-")
            os.close(descriptor)
        self.environment = {LIST_VARIABLE: self._list}

    def end(self) -> None:
        """Ask each worker whose parent has gone to end, then kill those that do not."""
        left = [
            process
            for daemon in read_daemons(self._list)
            if (process := _living(daemon.pid, daemon.listed_at)) and not _living(daemon.parent, daemon.listed_at)
        ]
        with suppress(OSError):
            os.remove(self._list)
        for stop in (psutil.Process.terminate, psutil.Process.kill):
            for process in left:
                with suppress(psutil.Error):
                    stop(process)
            _, left = psutil.wait_procs(left, timeout=_SECONDS_TO_EXIT)


def _living(pid: int, at: int) -> psutil.Process | None:
    """The process that had this pid at that time, if it still runs."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.create_time() <= at + _CLOCK_SLACK and process.status() != psutil.STATUS_ZOMBIE:
            return process
    return None
