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

__all__ = ["OwnMemory", "WorkerMemory", "anonymous_bytes", "peak_rss"]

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
        if sys.platform == "linux":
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

    def file_bytes(self) -> int:
        """The resident pages of mapped files, such as an LMDB's. Shared memory is not among them. 0 if not known."""
        return _kilobytes_in("/proc/self/status", b"RssFile:") or 0


def _kilobytes_in(path: str, key: bytes) -> int | None:
    """One field of a file of Linux's /proc, in bytes."""
    try:
        with open(path, "rb", buffering=0) as file:
            return int(file.read(8192).partition(key)[2].split(None, 1)[0]) * 1024
    except (OSError, IndexError):
        return None


def anonymous_bytes(process: psutil.Process) -> tuple[int, int]:
    """Its resident size, and on Linux that less mapped files and shared memory."""
    info = process.memory_info()
    return info.rss, info.rss - getattr(info, "shared", 0)


class WorkerMemory:
    """Resident and private bytes of other processes. Mapped files do not count as private.

    A forked worker shares most of its resident pages, and copy-on-write makes them private without changing that size.
    Counting private pages takes milliseconds, so one process is counted at a time, within a small share of the clock.
    In between, its private size is taken to move with its resident size.
    """

    _SHARE_OF_CLOCK = 0.002

    def __init__(self) -> None:
        self._shared: dict[int, tuple[float, int]] = {}  # pid: when it was counted, and the shared bytes
        self._next_count = 0.0

    def read(self, pids: Iterable[int]) -> list[WorkerReading]:
        self._shared = {pid: self._shared.get(pid, (0.0, -1)) for pid in pids}
        stalest = min(self._shared, key=self._shared.__getitem__, default=None)
        workers = []
        for pid, (_, shared) in self._shared.items():
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                rss, anonymous = anonymous_bytes(process)
                if rss and (shared < 0 or (pid == stalest and time.monotonic() >= self._next_count)):
                    shared = self._count(process)
                if rss:  # a process that has ended but is not yet collected has none
                    workers.append(WorkerReading(pid, rss, max(0, anonymous - shared)))
        return workers

    def _count(self, process: psutil.Process) -> int:
        start, shared = time.thread_time(), _kilobytes_in(f"/proc/{process.pid}/smaps_rollup", b"Shared_Dirty:")
        if shared is None:
            shared = 0
            with suppress(psutil.AccessDenied, OSError):  # as on macOS, and under Wine
                shared = max(0, anonymous_bytes(process)[1] - process.memory_full_info().uss)
        now = time.monotonic()
        self._shared[process.pid] = now, shared
        self._next_count = now + (time.thread_time() - start) / self._SHARE_OF_CLOCK
        return shared
