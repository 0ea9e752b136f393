"""Host memory: what the machine, the container and the rlimits leave."""

from __future__ import annotations

import shutil
from dataclasses import dataclass

import psutil

from .cgroup import Cgroup

__all__ = ["HostProbe", "Room"]


@dataclass(frozen=True)
class Room:
    """The limit that binds first, and the bytes left under it."""

    total: int
    free: int
    source: str


class HostProbe:
    def __init__(self, cgroup: Cgroup | None = None, shm: str = "/dev/shm", pid: int | None = None) -> None:
        self.cgroup = cgroup or Cgroup()
        self.process = psutil.Process(pid)
        self._shm = shm

    def room(self) -> Room:
        """The tightest of RAM, the container's limit, RLIMIT_DATA and RLIMIT_AS."""
        ram = psutil.virtual_memory()
        rooms = [Room(ram.total, ram.available, "RAM")]
        container = self.cgroup.memory(ram.total)
        if container:
            free = container.limit - container.used + container.active_cache
            rooms.append(Room(container.limit, max(0, min(free, container.limit)), "the container's limit"))
        return min(rooms + self._rlimits(), key=lambda room: room.free)

    def _rlimits(self) -> list[Room]:
        rooms = []
        if hasattr(psutil, "RLIMIT_DATA"):
            usage = self.process.memory_info()
            for name, used in (("RLIMIT_DATA", getattr(usage, "data", 0)), ("RLIMIT_AS", usage.vms)):
                limit = self.process.rlimit(getattr(psutil, name))[0]
                if limit != psutil.RLIM_INFINITY:
                    rooms.append(Room(limit, max(0, limit - used), name))
        return rooms

    def read(self) -> dict[str, int]:
        """Use and limit of the container, else of the machine, with page cache apart; any rlimit; and `/dev/shm`."""
        ram = psutil.virtual_memory()
        container = self.cgroup.memory(ram.total)
        if container:
            used = max(0, container.used - container.active_cache)
            values = {"host_used": used, "host_cache": container.cache, "host_limit": container.limit}
        else:
            cache = max(0, getattr(ram, "cached", 0) - getattr(ram, "shared", 0))
            values = {"host_used": ram.total - ram.available, "host_cache": cache, "host_limit": ram.total}
        if rlimits := self._rlimits():
            values["rlimit"] = min(room.total for room in rlimits)
        if shm := self.shared_memory():
            values.update(shm_used=shm.total - shm.free, shm_limit=shm.total)
        return values

    def shared_memory(self) -> Room | None:
        """`/dev/shm`, where the system has one."""
        try:
            usage = shutil.disk_usage(self._shm)
        except OSError:
            return None
        return Room(usage.total, usage.free, "/dev/shm")
