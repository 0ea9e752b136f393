"""Sees into every `paddle.io.DataLoader`: which samples a batch holds, and which one each worker has in hand."""

from __future__ import annotations

import atexit
import copy
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..monitor.board import Board, Slot
from ..probes.process import OwnMemory, peak_rss
from ..sizes import GIB, MIB
from . import state
from .patching import Patch
from .samples import input_shape, names_by_image_id, sample_name

__all__ = ["PATCHES", "Batch", "listeners", "note_deaths", "trainer_pid", "worker_pids"]


@dataclass(frozen=True)
class Batch:
    samples: list[str | int]
    shape: list[int] | None


listeners: list[Callable[[Batch | BaseException], None]] = []
"""The last of these hears of each batch that a loader hands out, and of each exception, `StopIteration` included."""

_MOST_NAMED = 16
_workers: list[Any] = []


def worker_pids() -> list[int]:
    """Reads no exit status: only the main thread may collect a child, or Paddle would miss its death."""
    return [worker.pid for worker in list(_workers)]


def trainer_pid() -> int:
    """The process that this one loads for, which may be itself."""
    return _Watched.trainer or os.getpid()


def note_deaths() -> None:
    """Post each worker that a signal has killed. SIGTERM is how a loader itself ends them."""
    for worker in list(_workers):
        with suppress(ValueError, AssertionError):  # closed, or not a child of this process
            code = worker.exitcode
            if code is not None:
                _workers.remove(worker)
                if code < 0 and code != -15:
                    Board.shared().post("death", pid=worker.pid, signal=-code, trainer=os.getpid(), time=time.time())


class _Tap:
    """A batch sampler that remembers what it has drawn. Loaders hand batches out in that order."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.drawn: deque[Any] = deque()

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        self.drawn.clear()
        return self.follow(iter(self._sampler))

    def follow(self, batches: Iterator[Any]) -> Iterator[Any]:
        for indices in batches:
            self.drawn.append(indices)
            yield indices


def _init(stock: Callable[..., None], self: Any, loader: Any) -> None:
    stock(self, loader)
    self._batch_sampler = _Tap(self._batch_sampler)
    self._sampler_iter = self._batch_sampler.follow(self._sampler_iter)


def _init_workers(stock: Callable[..., None], self: Any) -> None:
    note_deaths()
    Board.shared()  # before any worker starts, so that all inherit it
    self._worker_init_fn = _WorkerStart(self._worker_init_fn)
    stock(self)
    _workers.extend(self._workers)
    atexit.unregister(note_deaths)
    atexit.register(note_deaths)


class _WorkerStart:
    """Carries the patches and settings into a worker that is spawned, and so has inherited none."""

    def __init__(self, then: Callable[[int], None] | None) -> None:
        self._then = then
        self._state = state.snapshot()

    def __call__(self, worker_id: int) -> None:
        state.restore(self._state)
        _Watched.trainer, _Watched.loaded = os.getppid(), 0
        if self._then:
            self._then(worker_id)


def _next(stock: Callable[..., Any], self: Any) -> Any:
    try:
        data = stock(self)
    except BaseException as error:
        note_deaths()
        if listeners:
            listeners[-1](error)
        raise
    drawn = getattr(self._batch_sampler, "drawn", None)
    indices = drawn.popleft() if drawn else None
    if listeners:
        listeners[-1](_describe(self._dataset, indices, data))
    return data


def _describe(dataset: Any, indices: Any, data: Any) -> Batch:
    try:
        if indices is None:
            return Batch(names_by_image_id(dataset, data), input_shape(data))
        indices = indices[:_MOST_NAMED] if hasattr(indices, "__len__") else [indices]
        return Batch([sample_name(dataset, index) for index in indices if index is not None], input_shape(data))
    except Exception:  # a batch of a kind not foreseen is still a step
        return Batch([], None)


class _Watched:
    """Stands in for the data set while one batch is fetched."""

    trainer = 0
    """In a worker, the process that it loads for."""
    loaded = 0

    def __init__(self, dataset: Any, slot: Slot, board: Board) -> None:
        self._dataset, self._slot, self._board = dataset, slot, board

    def __getitem__(self, index: Any) -> Any:
        name = sample_name(self._dataset, index)
        self._slot.hold(name)
        if not self.trainer:  # a thread of the trainer, whose own memory would be taken for the sample's
            return self._dataset[index]
        before = peak_rss()
        item = self._dataset[index]
        _Watched.loaded += 1
        # The first samples set the level that is usual.
        least, peak = (256 * MIB if self.loaded > 2 else GIB), peak_rss()
        if peak - before > least and (excess := peak - OwnMemory().rss()) > least:
            self._board.post("spike", sample=name, bytes=excess, trainer=self.trainer, time=time.time())
        return item


def _fetch(stock: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    board, fetcher = Board.shared(), copy.copy(self)
    with Slot(board) as slot:
        fetcher.dataset = _Watched(self.dataset, slot, board)
        return stock(fetcher, *args, **kwargs)


_ITER, _PROTECTS = "paddle.io.dataloader.dataloader_iter", "sample names in records and findings"
_watching = state.active("monitor")
PATCHES = [
    Patch(
        _ITER, "_DataLoaderIterBase.__init__", "self loader", _init, _PROTECTS, state.active("enable"), "_sampler_iter"
    ),
    Patch(_ITER, "_DataLoaderIterMultiProcess._init_workers", "self", _init_workers, _PROTECTS, uses="_worker_init_fn"),
    Patch(_ITER, "_DataLoaderIterMultiProcess.__next__", "self", _next, _PROTECTS),
    Patch(_ITER, "_DataLoaderIterSingleProcess.__next__", "self", _next, _PROTECTS),
    Patch("paddle.io.dataloader.fetcher", "_MapDatasetFetcher.fetch", "self ...", _fetch, _PROTECTS, _watching),
]
