"""Samples what surrounds a process: the host, its loader workers and its card."""

from __future__ import annotations

import math
import os
import time
from collections import deque
from collections.abc import Collection

from ..probes.host import HostMemory
from ..probes.nvml import NvmlDevice
from ..probes.process import WorkerMemory
from ..probes.readings import WorkerReading
from ..probes.several_cards import NvmlGroup
from ..records.lines import Tick
from ..sizes import MIB
from ..terms import DeviceKind, Series, Sizes
from .failsafe import Failsafe

__all__ = ["SystemSampler"]

_LONGEST_SILENCE = 10.0  # seconds, after which a tick is due even if nothing has moved
_LEAST_CHANGE = 16 * MIB
_LEAST_CHANGE_SHARE = 0.02
_READINGS_PER_WORKER = 40
_DEAD_WORKERS_KEPT = 64


class SystemSampler:
    """No method raises: a probe that fails is dropped, with one warning."""

    def __init__(self, host: HostMemory | None = None, card: NvmlDevice | None = None) -> None:
        self.host = host or HostMemory()
        self.card: NvmlDevice | NvmlGroup | None = card
        self.failsafe = Failsafe()
        self.latest: Sizes = {}
        """The last reading of each series. It is replaced and never changed, since two threads read it."""
        self.worker_history: dict[int, deque[int]] = {}
        """By pid, the last few resident sizes of recent workers, dead ones included."""
        self._worker_probe = WorkerMemory()
        self._workers: list[WorkerReading] = []
        self._last_tick: Sizes = {}
        self._last_tick_time = -math.inf
        self._oom_kills_at_start = self.failsafe.call("OOM counter", self.host.cgroup.oom_kills)

    def sample_workers(self, pids: Collection[int]) -> None:
        self._workers = self.failsafe.call("worker", lambda: self._worker_probe.read(pids)) or []
        for worker in self._workers:
            self.worker_history.setdefault(worker.pid, deque(maxlen=_READINGS_PER_WORKER)).append(worker.rss)
        dead = [pid for pid in self.worker_history if pid not in pids]
        for pid in dead[:-_DEAD_WORKERS_KEPT]:
            del self.worker_history[pid]
        self.latest = {**self.latest, Series.WORKERS: sum(worker.private for worker in self._workers)}

    def sample_devices(self, own_pids: Collection[int] = ()) -> None:
        """Read the host and the card. `own_pids`, by default this process, do not count as others on the card."""
        card = self.card
        readings = [
            self.failsafe.call("host", self.host.read),
            self.failsafe.call("NVML", lambda: card.read(own_pids or [os.getpid()])) if card else None,
        ]
        for reading in filter(None, readings):
            self.latest = {**self.latest, **reading.sizes()}

    def tick_if_due(self, own: Sizes) -> Tick | None:
        """A line with `own` and the latest readings, if memory has moved or the record has long been silent."""
        sizes, now = {**self.latest, **own}, time.monotonic()
        has_moved = any(
            abs(size - self._last_tick.get(series, 0)) > max(_LEAST_CHANGE, _LEAST_CHANGE_SHARE * size)
            for series, size in sizes.items()
        )
        if not has_moved and now - self._last_tick_time < _LONGEST_SILENCE:
            return None
        self._last_tick, self._last_tick_time = sizes, now
        return Tick(sizes, self._workers)

    def tick_soon(self) -> None:
        self._last_tick_time = -math.inf

    def oom_kills(self) -> int | None:
        """How many processes the kernel has killed for memory since this object was made."""
        now = self.failsafe.call("OOM counter", self.host.cgroup.oom_kills)
        return None if now is None or self._oom_kills_at_start is None else now - self._oom_kills_at_start

    def free(self, device: DeviceKind) -> int | None:
        """Bytes that no process holds."""
        if device == DeviceKind.GPU:
            return self.latest.get(Series.CARD_FREE)
        return self.failsafe.call("host", lambda: self.host.limit().free)
