"""A second tensor on the same memory, for saved-tensor hooks."""

from __future__ import annotations

from .protocols import Tensor

__all__ = ["alias"]


def alias(tensor: Tensor) -> Tensor:
    """Another tensor on the same memory, and with the same count of changes in place.

    Paddle empties the one that it is handed, and `detach` would share that fate.
    """
    import paddle

    return paddle.Tensor(value=tensor.get_tensor(), place=tensor.place)  # any other place would mean a copy
