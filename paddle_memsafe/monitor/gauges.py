"""All the probes behind one face that never raises."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Callable, Collection
from typing import Any

from ..errors import warn_once
from ..probes.host import HostProbe
from ..probes.nvml import Card
from ..probes.process import WorkerMemory
from ..sizes import MIB

__all__ = ["Gauges"]

_HEARTBEAT = 10.0


class Gauges:
    """Reads what surrounds a process: the host, its workers and its card. A probe that fails is dropped."""

    def __init__(self, host: HostProbe | None = None, card: Card | None = None) -> None:
        self.host = host or HostProbe()
        self.card = card
        self.latest: dict[str, Any] = {}
        self.worker_sizes: dict[int, deque[int]] = {}
        """The last few resident sizes of recent workers, dead ones included."""
        self._workers = WorkerMemory()
        self._broken: set[str] = set()
        self._written: dict[str, Any] = {}
        self._written_at = -_HEARTBEAT
        self._oom_kills = self.ask("OOM counter", self.host.cgroup.oom_kills, None)

    def ask(self, name: str, probe: Callable[[], Any], otherwise: Any) -> Any:
        if name not in self._broken:
            try:
                return probe()
            except MemoryError:  # the probe is sound; there is just no room for its answer now
                pass
            except Exception as error:
                self._broken.add(name)
                warn_once(f"the {name} probe failed ({type(error).__name__}: {error}); the run goes on without it")
        return otherwise

    def read_workers(self, pids: Collection[int]) -> None:
        workers = self.ask("worker", lambda: self._workers.read(pids), [])
        for worker in workers:
            self.worker_sizes.setdefault(worker["pid"], deque(maxlen=40)).append(worker["rss"])
        for pid in [pid for pid in self.worker_sizes if pid not in pids][:-64]:
            del self.worker_sizes[pid]
        self.latest = {**self.latest, "workers": sum(worker["private"] for worker in workers), "each_worker": workers}

    def read_surroundings(self, own_pids: Collection[int] = ()) -> None:
        card = self.card
        on_card = self.ask("NVML", lambda: card.read(own_pids or [os.getpid()]), {}) if card else {}
        self.latest = {**self.latest, **self.ask("host", self.host.read, {}), **on_card}

    def tick(self, own: dict[str, int]) -> dict[str, Any] | None:
        """The values for a tick line, if memory has moved or the record has long been silent."""
        values, now = {**self.latest, **own}, time.monotonic()
        moved = any(
            abs(value - self._written.get(key, 0)) > max(16 * MIB, 0.02 * value)
            for key, value in values.items()
            if isinstance(value, int)
        )
        if not moved and now - self._written_at < _HEARTBEAT:
            return None
        self._written, self._written_at = values, now
        return values

    def oom_kills(self) -> int | None:
        """How far the kernel's counter has risen since this object was made."""
        now = self.ask("OOM counter", self.host.cgroup.oom_kills, None)
        return None if now is None or self._oom_kills is None else now - self._oom_kills

    def free(self, series: str) -> int | None:
        """Bytes left for a series to grow into."""
        if series == "gpu":
            return self.latest.get("card_free")
        return self.ask("host", lambda: self.host.room().free, None)
