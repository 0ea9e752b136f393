"""One of Paddle's cards, as the `Offloader` sees it."""

from __future__ import annotations

from typing import Any

from .....guards.offloading import Offloader
from .....probes.allocator import Allocator
from .....probes.budget import memory_source
from .....probes.host import HostMemory
from .....probes.readings import LimitKind, MemoryLimit
from .....runtime import settings, when_on
from .....terms import Series
from .links import Link

__all__ = ["PaddleCard"]


class PaddleCard:
    def __init__(self, allocator: Allocator, place: Any) -> None:
        import paddle

        self.place, self.link = place, Link(place)
        self._count, self._ordinal = paddle.framework.core.device_memory_stat_current_value, allocator.gpu
        self._allocator = allocator
        self._memory = memory_source(allocator.device_name, allocator)
        self.offloader = Offloader(self, HostMemory(), self.link.is_asynchronous, when_on("offload"))

    def allocated(self) -> int:
        return int(self._count("Allocated", self._ordinal))

    def reserved(self) -> int:
        return int(self._count("Reserved", self._ordinal))

    def limit(self) -> MemoryLimit:
        """Where the card does not tell its size, a `budget` stands for it."""
        limit, size = self._memory.limit(), settings().budget.size
        if limit.kind is LimitKind.ASSUMED_CARD and size:
            return MemoryLimit(size, size - self._allocator.sizes()[Series.GPU], limit.kind)
        return limit

    def unfragmented(self) -> int:
        self._allocator.release_cache()
        sizes = self._allocator.sizes()
        return self.limit().free - max(0, sizes[Series.GPU_RESERVED] - sizes[Series.GPU])
