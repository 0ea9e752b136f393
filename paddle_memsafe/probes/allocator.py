"""Paddle's own count of its tensors' bytes. Peaks are never reset: the trainers log them as `max_mem`."""

from __future__ import annotations

import sys
from typing import Any

__all__ = ["Allocator"]


class Allocator:
    """Reads the Paddle that the script has imported, and never imports one itself."""

    def __init__(self, paddle: Any) -> None:
        self._cuda = paddle.device.cuda
        core = paddle.framework.core  # the one name for it that Paddle 2.5 (`fluid.core`) shares with later releases
        self._host_now = core.host_memory_stat_current_value
        self._host_highest = core.host_memory_stat_peak_value
        kind, _, index = paddle.get_device().partition(":")
        self.device_kind: str = kind
        """`cpu`, `gpu`, or a kind whose own memory is not counted here, such as `npu` or `xpu`."""
        self.gpu = int(index) if kind == "gpu" else None
        """The CUDA ordinal in use. It is passed to every call, since a new thread's current device is always 0."""
        self._forgotten: dict[str, int] = {}

    @classmethod
    def find(cls) -> Allocator | None:
        paddle = sys.modules.get("paddle")
        return cls(paddle) if hasattr(paddle, "get_device") else None

    def sizes(self) -> dict[str, int]:
        """The sizes now.

        Paddle 2.6 forgets what a thread allocated when that thread ends, so a loader takes its count far below zero.
        The least that must have been forgotten is added back: sizes are then too low, but their changes are right.
        """
        forgotten = self._forgotten  # taken first, and replaced whole, because two threads read
        now = {"cpu": self._host_now("Allocated", 0)}
        if self.gpu is not None:
            now["gpu"] = self._cuda.memory_allocated(self.gpu)
            now["gpu_reserved"] = self._cuda.memory_reserved(self.gpu)
        for key, count in now.items():
            size = count + forgotten.get(key, 0)
            if size < 0:
                self._forgotten, size = {**self._forgotten, key: -count}, 0
            now[key] = size
        return now

    def peaks(self) -> dict[str, int]:
        """The highest that the allocated sizes have been since the process started."""
        highest = {"cpu": self._host_highest("Allocated", 0)}
        if self.gpu is not None:
            highest["gpu"] = self._cuda.max_memory_allocated(self.gpu)
        return highest
