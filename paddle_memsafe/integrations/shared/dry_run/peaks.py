"""Measures the peak of one step at a time. A dry run has no log to disturb, so it may reset the counters."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from ....errors import MemSafeError
from ....probes.allocator import Allocator
from ....probes.budget import allowance
from ....probes.heap import trim_heap
from ....probes.host import HostMemory
from ....runtime import settings
from ....settings import Budget
from ....sizes import format_bytes
from ...frameworks.paddle.measuring import current_memory
from ...frameworks.paddle.polling import Peak, polling_peak

__all__ = ["Device"]

_POLL_SECONDS = 2e-4
_MARGIN = 0.03  # of what is free on a card. A long epoch can leave worse fragments than a trial does
_MARGIN_IF_SHAPES_VARY = 0.08  # each step then lays out its tensors anew, and one in many is unlucky
_FRAGMENTS = 0.1  # of what a budget leaves for a step


class Device:
    """Every figure is the bytes of tensors. What a card's allocator caches is not counted: it is freed on demand."""

    def __init__(self) -> None:
        import paddle

        self.allocator = Allocator(paddle)
        if self.allocator.series is None:
            raise MemSafeError(f"dry-run cannot measure memory on {self.allocator.device_name}")
        self._series = self.allocator.series
        self._reset_card_peak = getattr(paddle.framework.core, "device_memory_stat_reset_peak_value", None)
        self._filled = 0
        self.memory = current_memory()

    def held(self) -> int:
        return self.allocator.sizes()[self._series] - self._filled

    def capacity(self) -> int:
        """The most that the device could really hold for this process."""
        if self.allocator.gpu is not None:
            return self.held() + int((1 - _MARGIN) * self.memory.limit().free)
        trim_heap()
        return self.held() + allowance(self.memory).bytes

    @property
    def is_budget_automatic(self) -> bool:
        return settings().budget == Budget()

    @property
    def is_budget_below_capacity(self) -> bool:
        return not self.is_budget_automatic and allowance(self.memory, settings().budget).bytes < self.capacity()

    def budget(self) -> tuple[int, str]:
        """For everything on the device, weights included, and where that figure comes from."""
        allowed = allowance(self.memory, settings().budget)
        capacity = self.capacity()
        if self.allocator.gpu is None:
            return capacity if self.is_budget_automatic else allowed.bytes, allowed.origin()
        whole_card = f"what {allowed.limit.kind} leaves, less {_MARGIN:.0%}"
        if self.is_budget_automatic:
            return capacity, whole_card
        if allowed.bytes >= capacity:
            return capacity, f"{whole_card}; the {format_bytes(allowed.bytes)} that you gave is more"
        return allowed.bytes, allowed.origin()

    def unseen_fragments(self, budget: int) -> int:
        """The bytes of `budget` to leave for fragments. No trial can show them if the card has more than the budget."""
        held = self.held()
        spare = self.capacity() - budget
        return max(0, min(spare, int(_FRAGMENTS * (budget - held))))

    @contextmanager
    def keeping_margin(self, budget: int, shapes_vary: bool) -> Iterator[None]:
        """Fill the card's margin with a tensor, so that a step must do without it. No figure counts that tensor."""
        import paddle

        margin = _MARGIN_IF_SHAPES_VARY if shapes_vary else _MARGIN
        floats = max(1, int(margin * (budget - self.held())) // 4)
        filler, self._filled = paddle.empty([floats], "float32"), 4 * floats
        try:
            yield
        finally:
            self._filled = 0
            del filler

    def fail_before_the_kernel_kills(self) -> None:
        """With an rlimit, a request that is too large raises MemoryError. CUDA does not work under one."""
        if hasattr(psutil, "RLIMIT_DATA"):
            process = psutil.Process()
            soft, hard = process.rlimit(psutil.RLIMIT_DATA)
            limit = process.memory_info().data + HostMemory().limit().free
            if soft == psutil.RLIM_INFINITY or limit < soft:
                process.rlimit(psutil.RLIMIT_DATA, (limit, hard))

    @contextmanager
    def measuring(self) -> Iterator[Peak]:
        allocator = self.allocator
        if allocator.gpu is not None and self._reset_card_peak:
            peak = Peak(self.held())
            self._reset_card_peak("Allocated", allocator.gpu)
            yield peak
            peak.bytes = allocator.peaks()[self._series] - self._filled
            return
        allocator.reset_host_peak()
        earlier_peak = allocator.peaks()[self._series]
        with polling_peak(self.held, _POLL_SECONDS) as peak:  # for Paddle 2, whose counter cannot be reset
            yield peak
        peak.bytes = max(peak.bytes, self.held())
        if allocator.peaks()[self._series] > earlier_peak:
            peak.bytes = max(peak.bytes, allocator.peaks()[self._series] - self._filled)
