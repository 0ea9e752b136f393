"""Copies a tensor between one card and the host, in the quickest way that the card offers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .....shortages import shortage_of

__all__ = ["Link"]


def _no_wait() -> None:
    pass


class Link:
    """A GPU gets pinned host memory. On Paddle 3 it also copies in a second stream, while it computes."""

    def __init__(self, place: Any) -> None:
        import paddle

        self._paddle, self._place = paddle, place
        loader = getattr(paddle.framework.core, "AsyncLoad", None)
        task = getattr(paddle.framework.core, "AsyncLoadTask", None)
        self._loader = loader() if place.is_gpu_place() and loader and hasattr(task, "cpu_wait") else None

    @property
    def is_asynchronous(self) -> bool:
        return self._loader is not None

    def to_host(self, tensor: Any) -> Any:
        """It waits for the copy, since the card's memory is wanted at once."""
        if self._place.is_gpu_place():
            try:
                return self._to_pinned(tensor)
            except Exception as error:  # Paddle pins at most half of the RAM
                if not shortage_of(error):
                    raise
        return tensor._copy_to(self._paddle.CPUPlace(), True)

    def to_card(self, copy: Any) -> tuple[Any, Callable[[], None]]:
        """The tensor, and a function that must be called before it is read, and before either tensor is freed."""
        if self._loader and copy.place.is_cuda_pinned_place():
            tensor = self._paddle.Tensor()
            return tensor, self._loader.reload(tensor, copy).cpu_wait
        return copy._copy_to(self._place, True), _no_wait

    def _to_pinned(self, tensor: Any) -> Any:
        if not self._loader:
            return tensor._copy_to(self._paddle.CUDAPinnedPlace(), True)
        copy = self._paddle.Tensor()
        self._loader.offload(copy, tensor).cpu_wait()
        return copy
