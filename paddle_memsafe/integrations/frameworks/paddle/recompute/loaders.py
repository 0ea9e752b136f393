"""A loader that has no workers shares the global random streams of NumPy and Python with the model.

Such a loader draws from them in a thread of this process. So a stream that moved while a block ran does not prove that
the block drew from it, and rewinding it would change the loader's samples. Both are safe only between two batches.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .....runtime import Patch, current, when_on

__all__ = ["PATCHES", "Loaders"]


class Loaders:
    """Knows when the loaders' threads of this process are making a batch."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._busy: list[int] = []
        """The threads that are making a batch."""
        self._batches_begun = 0
        self._pauses: list[int] = []
        """The threads that have paused the loaders."""

    @contextmanager
    def making_a_batch(self) -> Iterator[None]:
        thread = threading.get_ident()
        with self._changed:
            self._changed.wait_for(lambda: not self._pauses or thread in self._busy + self._pauses)
            self._busy.append(thread)
            self._batches_begun += 1
        try:
            yield
        finally:
            with self._changed:
                self._busy.remove(thread)
                self._changed.notify_all()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Wait for the batches that are being made, and let no other begin."""
        thread = threading.get_ident()
        try:
            with self._changed:
                self._pauses.append(thread)
                self._changed.wait_for(lambda: not self._busy or thread in self._busy)
            yield
        finally:
            with self._changed:
                self._pauses.remove(thread)
                self._changed.notify_all()

    def watch(self) -> Callable[[], bool]:
        """Returns a function that tells whether a loader has been at work since this call."""
        with self._changed:
            was_busy, begun = bool(self._busy), self._batches_begun
        return lambda: was_busy or self._batches_begun != begun


def _fetch(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    import paddle

    if paddle.io.get_worker_info() is not None:  # a worker process, which has streams of its own
        return stock(*args, **kwargs)
    with current().state(Loaders).making_a_batch():
        return stock(*args, **kwargs)


_patch = functools.partial(Patch, "paddle.io.dataloader.fetcher", when=when_on("recompute"))
PATCHES = [
    _patch(f"{fetcher}.fetch", "self ...", _fetch, "recompute beside a loader that has no workers")
    for fetcher in ("_MapDatasetFetcher", "_IterableDatasetFetcher")
]
