"""Checksums of Paddle's tensors."""

from __future__ import annotations

import ctypes
import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..aliases import alias
from ..protocols import Tensor

__all__ = ["are_same", "checksum", "size_in_bytes"]

_COLUMNS = 1021  # a prime, so that rows do not line up with those of a feature map
_INTEGER_OF_SIZE = {1: "uint8", 2: "int16"}


def size_in_bytes(tensor: Tensor) -> int:
    return int(math.prod(tensor.shape) * tensor.element_size())


def checksum(tensor: Tensor) -> Any:
    """A summary of a tensor's bits, for `are_same`.

    The bits are read as a table of integers, and each row and each column is added up. So a change of one bit shows,
    and so do the same values in another order. It takes two passes over the memory, and on a GPU nothing waits for it.
    """
    if not tensor._is_initialized() or not size_in_bytes(tensor):
        return 0
    packed = alias(tensor).contiguous()
    return _checksum_on_device(packed) if _can_sum_in_place(tensor) else _checksum_on_host(packed)


def are_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether two lists of checksums are equal. It waits for the GPU once."""
    import paddle

    def on_host(checksums: Sequence[Any]) -> list[object]:
        return [each if isinstance(each, int) else list(each.shape) for each in checksums]

    if on_host(first) != on_host(second):
        return False
    on_device = [[each for each in checksums if not isinstance(each, int)] for checksums in (first, second)]
    return not on_device[0] or bool(paddle.equal_all(*map(paddle.concat, on_device)))


def _can_sum_in_place(tensor: Tensor) -> bool:
    import paddle

    flag = "FLAGS_use_stride_kernel"  # without it, Paddle cannot view floats as integers
    return bool(tensor.place.is_gpu_place() and paddle.get_flags(flag)[flag])


def _checksum_on_host(tensor: Tensor) -> int:
    """In NumPy, which adds integers ten times as fast as Paddle does on a CPU."""
    on_host = tensor if tensor.place.is_cpu_place() else tensor.cpu()
    buffer = (ctypes.c_char * size_in_bytes(on_host)).from_address(on_host.data_ptr())
    memory = np.frombuffer(memoryview(buffer), np.uint8)
    in_table = len(memory) - len(memory) % (_COLUMNS * 8)
    table = memory[:in_table].view(np.uint64).reshape(-1, _COLUMNS)
    return zlib.crc32(b"".join(part.tobytes() for part in (table.sum(axis=0), table.sum(axis=1), memory[in_table:])))


def _checksum_on_device(tensor: Tensor) -> Any:
    import paddle

    # Paddle 2.6 crashes on a view as a wider type.
    words = tensor.reshape([-1]).view(_INTEGER_OF_SIZE.get(tensor.element_size(), "int32"))
    words = words if words.dtype == paddle.int32 else words.astype("int32")
    in_table = len(words) - len(words) % _COLUMNS
    parts = [words[in_table:]] if in_table < len(words) else []
    if in_table:
        table = words[:in_table].reshape([-1, _COLUMNS])
        parts += [table.sum(axis=0, dtype="int32"), table.sum(axis=1, dtype="int32")]
    return paddle.concat(parts)
