"""Lets other guards hold a tensor for the backward pass in such a way that it can be offloaded."""

from __future__ import annotations

from typing import Any

from .....runtime import current
from .hooks import Hooks

__all__ = ["Parked", "can_park"]


def can_park() -> bool:
    return current().state(Hooks).is_armed


class Parked:
    def __init__(self, tensor: Any) -> None:
        self._saved = current().state(Hooks).save(tensor)
        self._shape, self._stop_gradient = list(tensor.shape), tensor.stop_gradient

    def is_unchanged(self) -> bool:
        return self._saved.is_unchanged()

    def take(self) -> Any:
        """The tensor, with no history. It can be taken once."""
        tensor = self._saved.take(is_last_time=True)
        tensor.get_tensor()._set_dims(self._shape)  # its memory may have been saved first in another shape
        tensor.stop_gradient = self._stop_gradient
        return tensor
