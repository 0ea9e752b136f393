"""A second tensor on the same memory, for saved-tensor hooks."""

from __future__ import annotations

from typing import Any

__all__ = ["alias"]


def alias(tensor: Any) -> Any:
    """Another tensor on the same memory. Paddle empties the one that it is handed, and `detach` would share that fate."""
    import paddle

    other = paddle.Tensor()
    other.get_tensor()._share_data_with(tensor.get_tensor())
    return other
