"""The limits of Windows on committed memory. Windows refuses an allocation beyond them, however much RAM is free."""

from __future__ import annotations

import ctypes
import sys
from ctypes import c_size_t, c_uint32, c_uint64
from typing import Any

import psutil

from .readings import LimitKind, MemoryLimit

__all__ = ["commit_limits", "read_commit_limits"]

_EXTENDED_LIMIT_INFORMATION = 9
_LIMITS_PROCESS_MEMORY = 0x100
_LIMITS_JOB_MEMORY = 0x200


class _MemoryStatus(ctypes.Structure):
    """`MEMORYSTATUSEX`, which calls the commit limit the page file's size."""

    _fields_ = (
        ("length", c_uint32),
        ("load", c_uint32),
        ("ram", c_uint64 * 2),
        ("commit_limit", c_uint64),
        ("commit_free", c_uint64),
        ("address_space", c_uint64 * 3),
    )


class _JobLimits(ctypes.Structure):
    """`JOBOBJECT_EXTENDED_LIMIT_INFORMATION`."""

    _fields_ = (
        ("time_limits", c_uint64 * 2),
        ("flags", c_uint32),
        ("working_set_limits", c_size_t * 2),
        ("most_processes", c_uint32),
        ("affinity", c_size_t),
        ("priorities", c_uint32 * 2),
        ("io_counters", c_uint64 * 6),
        ("process_limit", c_size_t),
        ("job_limit", c_size_t),
        ("peaks", c_size_t * 2),
    )


if sys.platform == "win32":

    def commit_limits() -> list[MemoryLimit]:
        """The system's, and those of the job object that holds this process."""
        return read_commit_limits(ctypes.windll.kernel32, psutil.Process().memory_info().private)

else:

    def commit_limits() -> list[MemoryLimit]:
        """Other systems give memory that they do not have, and kill a process if too much of it is used."""
        return []


def read_commit_limits(kernel32: Any, own: int) -> list[MemoryLimit]:
    """`own` is what this process has committed. Other processes of its job are not counted."""
    limits = []
    status, job = _MemoryStatus(ctypes.sizeof(_MemoryStatus)), _JobLimits()
    if kernel32.GlobalMemoryStatusEx(ctypes.pointer(status)):
        limits.append(MemoryLimit(status.commit_limit, status.commit_free, LimitKind.COMMIT))
    if kernel32.QueryInformationJobObject(
        None, _EXTENDED_LIMIT_INFORMATION, ctypes.pointer(job), ctypes.sizeof(job), None
    ):
        for flag, limit in ((_LIMITS_PROCESS_MEMORY, job.process_limit), (_LIMITS_JOB_MEMORY, job.job_limit)):
            if job.flags & flag:
                limits.append(MemoryLimit(limit, max(0, limit - own), LimitKind.JOB))
    return limits
