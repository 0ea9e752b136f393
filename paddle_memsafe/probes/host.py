"""Host memory: what the machine, the container, the rlimits and the commit limit leave."""

from __future__ import annotations

import shutil
from dataclasses import replace

import psutil

from ..terms import DeviceKind
from .cgroup import Cgroup
from .commit import commit_limits
from .readings import HostReading, LimitKind, MemoryLimit

__all__ = ["HostMemory"]


class HostMemory:
    """The `MemorySource` of the CPU. `cgroup` and `shm` can point at folders that imitate the system's."""

    device = DeviceKind.CPU

    def __init__(self, cgroup: Cgroup | None = None, shm: str = "/dev/shm") -> None:
        self.cgroup = cgroup or Cgroup()
        self._shm = shm

    def limit(self) -> MemoryLimit:
        """The tightest of RAM, the container's two limits, RLIMIT_DATA, RLIMIT_AS and the commit limits of Windows."""
        tightest, *others = sorted(self._limits(), key=lambda limit: limit.free)
        if others and tightest.kind in (LimitKind.RAM, LimitKind.THROTTLE):
            return replace(tightest, ceiling=others[0].free)
        return tightest

    def shared_limit(self) -> MemoryLimit:
        """The tightest of the limits that other processes draw on too."""
        return min((limit for limit in self._limits() if not limit.kind.is_per_process), key=lambda limit: limit.free)

    def shared_name(self) -> str:
        """The same in all processes under one container's limit, or in all that are under none."""
        return f"host {self.cgroup.limiting_group(psutil.virtual_memory().total) or ''}"

    def _limits(self) -> list[MemoryLimit]:
        ram = psutil.virtual_memory()
        limits = [MemoryLimit(ram.total, ram.available, LimitKind.RAM), *_rlimits(), *commit_limits()]
        if container := self.cgroup.memory(ram.total):
            limits.append(MemoryLimit(container.limit, container.free, LimitKind.CONTAINER))
        if throttle := self.cgroup.throttle(ram.total):
            limits.append(MemoryLimit(throttle.limit, throttle.free, LimitKind.THROTTLE))
        return limits

    def release_cache(self) -> None:
        """Nothing to do: Paddle's host allocator keeps no cache."""

    def read(self) -> HostReading:
        ram = psutil.virtual_memory()
        container = self.cgroup.memory(ram.total)
        if container:
            used, cache, total = container.held, container.cache, container.limit
        else:
            cache = max(0, getattr(ram, "cached", 0) - getattr(ram, "shared", 0))
            used, total = ram.total - ram.available, ram.total
        rlimit = min((limit.total for limit in _rlimits()), default=None)
        throttle = self.cgroup.throttle(ram.total)
        under_throttle = (throttle.held, throttle.limit) if throttle else None
        commit = min(commit_limits(), key=lambda limit: limit.free, default=None)
        return HostReading(used, cache, total, rlimit, self.shared_memory(), under_throttle, commit)

    def shared_memory(self) -> MemoryLimit | None:
        """`/dev/shm`, where the system has one."""
        try:
            usage = shutil.disk_usage(self._shm)
        except OSError:
            return None
        return MemoryLimit(usage.total, usage.free, LimitKind.SHARED_MEMORY)


def _rlimits() -> list[MemoryLimit]:
    if not hasattr(psutil, "RLIMIT_DATA"):
        return []
    process, limits = psutil.Process(), []
    usage = process.memory_info()
    for kind, resource, used in (
        (LimitKind.RLIMIT_DATA, psutil.RLIMIT_DATA, getattr(usage, "data", 0)),
        (LimitKind.RLIMIT_AS, psutil.RLIMIT_AS, usage.vms),
    ):
        soft_limit = process.rlimit(resource)[0]
        if soft_limit != psutil.RLIM_INFINITY:
            limits.append(MemoryLimit(soft_limit, max(0, soft_limit - used), kind))
    return limits
