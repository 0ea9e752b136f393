"""Follows a data loader's worker processes: which are alive, and which sample each is loading."""

from __future__ import annotations

import atexit
import os
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.process import BaseProcess
from typing import Any

from ..monitor.channel import Channel, LoadingNote
from ..monitor.messages import LoaderSpike, Origin, WorkerDied
from ..probes.process import OwnMemory, peak_rss
from ..sizes import GIB, MIB
from ..terms import SampleName
from .core import current, settings

__all__ = ["WatchedDataset", "WorkerStart", "Workers"]

_WARM_UP_SAMPLES = 2  # a worker's first samples set its usual size
_LEAST_SPIKE = 256 * MIB
_LEAST_SPIKE_IN_WARM_UP = GIB


class Workers:
    """The workers that this process has started. Get it with `Runtime.state`."""

    def __init__(self) -> None:
        self._origins: dict[BaseProcess, Origin] = {}
        current().cleanup.callback(atexit.unregister, self.report_deaths)

    def add(self, processes: Iterable[BaseProcess]) -> None:
        self._origins.update(dict.fromkeys(processes, current().origin()))
        # Exit handlers run last first, and this one must run before those of the loader that has just started.
        atexit.unregister(self.report_deaths)
        atexit.register(self.report_deaths)

    def pids(self, is_fed_by: Callable[[Origin], bool]) -> list[int]:
        """Reads no exit status: only the main thread may collect a child, or the loader would miss its death."""
        return [worker.pid for worker, origin in list(self._origins.items()) if worker.pid and is_fed_by(origin)]

    def report_deaths(self) -> None:
        """Send a message for each worker that a signal has killed. SIGTERM is how a loader itself ends them."""
        for worker in list(self._origins):
            with suppress(ValueError, AssertionError):  # closed, or not a child of this process
                status = worker.exitcode
                origin = None if status is None else self._origins.pop(worker, None)
                if origin and status and status < 0 and status != -signal.SIGTERM:
                    Channel.shared().send(WorkerDied(origin, worker.pid or 0, -status))


class WorkerStart:
    """A loader's `worker_init_fn`, made in the loop's thread. It gives the worker that thread's settings.

    A worker that is spawned has inherited no patches, so it calls `install_patches`, which must be picklable.
    `users_function` is the `worker_init_fn` that this one replaces.
    """

    def __init__(self, install_patches: Callable[[], None], users_function: Callable[[int], None] | None) -> None:
        self._install_patches = install_patches
        self._users_function = users_function
        self._settings = settings()
        self._origin = current().origin()
        Channel.shared()  # made now, so that every worker inherits the same one

    def __call__(self, worker_id: int) -> None:
        current().layers.adopt(self._settings)
        current().loader_owner.set(self._origin)
        self._install_patches()
        if self._users_function:
            self._users_function(worker_id)


class _LoadedSamples:
    count = 0


class WatchedDataset:
    """Stands in for a data set while one batch is fetched. It notes each sample's name, and any spike in memory."""

    def __init__(self, dataset: Any, name_of: Callable[[Any, Any], SampleName], note: LoadingNote) -> None:
        self._dataset = dataset
        self._name_of = name_of
        self._note = note
        self._origin = current().origin()

    def __getitem__(self, index: Any) -> Any:
        name = self._name_of(self._dataset, index)
        self._note.write(name)
        if self._origin.pid == os.getpid():  # in the trainer's process, whose memory would be taken for the sample's
            return self._dataset[index]
        peak_before = peak_rss()
        item = self._dataset[index]
        peak, loaded = peak_rss(), current().state(_LoadedSamples)
        loaded.count += 1
        least = _LEAST_SPIKE if loaded.count > _WARM_UP_SAMPLES else _LEAST_SPIKE_IN_WARM_UP
        if peak - peak_before > least and (transient := peak - OwnMemory().rss()) > least:
            Channel.shared().send(LoaderSpike(self._origin, name, transient))
        return item
