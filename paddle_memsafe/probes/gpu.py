"""What is left on a GPU, from whichever of the driver and the framework can tell."""

from __future__ import annotations

import os

from ..sizes import GIB, MIB
from ..terms import DeviceKind, Series
from .allocator import Allocator
from .cards import ASSUMED_CARD
from .nvml import NvmlDevice
from .readings import LimitKind, MemoryLimit

__all__ = ["GpuMemory"]

_CUDA_CONTEXT = GIB  # about what CUDA and its libraries hold outside any allocator
_SAME_CARD = 1.25  # NVML's total is a little above CUDA's. Beyond this it is another device, such as a MIG parent


class GpuMemory:
    """The `MemorySource` of an accelerator.

    A scan has only the `card`. A running model also has an `allocator`, whose cache counts as free. With neither, as
    on an XPU or on a machine without a driver, a card of 16 GiB is assumed. So it is if a plug-in does not tell its size.
    """

    device = DeviceKind.GPU

    def __init__(self, card: NvmlDevice | None = None, allocator: Allocator | None = None) -> None:
        self._card = card
        self._allocator = allocator

    def limit(self) -> MemoryLimit:
        card, allocator = self._card.read_or_none() if self._card else None, self._allocator
        allocated, kind = 0, LimitKind.CARD
        if allocator and (total := allocator.gpu_total()):
            sizes = allocator.sizes()
            allocated, reserved = sizes[Series.GPU], sizes[Series.GPU_RESERVED]
            if card and card.total <= _SAME_CARD * total:
                total, unreserved = min(total, card.total), card.free
            else:  # other processes cannot be seen
                unreserved = total - reserved - (_CUDA_CONTEXT if allocator.is_cuda else 0)
            free = min(unreserved + reserved, total) - allocated
        elif card:
            total, free = card.total, card.free
        else:
            total, free, kind = ASSUMED_CARD, ASSUMED_CARD, LimitKind.ASSUMED_CARD
        flag = allocator.gpu_flag_limit() if allocator else _flag_in_environment()
        if flag and flag - allocated < free:
            free, kind = flag - allocated, LimitKind.GPU_FLAG
        return MemoryLimit(min(total, flag or total), max(0, free), kind)

    def uuid(self) -> str | None:
        return self._card.uuid() if self._card else None

    def release_cache(self) -> None:
        if self._allocator:
            self._allocator.release_cache()


def _flag_in_environment() -> int:
    megabytes = os.environ.get("FLAGS_gpu_memory_limit_mb", "").strip()  # noqa: SIM112
    return int(megabytes) * MIB if megabytes.isdigit() else 0
