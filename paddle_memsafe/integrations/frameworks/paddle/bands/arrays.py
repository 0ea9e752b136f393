"""The `Arrays` of the band engine, for Paddle's tensors."""

from __future__ import annotations

import ctypes
import math
from typing import Any

import numpy as np

from .....guards.bands.rows import rows_of

__all__ = ["PaddleArrays"]


class PaddleArrays:
    def __init__(self) -> None:
        import paddle

        self._paddle = paddle

    def empty(self, shape: list[int], dtype: Any) -> Any:
        return self._paddle.empty(shape, dtype)

    def zeros(self, shape: list[int], dtype: Any) -> Any:
        return self._paddle.zeros(shape, dtype)

    def copy(self, target: Any, at: int, source: Any, rows: range, axis: int) -> None:
        written, read = rows_of(at, len(rows), axis), rows_of(rows.start, len(rows), axis)
        if _is_plain_host_memory(target) and _is_plain_host_memory(source):  # NumPy copies ten times faster
            _host_view(target)[written] = _host_view(source)[read]
        else:
            target[written] = source[read]

    def give_away(self, tensor: Any) -> Any:
        return tensor

    def to_numpy(self, tensor: Any) -> np.ndarray:
        return np.asarray((tensor.astype("float32") if tensor.element_size() < 4 else tensor).numpy())

    def from_numpy(self, values: np.ndarray, dtype: Any) -> Any:
        return self._paddle.to_tensor(values).astype(dtype)


def _is_plain_host_memory(tensor: Any) -> bool:
    return bool(tensor.place.is_cpu_place() and hasattr(tensor, "is_contiguous") and tensor.is_contiguous())


def _host_view(tensor: Any) -> np.ndarray:
    """A writable view of a contiguous tensor on the host, with its bits as integers. It must not outlive the tensor."""
    shape, itemsize = tensor.shape, tensor.element_size()
    memory = (ctypes.c_char * (math.prod(shape) * itemsize)).from_address(tensor.data_ptr())
    return np.frombuffer(memoryview(memory), f"u{itemsize}").reshape(shape)
