"""Sees into every `paddle.io.DataLoader`: which samples a batch holds, and which one each worker is loading."""

from __future__ import annotations

import copy
import functools
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from ....monitor.channel import Channel, LoadingNote
from ....monitor.command import run_command
from ....runtime import Patch, current, is_on, when_on
from ....runtime.uncaught import send_shortage
from ....runtime.workers import WatchedDataset, Workers, WorkerStart
from ... import enable, patch_frameworks
from ...shared.samples import describe_batch, sample_name
from . import offload
from .offload.waiting_batches import keep_on_host, to_card
from .protocols import DataLoader
from .shared_memory import start_worker

__all__ = ["PATCHES"]

_MAX_PREFETCHED = 4096  # batches. No loader draws this far ahead, but after `disable` nothing empties the queue


class _RememberingSampler:
    """A batch sampler that remembers the indices that it has drawn. A loader hands batches out in that order."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.drawn: deque[Any] = deque(maxlen=_MAX_PREFETCHED)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        self.drawn.clear()
        return self.follow(iter(self._sampler))

    def follow(self, batches: Iterator[Any]) -> Iterator[Any]:
        for indices in batches:
            self.drawn.append(indices)
            yield indices


def _init_iterator(stock: Callable[..., None], self: Any, loader: DataLoader) -> None:
    stock(self, loader)
    if offload.is_wanted():
        keep_on_host(self)
    self._batch_sampler = _RememberingSampler(self._batch_sampler)
    self._sampler_iter = self._batch_sampler.follow(self._sampler_iter)


def _init_thread(stock: Callable[..., None], self: Any) -> None:
    """A loader without workers loads in a thread, which inherits whom it loads for."""
    with current().loader_owner.set_to(current().origin()):
        stock(self)


def _init_workers(stock: Callable[..., None], self: Any) -> None:
    workers = current().state(Workers)
    workers.report_deaths()
    if is_on("enable"):
        self._worker_init_fn = functools.partial(start_worker, self._worker_init_fn)
    self._worker_init_fn = WorkerStart(enable if current().is_protecting else patch_frameworks, self._worker_init_fn)
    stock(self)
    workers.add(self._workers)


def _next_batch(stock: Callable[..., Any], self: Any) -> Any:
    try:
        data = to_card(self, stock(self))
    except BaseException as error:
        current().state(Workers).report_deaths()
        for loop in current().loops.innermost():
            if isinstance(error, StopIteration):
                loop.pause()
            else:
                loop.explain(error)
        raise
    drawn = getattr(self._batch_sampler, "drawn", None)
    indices = drawn.popleft() if drawn else None
    for loop in current().loops.innermost():
        loop.take_batch(describe_batch(self._dataset, indices, data))
    return data


def _fetch(stock: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    fetcher = copy.copy(self)
    with LoadingNote(Channel.shared()) as note:
        fetcher.dataset = WatchedDataset(self.dataset, sample_name, note)
        return stock(fetcher, *args, **kwargs)


def _report_worker_error(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """A worker passes its error to the trainer, where Paddle fails to rebuild NumPy's and raises another."""
    if run_command():
        send_shortage(sys.exc_info()[1], pid=os.getppid())
    stock(*args, **kwargs)


_PROTECTS = "sample names in records and findings"
_patch = functools.partial(Patch, "paddle.io.dataloader.dataloader_iter", protects=_PROTECTS)
PATCHES = [
    _patch("_DataLoaderIterBase.__init__", "self loader", _init_iterator, when=when_on("enable"), uses="_sampler_iter"),
    _patch("_DataLoaderIterSingleProcess._init_thread", "self", _init_thread),
    _patch("_DataLoaderIterMultiProcess._init_workers", "self", _init_workers, uses="_worker_init_fn"),
    _patch("_DataLoaderIterMultiProcess.__next__", "self", _next_batch),
    _patch("_DataLoaderIterSingleProcess.__next__", "self", _next_batch),
    Patch(
        "paddle.io.dataloader.fetcher", "_MapDatasetFetcher.fetch", "self ...", _fetch, _PROTECTS, when_on("monitor")
    ),
    Patch(
        "paddle.io.dataloader.worker",
        "_WorkerException.__init__",
        "self ...",
        _report_worker_error,
        "post-mortems of loader workers",
    ),
]
