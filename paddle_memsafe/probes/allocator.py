"""Paddle's own count of its tensors' bytes. GPU peaks are never reset: the trainers log them as `max_mem`."""

from __future__ import annotations

import sys
from types import ModuleType

from ..log import warn_once
from ..sizes import MIB
from ..terms import DeviceKind, Series, Sizes
from .cards import COUNTED_CARDS, CudaCard, PlugInCard, allocations_held, card_kind

__all__ = ["Allocator"]

# These are read at every step, where even looking up an enum's member shows.
_CPU = Series.CPU
_GPU = Series.GPU
_GPU_RESERVED = Series.GPU_RESERVED


class Allocator:
    """Reads the Paddle that the script has imported, and never imports one itself."""

    def __init__(self, paddle: ModuleType, device_name: str | None = None) -> None:
        """By default the device is the one that Paddle computes on."""
        self._paddle = paddle
        core = paddle.framework.core  # the one name for it that Paddle 2.5 (`fluid.core`) shares with later releases
        self._host_now = core.host_memory_stat_current_value
        self._host_highest = core.host_memory_stat_peak_value
        kind, _, index = (device_name or paddle.get_device()).partition(":")
        self.device_name: str = kind if kind == DeviceKind.CPU else f"{kind}:{index or 0}"
        """Such as `cpu`, `gpu:0` or `npu:1`."""
        self.is_cuda = kind == DeviceKind.GPU
        """Whether the device is one that NVML may know."""
        self.gpu = int(index or 0) if self.is_cuda or PlugInCard.is_counted(paddle, kind) else None
        """The number of the GPU or plug-in device. Every call is given it, since a new thread's current one is 0."""
        self.series: Series | None = _GPU if self.gpu is not None else _CPU if kind == DeviceKind.CPU else None
        """The series that counts the model's tensors. None on a device whose memory Paddle does not count."""
        self._card: CudaCard | PlugInCard | None = None
        if self.gpu is not None:
            self._card = CudaCard(paddle, self.gpu) if self.is_cuda else PlugInCard(paddle, kind, self.gpu)
            self._card_now = core.device_memory_stat_current_value
            self._card_highest = core.device_memory_stat_peak_value
        self._forgotten: Sizes = {}

    @classmethod
    def find(cls, device_name: str | None = None) -> Allocator | None:
        paddle = sys.modules.get("paddle")
        return cls(paddle, device_name) if paddle and hasattr(paddle, "get_device") else None

    def on_card(self, ordinal: int) -> Allocator:
        """The allocator of another of this Paddle's cards."""
        return Allocator(self._paddle, f"{card_kind(self._paddle)}:{ordinal}")

    def cards_in_use(self) -> set[int]:
        """The cards on which Paddle has reserved memory in this process. Reading the counts touches no card."""
        if card_kind(self._paddle) is None:
            return set()
        highest = self._paddle.framework.core.device_memory_stat_peak_value
        return {ordinal for ordinal in range(COUNTED_CARDS) if highest("Reserved", ordinal) > 0}

    def warn_if_not_counted(self) -> None:
        if self.series is None:
            kind = self.device_name.partition(":")[0].upper()
            warn_once(
                f"this release of Paddle does not count memory on the {kind}, so it is neither recorded nor measured. "
                "Each input is tried whole, unless the heaviest known model would exceed a memsafe.budget that you gave"
            )

    def sizes(self) -> Sizes:
        """The sizes now.

        Paddle 2.6 forgets what a thread allocated when that thread ends, so a loader takes its count far below zero.
        The least that must have been forgotten is added back: sizes are then too low, but their changes are right.
        """
        forgotten = self._forgotten  # taken first, and replaced whole, because two threads read
        now = {_CPU: self._host_now("Allocated", 0)}
        if self.gpu is not None:
            now[_GPU] = self._card_now("Allocated", self.gpu)
            now[_GPU_RESERVED] = self._card_now("Reserved", self.gpu)
        for key, count in now.items():
            size = count + forgotten.get(key, 0)
            if size < 0:
                self._forgotten, size = {**self._forgotten, key: -count}, 0
            now[key] = size
        return now

    def peaks(self) -> Sizes:
        """The highest that the allocated sizes have been since the process started."""
        highest = {_CPU: self._host_highest("Allocated", 0)}
        if self.gpu is not None:
            highest[_GPU] = self._card_highest("Allocated", self.gpu)
        return highest

    def reset_host_peak(self) -> None:
        """No trainer logs this one. Paddle 2 cannot reset it."""
        if reset := getattr(self._paddle.framework.core, "host_memory_stat_reset_peak_value", None):
            reset("Allocated", 0)

    def gpu_total(self) -> int:
        """The size of the card, or of the MIG slice. 0 for a plug-in device that does not tell it."""
        return self._card.total() if self._card else 0

    def gpu_flag_limit(self) -> int:
        """The limit that the user has put on Paddle's GPU memory, or 0."""
        flag = "FLAGS_gpu_memory_limit_mb"
        return int(self._paddle.get_flags(flag)[flag]) * MIB if self.is_cuda else 0

    def release_cache(self) -> None:
        """Give this card's idle memory back to its driver. That is only a help, so a failure must not end a call."""
        try:
            if self._card:
                with allocations_held(self._paddle):
                    self._card.release_cache()
        except Exception as error:
            problem = f"Paddle could not free its cache on {self.device_name} ({type(error).__name__})"
            warn_once(f"{problem}; the run goes on")
