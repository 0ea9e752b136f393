"""The memory of this process, cheap enough for every step, and of its loader workers."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import psutil

from .readings import WorkerReading

__all__ = ["OwnMemory", "WorkerMemory", "peak_rss"]

if sys.platform == "win32":

    def peak_rss() -> int:
        """The highest resident size that this process has had."""
        return int(psutil.Process().memory_info().peak_wset)

else:
    import resource

    # Linux gives the process's peak for a thread too, without adding up every thread's times.
    _WHO, _UNIT = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF), 1 if sys.platform == "darwin" else 1024

    def peak_rss() -> int:
        """The highest resident size that this process has had."""
        return resource.getrusage(_WHO).ru_maxrss * _UNIT


class OwnMemory:
    """On Linux this keeps `statm` open, which is ten times cheaper than asking psutil."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._statm: int | None = None
        with suppress(OSError):
            self._statm = os.open("/proc/self/statm", os.O_RDONLY)
            self._page = os.sysconf("SC_PAGE_SIZE")

    def __del__(self, close: Any = os.close) -> None:
        if self._statm is not None:
            close(self._statm)

    def rss(self) -> int:
        if self._statm is None:
            return int(self._process.memory_info().rss)
        return int(os.pread(self._statm, 128, 0).split()[1]) * self._page


class WorkerMemory:
    """Resident and private bytes of other processes.

    A forked worker shares most of its resident pages, and copy-on-write makes them private without changing that size.
    Counting private pages takes milliseconds, so one process is counted at a time, within a small share of the clock.
    In between, its private size is taken to move with its resident size.
    """

    _SHARE_OF_CLOCK = 0.002

    def __init__(self) -> None:
        self._shared: dict[int, tuple[float, int]] = {}  # pid: when it was counted, and resident less private bytes
        self._next_count = 0.0

    def read(self, pids: Iterable[int]) -> list[WorkerReading]:
        self._shared = {pid: self._shared.get(pid, (0.0, -1)) for pid in pids}
        stalest = min(self._shared, key=self._shared.__getitem__, default=None)
        workers = []
        for pid, (_, shared) in self._shared.items():
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                rss = process.memory_info().rss
                if rss and (shared < 0 or (pid == stalest and time.monotonic() >= self._next_count)):
                    shared = self._count(process)
                if rss:  # a process that has ended but is not yet collected has none
                    workers.append(WorkerReading(pid, rss, max(0, rss - shared)))
        return workers

    def _count(self, process: psutil.Process) -> int:
        start, shared = time.thread_time(), 0
        with suppress(psutil.AccessDenied):  # as on macOS
            full = process.memory_full_info()
            shared = max(0, full.rss - full.uss)
        now = time.monotonic()
        self._shared[process.pid] = now, shared
        self._next_count = now + (time.thread_time() - start) / self._SHARE_OF_CLOCK
        return shared
