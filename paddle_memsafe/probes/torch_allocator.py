"""PyTorch's count of its CUDA tensors' bytes. Reading it starts no CUDA context, and resets no counter."""

from __future__ import annotations

import sys
from types import ModuleType

from ..terms import Series, Sizes

__all__ = ["TorchAllocator"]

_GPU = Series.GPU
_GPU_RESERVED = Series.GPU_RESERVED


class TorchAllocator:
    """Has the readings of `Allocator`, for one card. PyTorch keeps no count of its tensors on the host."""

    def __init__(self, cuda: ModuleType, gpu: int) -> None:
        self._cuda = cuda
        self.gpu = gpu
        self._highest = 0

    @classmethod
    def find(cls) -> TorchAllocator | None:
        """For the card on which the script's PyTorch has reserved most, once it has reserved anything."""
        cuda = sys.modules.get("torch.cuda")
        if cuda is None or not getattr(cuda, "is_initialized", bool)():
            return None
        reserved, gpu = max((cuda.memory_reserved(index), index) for index in range(cuda.device_count()))
        return cls(cuda, gpu) if reserved else None

    def sizes(self) -> Sizes:
        stats = self._cuda.memory_stats_as_nested_dict(self.gpu)  # `memory_allocated` would flatten it all, each time
        allocated = stats["allocated_bytes"]["all"]
        self._highest = max(self._highest, allocated["peak"])
        return {_GPU: allocated["current"], _GPU_RESERVED: stats["reserved_bytes"]["all"]["current"]}

    def peaks(self) -> Sizes:
        """The highest that `sizes` has seen the peak counter. MMEngine resets that counter at each log line."""
        return {_GPU: self._highest}

    def gpu_limit(self) -> int:
        """The limit from `set_per_process_memory_fraction`, or 0. Before PyTorch 2.6 it cannot be read."""
        read = getattr(self._cuda, "get_per_process_memory_fraction", None)
        share = read(self.gpu) if read else 1
        return int(share * self._cuda.get_device_properties(self.gpu).total_memory) if share < 1 else 0
