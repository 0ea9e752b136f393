"""What stands in the autograd graph for a tensor that the backward pass will need."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ..aliases import alias
from .cards import PaddleCard

__all__ = ["SavedTensor"]


class _Storage:
    """The `Storage` of the `Offloader`. Each time that it is saved, it gets one more of its `tensors`."""

    def __init__(self, card: PaddleCard, key: object, size: int) -> None:
        self.card, self.key, self.size = card, key, size
        self._memory = key
        self.born = 0
        self.is_on_card, self.has_host_copy = True, False
        self.tensors: list[Any] = []
        """After a move they hold no memory, and only count the changes that are made in place."""
        self._moved: set[int] = set()
        """Indices of `tensors`."""
        self._on_host: Any = None
        self._brought_back: Any = None
        self._wait: Callable[[], None] | None = None

    def __del__(self) -> None:
        self._finish_copy()

    def move_out(self) -> None:
        self._finish_copy()
        if not self.has_host_copy:
            self._copy_to_host()
        self._brought_back, self.is_on_card, self.has_host_copy = None, not self._moved, True

    def _copy_to_host(self) -> None:
        """A tensor that has since lost this memory, or been given other memory, stays as it is."""
        indices = [index for index, tensor in enumerate(self.tensors) if _memory_of(tensor) == self._memory]
        if indices:
            self._on_host = self.card.link.to_host(self.tensors[indices[0]])
        for index in indices:
            self.tensors[index] = _without_memory(self.tensors[index])
            self._moved.add(index)
        self.key = id(self)  # its old address may be given to another tensor

    def bring_back(self) -> None:
        self._brought_back, self._wait = self.card.link.to_card(self._on_host)
        self.is_on_card = True

    def values(self, index: int) -> Any:
        self._finish_copy()
        return self._brought_back if index in self._moved else self.tensors[index]

    def _finish_copy(self) -> None:
        if self._wait:
            self._wait()
            self._wait = None


class SavedTensor:
    """Without a `card`, it only holds the tensor. So it does for weights, and for a view into a larger tensor."""

    __slots__ = ("_index", "_storage", "_tensor", "_version")

    def __init__(self, tensor: Any, card: PaddleCard | None) -> None:
        self._version = tensor.inplace_version
        self._tensor = tensor.detach()  # with its history, it would keep its own graph alive
        self._storage: _Storage | None = None
        if card and (key := _memory_of(tensor)):
            found = card.offloader.find(key)
            storage = self._storage = found if isinstance(found, _Storage) else _Storage(card, key, key[1])
            self._index = len(storage.tensors)
            storage.tensors.append(self._tensor)
            self._tensor = None
            card.offloader.add(storage)

    def is_unchanged(self) -> bool:
        return bool(self._held().inplace_version == self._version)

    def _held(self) -> Any:
        return self._storage.tensors[self._index] if self._storage else self._tensor

    def take(self, is_last_time: bool) -> Any:
        """A tensor on the saved memory. Paddle takes only that memory from it, and knows the shape itself."""
        storage = self._storage
        tensor = self._held()
        if tensor is None:
            raise RuntimeError("a second backward pass has met a graph that the first freed; give it retain_graph=True")
        if not self.is_unchanged():  # Paddle leaves this check out when there are hooks
            raise RuntimeError(
                "a tensor that the backward pass needs has been modified by an inplace operation. "
                f"Its version is {tensor.inplace_version}, but {self._version} was saved"
            )
        if storage:
            storage.card.offloader.need(storage)
            tensor = storage.values(self._index)
            storage.card.offloader.keep(storage)
        if is_last_time:  # Paddle keeps this object until the loss is dropped
            self._storage = self._tensor = None
        return alias(tensor._local_value() if tensor.is_dist() else tensor)


def _memory_of(tensor: Any) -> tuple[int, int, object] | None:
    """Its address, bytes and type. None unless its values are one run of bytes, from the start of its memory."""
    if not (tensor.is_dense() and tensor._is_initialized()) or tensor._offset() or not tensor.is_contiguous():
        return None
    size = math.prod(tensor.shape) * tensor.element_size()
    return (tensor.data_ptr(), size, tensor.dtype) if size else None


def _without_memory(tensor: Any) -> Any:
    """A tensor that shares only this one's count of changes in place."""
    other = alias(tensor)
    other.get_tensor()._clear()
    return other
