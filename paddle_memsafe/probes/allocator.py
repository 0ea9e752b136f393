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

    @classmethod
    def find(cls) -> Allocator | None:
        paddle = sys.modules.get("paddle")
        return cls(paddle) if hasattr(paddle, "base") else None

    def read_into(self, now: dict[str, int], highest: dict[str, int]) -> None:
        """Add the sizes now, and the highest that they have been since the process started."""
        now["cpu"] = self._core.host_memory_stat_current_value("Allocated", 0)
        highest["cpu"] = self._core.host_memory_stat_peak_value("Allocated", 0)
        if self.gpu is not None:
            now["gpu"], now["gpu_reserved"] = (
                self._cuda.memory_allocated(self.gpu),
                self._cuda.memory_reserved(self.gpu),
            )
            highest["gpu"] = self._cuda.max_memory_allocated(self.gpu)

    def read(self) -> tuple[dict[str, int], dict[str, int]]:
        now: dict[str, int] = {}
        highest: dict[str, int] = {}
        self.read_into(now, highest)
        return now, highest
