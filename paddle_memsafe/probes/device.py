"""What is left on the device that Paddle computes on, and what a call takes of it."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from ..errors import warn_once
from ..sizes import GIB, MIB
from .allocator import Allocator
from .host import HostProbe, Room
from .nvml import Card

__all__ = ["Device"]


class Device:
    def __init__(self) -> None:
        self._paddle = sys.modules["paddle"]
        self._allocator = Allocator(self._paddle)
        self.kind = self._allocator.device_kind
        self.host = HostProbe()
        self._card = None if self._allocator.gpu is None else Card.find(self._allocator.gpu)

    def room(self) -> Room:
        """On a GPU, what Paddle has cached counts as free."""
        if self._allocator.gpu is None:
            return self.host.room()
        own, card = self._allocator.sizes(), self._card.read_or_nothing() if self._card else {}
        total = self._paddle.device.cuda.get_device_properties(self._allocator.gpu).total_memory
        # NVML's total is a little above CUDA's. Far above, it is that of another device, such as a MIG slice's parent.
        if card.get("card_limit", 0) > 1.25 * total:
            card = {}
        total = min(total, card.get("card_limit", total))
        # Without NVML, other processes are unseen, and CUDA's context is put at 1 GiB.
        free = card.get("card_free", total - own["gpu_reserved"] - GIB) + own["gpu_reserved"] - own["gpu"]
        free = min(free, total - own["gpu"])
        if limit := self._paddle.get_flags("FLAGS_gpu_memory_limit_mb")["FLAGS_gpu_memory_limit_mb"] * MIB:
            total, free = min(total, limit), min(free, limit - own["gpu"])
        return Room(total, max(0, free), "the card")

    def release_cache(self) -> None:
        if self.kind == "gpu":
            self._paddle.device.cuda.empty_cache()

    def peak_of(self, call: Callable[[], Any], layers: list[Any]) -> int:
        """The most that `call` adds to Paddle's allocator.

        Paddle's own peak shows that only when it is the highest yet, and must not be reset. So the count is also read
        after each of `layers`, and from a thread, which sees the buffers that live only inside an operator.

        On a device other than a CPU or a GPU this returns 0 without running `call`, and the caller must assume a
        cautious figure. The host's count would miss nearly everything that the call allocates there.
        """
        if self.kind not in ("cpu", "gpu"):
            warn_once(
                f"memory on this {self.kind.upper()} cannot be measured, so the heaviest known model is assumed; "
                "set memsafe.budget to what the device has free"
            )
            return 0
        kind, allocator = self.kind, self._allocator
        start, old_peak = allocator.sizes()[kind], allocator.peaks()[kind]
        seen, done = {start}, threading.Event()

        def look(*_: Any) -> None:
            seen.add(allocator.sizes()[kind])

        def keep_looking() -> None:
            while not done.is_set():
                look()
                time.sleep(5e-5)

        hooks = [layer.register_forward_post_hook(look) for layer in layers]
        thread = threading.Thread(target=keep_looking, daemon=True)
        try:
            thread.start()
            call()
        finally:
            done.set()
            for hook in hooks:
                hook.remove()
        thread.join()
        new_peak = allocator.peaks()[kind]
        return max(*seen, new_peak if new_peak > old_peak else 0) - start
