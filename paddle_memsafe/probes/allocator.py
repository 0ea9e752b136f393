"""Paddle's own count of its tensors' bytes. GPU peaks are never reset: the trainers log them as `max_mem`."""

from __future__ import annotations

import sys
from types import ModuleType

from ..sizes import MIB
from ..terms import DeviceKind, Series, Sizes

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
        self._cuda = paddle.device.cuda
        core = paddle.framework.core  # the one name for it that Paddle 2.5 (`fluid.core`) shares with later releases
        self._host_now = core.host_memory_stat_current_value
        self._host_highest = core.host_memory_stat_peak_value
        self.device_name: str = device_name or paddle.get_device()
        """Such as `cpu`, `gpu:0` or `npu:1`."""
        kind, _, index = self.device_name.partition(":")
        self.series: Series | None = {"cpu": _CPU, "gpu": _GPU}.get(kind)
        """The series that counts the model's tensors. None on an NPU or XPU, whose memory is not counted here."""
        self.gpu = int(index) if kind == DeviceKind.GPU else None
        """The CUDA ordinal in use. It is passed to every call, since a new thread's current device is always 0."""
        self._forgotten: Sizes = {}

    @classmethod
    def find(cls) -> Allocator | None:
        paddle = sys.modules.get("paddle")
        return cls(paddle) if paddle and hasattr(paddle, "get_device") else None

    def sizes(self) -> Sizes:
        """The sizes now.

        Paddle 2.6 forgets what a thread allocated when that thread ends, so a loader takes its count far below zero.
        The least that must have been forgotten is added back: sizes are then too low, but their changes are right.
        """
        forgotten = self._forgotten  # taken first, and replaced whole, because two threads read
        now = {_CPU: self._host_now("Allocated", 0)}
        if self.gpu is not None:
            now[_GPU] = self._cuda.memory_allocated(self.gpu)
            now[_GPU_RESERVED] = self._cuda.memory_reserved(self.gpu)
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
            highest[_GPU] = self._cuda.max_memory_allocated(self.gpu)
        return highest

    def reset_host_peak(self) -> None:
        """No trainer logs this one. Paddle 2 cannot reset it."""
        if reset := getattr(self._paddle.framework.core, "host_memory_stat_reset_peak_value", None):
            reset("Allocated", 0)

    def gpu_total(self) -> int:
        """The size of the card, or of the MIG slice, that Paddle computes on."""
        return int(self._cuda.get_device_properties(self.gpu).total_memory)

    def gpu_flag_limit(self) -> int:
        """The cap that the user has put on Paddle's GPU memory, or 0."""
        flag = "FLAGS_gpu_memory_limit_mb"
        return int(self._paddle.get_flags(flag)[flag]) * MIB

    def release_cache(self) -> None:
        if self.gpu is not None:
            self._cuda.empty_cache()
