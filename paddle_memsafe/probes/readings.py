"""What the probes return. All sizes are bytes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ..terms import Series, Sizes, Term

__all__ = ["CardReading", "HostReading", "LimitKind", "MemoryLimit", "WorkerReading"]


class LimitKind(Term):
    """What sets a limit. The value is its name in a sentence."""

    RAM = "RAM"
    CONTAINER = "the container's limit"
    THROTTLE = "the container's memory.high"
    COMMIT = "the commit limit"
    JOB = "the job object's limit"
    RLIMIT_DATA = "RLIMIT_DATA"
    RLIMIT_AS = "RLIMIT_AS"
    SHARED_MEMORY = "/dev/shm"
    CARD = "the card"
    GPU_FLAG = "FLAGS_gpu_memory_limit_mb"
    ASSUMED_CARD = "an assumed card"

    @property
    def is_per_process(self) -> bool:
        """Whether each child process has this limit to itself, instead of sharing it."""
        return self in (LimitKind.RLIMIT_DATA, LimitKind.RLIMIT_AS)


@dataclass(frozen=True)
class MemoryLimit:
    total: int
    free: int
    """What this process can still get under the limit."""
    kind: LimitKind
    is_shared: bool = False
    """Whether a loader's thread may be allocating under it too. Reaching the limit could then fail that thread."""
    ceiling: int | None = None
    """Passing RAM or `memory.high` only slows a process. This is then what is free under the next limit, if any."""


@dataclass(frozen=True)
class HostReading:
    """The container's memory if it has a limit, else the machine's."""

    used: int
    """Without the page cache."""
    cache: int
    total: int
    rlimit: int | None
    shared_memory: MemoryLimit | None
    throttle: tuple[int, int] | None = None
    """The bytes in use under `memory.high`, which they can exceed, and that limit."""
    commit: MemoryLimit | None = None

    def sizes(self) -> Sizes:
        sizes = {Series.HOST_USED: self.used, Series.HOST_CACHE: self.cache, Series.HOST_LIMIT: self.total}
        if self.rlimit is not None:
            sizes[Series.RLIMIT] = self.rlimit
        if self.throttle:
            sizes[Series.HIGH_USED], sizes[Series.HIGH_LIMIT] = self.throttle
        if self.commit:
            sizes[Series.COMMIT_USED] = self.commit.total - self.commit.free
            sizes[Series.COMMIT_LIMIT] = self.commit.total
        if self.shared_memory:
            sizes[Series.SHM_USED] = self.shared_memory.total - self.shared_memory.free
            sizes[Series.SHM_LIMIT] = self.shared_memory.total
        return sizes


@dataclass(frozen=True)
class CardReading:
    """A GPU's memory as its driver sees it."""

    used: int
    free: int
    total: int
    others: int | None = None
    """What other processes hold. None where the driver hides sizes (Windows) or lists the host's pids (containers)."""

    def sizes(self) -> Sizes:
        sizes = {Series.CARD_USED: self.used, Series.CARD_FREE: self.free, Series.CARD_LIMIT: self.total}
        if self.others is not None:
            sizes[Series.CARD_OTHERS] = self.others
        return sizes


class WorkerReading(NamedTuple):
    pid: int
    rss: int
    private: int
    """Resident pages that it shares with no other process."""
