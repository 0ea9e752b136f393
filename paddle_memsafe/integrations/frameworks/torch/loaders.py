"""Sees into every `torch.utils.data.DataLoader`: which samples a batch holds, and which one each worker is loading."""

from __future__ import annotations

import copy
import functools
from collections import deque
from collections.abc import Callable
from typing import Any

from ....monitor.channel import Channel, LoadingNote
from ....runtime import Patch, current, when_on
from ....runtime.batches import Batch
from ....runtime.rewiring import temporary_attr
from ....runtime.workers import WatchedDataset, Workers, WorkerStart
from ... import enable, patch_frameworks
from ...shared.samples import describe_batch, sample_name
from .steps import Passes

__all__ = ["PATCHES"]

_DRAWN = "_memsafe_drawn"
"""An iterator's attribute: the indices of the batches that it has asked for, and not yet handed out."""


def _reset(stock: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    """Persistent workers start each pass with this, and drop the batches that they had loaded ahead."""
    vars(self).pop(_DRAWN, None)
    stock(self, *args, **kwargs)


def _next_index(stock: Callable[..., Any], self: Any) -> Any:
    indices = stock(self)
    vars(self).setdefault(_DRAWN, deque()).append(indices)
    return indices


def _start_workers(stock: Callable[..., None], self: Any, loader: Any) -> None:
    workers = current().state(Workers)
    workers.report_deaths()
    current().state(Passes).open_loop_if_none()
    start = WorkerStart(enable if current().is_protecting else patch_frameworks, loader.worker_init_fn)
    with temporary_attr(loader, "worker_init_fn", start):
        stock(self, loader)
    workers.add(self._workers)


def _next_batch(stock: Callable[..., Any], self: Any) -> Any:
    runtime = current()
    passes = runtime.state(Passes)
    passes.open_loop_if_none()
    try:
        data = stock(self)
    except StopIteration:
        passes.note_end(self._dataset)
        for loop in runtime.loops.innermost():
            loop.pause()
        raise
    except BaseException as error:
        _take_indices(self)
        runtime.state(Workers).report_deaths()
        for loop in runtime.loops.innermost():
            loop.explain(error)
        raise
    indices = _take_indices(self)
    if loops := runtime.loops.innermost():
        passes.note_batch(self._dataset)
        batch = describe_batch(self._dataset, indices, data) if getattr(self, "_in_order", True) else Batch()
        for loop in loops:
            loop.take_batch(batch, passes.position)
    return data


def _take_indices(iterator: Any) -> Any:
    drawn = vars(iterator).get(_DRAWN)
    return drawn.popleft() if drawn else None


def _fetch(stock: Callable[..., Any], self: Any, indices: Any) -> Any:
    if not current().loader_owner.get():  # no worker, so the sample cannot take another process down
        return stock(self, indices)
    with LoadingNote(Channel.shared()) as note:
        if self.auto_collation and _loads_whole_batches(self.dataset):
            note.write(f"a batch that starts with {sample_name(self.dataset, next(iter(indices), None))}")
            return stock(self, indices)
        fetcher = copy.copy(self)
        fetcher.dataset = WatchedDataset(self.dataset, sample_name, note)
        return stock(fetcher, indices)


def _loads_whole_batches(dataset: Any) -> bool:
    """A `Subset` has `__getitems__` too, but only passes each index on."""
    while type(dataset).__name__ == "Subset" and type(dataset).__module__.startswith("torch."):
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))


_PROTECTS = "sample names in records and findings"
_patch = functools.partial(Patch, "torch.utils.data.dataloader", protects=_PROTECTS, when=when_on("enable"))
PATCHES = [
    _patch("_BaseDataLoaderIter._reset", "self loader ...", _reset),
    _patch("_BaseDataLoaderIter._next_index", "self", _next_index),
    _patch("_BaseDataLoaderIter.__next__", "self", _next_batch),
    _patch("_MultiProcessingDataLoaderIter.__init__", "self loader", _start_workers, uses="worker_init_fn _workers"),
    Patch(
        "torch.utils.data._utils.fetch", "_MapDatasetFetcher.fetch", "self ...", _fetch, _PROTECTS, when_on("monitor")
    ),
]
