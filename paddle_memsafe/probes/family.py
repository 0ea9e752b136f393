"""Which service a process belongs to. Its workers agree on that with nothing to configure."""

from __future__ import annotations

import functools
import multiprocessing
import os
import socket
import zlib
from contextlib import suppress
from pathlib import Path

import psutil

__all__ = ["has_ended", "is_running", "pid_namespace", "service_id", "start_of"]

_FORKED_WITHOUT_EXEC = 0x40  # among the flags in /proc/PID/stat


def service_id() -> str:
    """Names the process that started the workers, such as gunicorn's master. A process that is no worker names itself."""
    return _service_of(os.getpid())


def has_ended(service: str) -> bool:
    """False too for a service of another machine or container, whose processes cannot be seen."""
    place, _, process = service.partition("-")
    pid, _, started = process.partition("-")
    return place == _place() and pid.isdigit() and started.isdigit() and not is_running(int(pid), int(started))


def is_running(pid: int, started: int) -> bool:
    """`started` is from `start_of`."""
    with suppress(psutil.Error):
        return start_of(pid) == started and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def start_of(pid: int) -> int:
    """Tells a process from a later one with its pid. It stays the same when the clock is set."""
    fields = _stat(pid)
    return int(fields[19]) if fields else int(100 * psutil.Process(pid).create_time())


@functools.cache
def _service_of(pid: int) -> str:
    head = psutil.Process(pid)
    with suppress(psutil.Error):
        if starter := multiprocessing.parent_process():
            head = psutil.Process(starter.pid)
        while (parent := head.parent()) and _is_fork_of(head, parent):
            head = parent
    return f"{_place()}-{head.pid}-{start_of(head.pid)}"


def _is_fork_of(child: psutil.Process, parent: psutil.Process) -> bool:
    """Servers may rename their processes, so Linux's own flag is used where there is one. A daemon's parent is init."""
    fields = _stat(child.pid)
    is_flagged = bool(fields and int(fields[6]) & _FORKED_WITHOUT_EXEC)
    return bool((is_flagged or child.cmdline() == parent.cmdline()) and child.exe() == parent.exe())


def _stat(pid: int) -> list[bytes]:
    """The fields after the program's name. Empty outside Linux."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return []


def pid_namespace() -> str:
    """Containers can have a folder in common, and yet not see each other's processes. Empty outside Linux."""
    with suppress(OSError):
        return os.readlink("/proc/self/ns/pid")
    return ""


def _place() -> str:
    return f"{zlib.crc32(f'{socket.gethostname()} {pid_namespace()}'.encode()):08x}"
