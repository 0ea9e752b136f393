"""Measures the peak of one step at a time. A dry run has no log to disturb, so it may reset the counters."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil

from ...errors import MemSafeError
from ...probes.allocator import Allocator
from ...probes.budget import allowance
from ...probes.heap import trim_heap
from ...probes.host import HostMemory
from ...runtime import settings
from ...settings import Budget
from ...terms import Series
from ..paddle.measuring import current_memory

__all__ = ["Device", "Peak"]

_POLL_SECONDS = 2e-4


@dataclass
class Peak:
    bytes: int = 0


class Device:
    """On a GPU every figure is what the allocator has reserved, since that must fit on the card."""

    def __init__(self) -> None:
        import paddle

        self.allocator = Allocator(paddle)
        if self.allocator.series is None:
            raise MemSafeError(f"dry-run cannot measure memory on {self.allocator.device_name}")
        self._series = Series.CPU if self.allocator.gpu is None else Series.GPU_RESERVED
        self.memory = current_memory()

    def held(self) -> int:
        self.allocator.release_cache()
        return self.allocator.sizes()[self._series]

    def capacity(self) -> int:
        """The most that the device could really hold for this process."""
        trim_heap()
        return self.held() + allowance(self.memory).bytes

    @property
    def is_budget_automatic(self) -> bool:
        return settings().budget == Budget()

    def budget(self) -> tuple[int, str]:
        """For everything on the device, weights included, and where that figure comes from."""
        allowed = allowance(self.memory, settings().budget)
        return self.capacity() if self.is_budget_automatic else allowed.bytes, allowed.origin()

    def fail_before_the_kernel_kills(self) -> None:
        """With an rlimit, a request that is too large raises MemoryError. CUDA does not work under one."""
        if self.allocator.gpu is None and hasattr(psutil, "RLIMIT_DATA"):
            process = psutil.Process()
            soft, hard = process.rlimit(psutil.RLIMIT_DATA)
            limit = process.memory_info().data + HostMemory().limit().free
            if soft == psutil.RLIM_INFINITY or limit < soft:
                process.rlimit(psutil.RLIMIT_DATA, (limit, hard))

    @contextmanager
    def measuring(self) -> Iterator[Peak]:
        peak, done, allocator = Peak(self.held()), threading.Event(), self.allocator
        allocator.reset_host_peak()
        earlier_peak = allocator.peaks()[Series.CPU]

        def look() -> None:
            peak.bytes = max(peak.bytes, allocator.sizes()[self._series])

        def poll() -> None:  # for Paddle 2, whose counter cannot be reset
            while not done.is_set():
                look()
                time.sleep(_POLL_SECONDS)

        thread = threading.Thread(target=poll, daemon=True)
        thread.start()
        try:
            yield peak
        finally:
            done.set()
            thread.join()
        look()
        if self._series is Series.CPU and allocator.peaks()[Series.CPU] > earlier_peak:
            peak.bytes = max(peak.bytes, allocator.peaks()[Series.CPU])
