"""Paddle's own count of its tensors' bytes. Peaks are never reset: the trainers log them as `max_mem`."""

from __future__ import annotations

import sys
from typing import Any

__all__ = ["Allocator"]


class Allocator:
    """Reads the Paddle that the script has imported, and never imports one itself."""

    def __init__(self, paddle: Any) -> None:
        self._cuda = paddle.device.cuda
        self._core = paddle.base.core
        kind, _, index = paddle.get_device().partition(":")
        self.gpu = int(index) if kind == "gpu" else None
        """The CUDA ordinal in use. It is passed to every call, since a new thread's current device is always 0."""
        self._forgotten = dict.fromkeys(["cpu"] if self.gpu is None else ["cpu", "gpu", "gpu_reserved"], 0)

    @classmethod
    def find(cls) -> Allocator | None:
        paddle = sys.modules.get("paddle")
        return cls(paddle) if hasattr(paddle, "base") else None

    def read_into(self, now: dict[str, int], highest: dict[str, int]) -> None:
        """Add the sizes now, and the highest that they have been since the process started.

        Paddle 2.6 forgets what a thread allocated when that thread ends, so a loader takes its count far below zero.
        The least that must have been forgotten is added back: sizes are then too low, but their changes are right.
        """
        forgotten = self._forgotten  # taken first, and replaced whole, because two threads read
        now["cpu"] = self._core.host_memory_stat_current_value("Allocated", 0)
        highest["cpu"] = self._core.host_memory_stat_peak_value("Allocated", 0)
        if self.gpu is not None:
            now["gpu"], now["gpu_reserved"] = (
                self._cuda.memory_allocated(self.gpu),
                self._cuda.memory_reserved(self.gpu),
            )
            highest["gpu"] = self._cuda.max_memory_allocated(self.gpu)
        for key, least in forgotten.items():
            if now[key] < -least:
                least = -now[key]
                self._forgotten = {**self._forgotten, key: least}
            now[key] += least

    def read(self) -> tuple[dict[str, int], dict[str, int]]:
        now: dict[str, int] = {}
        highest: dict[str, int] = {}
        self.read_into(now, highest)
        return now, highest
