"""The memory that the predictors of the pieces take beside their maps. The figures were measured on Paddle 2.6 and 3.3."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from .....sizes import MIB

__all__ = ["ALL_KERNELS", "Overhead", "few_compiled_kernels"]

ALL_KERNELS = 512 * MIB
"""Enough for all the compiled kernels that oneDNN keeps by default."""
_COPIES_OF_WEIGHTS = 3  # the file's, the predictors', and those in the engine's own layout
_PREDICTOR = MIB // 4
_ONEDNN_CODE = 48 * MIB
_THREAD_STACK = 9 * MIB
_KERNELS_KEPT = 128  # by default 1,024, each of which reserves 256 KiB
_RESERVED_FOR_KERNELS = 64 * MIB


@dataclass(frozen=True)
class Overhead:
    pieces: int
    weight_bytes: int
    uses_onednn: bool
    has_new_executor: bool
    """It starts a thread for each predictor."""

    @property
    def resident(self) -> int:
        return _COPIES_OF_WEIGHTS * self.weight_bytes + self.pieces * _PREDICTOR + self.uses_onednn * _ONEDNN_CODE

    @property
    def reserved(self) -> int:
        """Further bytes that are never touched. Only a limit such as an rlimit counts them."""
        return self.uses_onednn * _RESERVED_FOR_KERNELS + self.has_new_executor * self.pieces * _THREAD_STACK


@contextmanager
def few_compiled_kernels() -> Iterator[None]:
    """oneDNN compiles kernels for each shape of band, and crashes if an rlimit leaves no room for one."""
    if sys.platform != "linux":
        yield
        return
    onednn, capacity = ctypes.CDLL("libdnnl.so.3"), ctypes.c_int()  # Paddle has loaded it
    onednn.dnnl_get_primitive_cache_capacity(ctypes.byref(capacity))
    onednn.dnnl_set_primitive_cache_capacity(min(capacity.value, _KERNELS_KEPT))
    try:
        yield
    finally:
        onednn.dnnl_set_primitive_cache_capacity(capacity)
