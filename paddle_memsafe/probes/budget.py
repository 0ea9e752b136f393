"""The memory source of a named device, and the one calculation of how much of it a step may use."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import psutil

from ..errors import BudgetError
from ..settings import Budget
from ..sizes import format_bytes
from ..terms import DeviceKind, Refusal
from .allocator import Allocator
from .gpu import GpuMemory
from .host import HostMemory
from .nvml import NvmlDevice
from .readings import LimitKind, MemoryLimit

__all__ = ["Allowance", "MemorySource", "allowance", "memory_source"]

_ESTIMATE_ERROR = 2  # a settled estimate is never this many times too high
# Passing any other limit raises an error. At `memory.high` a process stalls, and on Windows Paddle crashes.
_LIMITS_THAT_KILL = (LimitKind.RAM, LimitKind.CONTAINER, LimitKind.THROTTLE, LimitKind.COMMIT, LimitKind.JOB)


class MemorySource(Protocol):
    """Tells how much memory a device has left. Guards take one as an argument, so a test can give them its own."""

    @property
    def device(self) -> DeviceKind: ...

    def limit(self) -> MemoryLimit:
        """The limit that would be hit first, read now."""

    def release_cache(self) -> None:
        """Give back memory that an allocator holds but does not use."""


def memory_source(name: str, allocator: Allocator | None = None) -> MemorySource:
    """The source for a device as Paddle names it: `cpu`, `gpu`, `gpu:1`, `npu:0`.

    Give the `allocator` if the framework is running in this process.
    """
    kind, _, ordinal = name.partition(":")
    if kind == DeviceKind.CPU:
        return HostMemory()
    if kind == DeviceKind.GPU:
        return GpuMemory(NvmlDevice.find(int(ordinal) if ordinal else None), allocator)
    return GpuMemory(None, allocator if allocator and allocator.gpu is not None else None)


@dataclass(frozen=True)
class Allowance:
    """The `budget` setting in bytes, on one device at one moment."""

    bytes: int
    device: DeviceKind
    setting: Budget
    limit: MemoryLimit

    @property
    def is_automatic(self) -> bool:
        """Whether the user gave no budget. `bytes` is then only a size to plan with, and never a reason to refuse."""
        return self.setting == Budget()

    @property
    def can_just_try(self) -> bool:
        """Whether no budget was given, and work that needs too much gets an error, and harms nothing else."""
        return self.is_automatic and self.limit.kind not in _LIMITS_THAT_KILL and not self.limit.is_shared

    @property
    def utmost(self) -> int:
        """The most that work may use: the user's budget, or else all that stock code could get, swap included."""
        if not self.is_automatic:
            return self.bytes
        if self.limit.kind not in (LimitKind.RAM, LimitKind.THROTTLE):
            return self.limit.free
        if psutil.WINDOWS:  # the commit limit counts the paging file, and psutil cannot always read that file's size
            return self.limit.ceiling or self.limit.free
        with_swap = self.limit.free + psutil.swap_memory().free  # without swap, a process stalls at `memory.high`
        return with_swap if self.limit.ceiling is None else min(with_swap, self.limit.ceiling)

    def is_worth_trying(self, needed: int, is_settled: bool) -> bool:
        """Whether to try stock's way before any other. `is_settled`: the estimate `needed` is a firm measurement."""
        if self.can_just_try:  # an rlimit counts the holes in the heap as used, so more than `free` may be had
            return not is_settled or needed <= max(self.limit.total, _ESTIMATE_ERROR * self.limit.free)
        return needed <= self.bytes

    def might_hold(self, needed: int, is_measured: bool) -> bool:
        """Whether to run stock's way once no other exact way is left. A guess is no ground for changing a result."""
        return needed <= self.utmost or (self.is_automatic and not is_measured)

    def per_worker(self, workers: int) -> int:
        """What each of several processes may use. RAM is shared between them, but each has an rlimit to itself."""
        return self.bytes if self.limit.kind.is_per_process else self.bytes // max(1, workers)

    def origin(self) -> str:
        """Where the figure comes from, for people to read."""
        assumed = "assumed: no card was found; give yours with --budget"
        is_assumed = self.limit.kind is LimitKind.ASSUMED_CARD
        if self.setting.size is not None:
            return "as given"
        if self.setting.share is not None:
            share = f"{self.setting.share:.0%} of {format_bytes(self.limit.total)}"
            return f"{share}, {assumed}" if is_assumed else share
        if self.limit.kind is LimitKind.CARD:
            return "what is free on the card, less 10%"
        return assumed if is_assumed else f"what {self.limit.kind} leaves, less 10%"

    def exceeded(self, message: str, needed: int, refusal: Refusal) -> BudgetError:
        """The error to raise for work that needs more than this."""
        return BudgetError(message, device=self.device, needed=needed, budget=self.bytes, refusal=refusal)


def allowance(source: MemorySource, budget: Budget | None = None) -> Allowance:
    """What a step may use of `source` now. Without a `budget` it is what is free, less some headroom."""
    budget, limit = budget or Budget(), source.limit()
    return Allowance(budget.resolve(limit.total, limit.free), source.device, budget, limit)
