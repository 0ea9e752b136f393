"""A device as deployed models see it: what is free there, and where their calls wait for it."""

from __future__ import annotations

import os

from ....guards.ledger import Ledger
from ....guards.sharing import BudgetGate
from ....probes.allocator import Allocator
from ....probes.budget import MemorySource, memory_source
from ....probes.gpu import GpuMemory
from ....probes.readings import MemoryLimit
from ....runtime import current
from ....terms import DeviceKind
from .idle_memory import CardIdleMemory, HostIdleMemory, IdleMemory
from .queues import ServiceGate, SharedMemory, host_ledger

__all__ = ["Device", "device_named"]


class Device:
    """`name` is Paddle's, such as `cpu` or `gpu:1`."""

    def __init__(self, name: str) -> None:
        import paddle

        self.allocator = Allocator(paddle, name)
        self.idle_memory = current().state(IdleMemory).on(self.allocator)
        source = memory_source(name, self.allocator)
        ledger = _ledger_of(source, self.allocator.device_name)
        self.memory = SharedMemory(_ReclaimableMemory(source, self.idle_memory), ledger)
        threads = current().state(BudgetGate).for_device(self.allocator.device_name)
        self.gate = ServiceGate(threads, ledger, self.memory)


class _Devices:
    def __init__(self) -> None:
        self.by_name: dict[str, Device] = {}


def device_named(name: str) -> Device:
    known = current().state(_Devices).by_name
    return known.get(name) or known.setdefault(name, Device(name))


def _ledger_of(source: MemorySource, device: str) -> Ledger:
    """Without a UUID, only processes that were shown the same cards are known to mean the same one by a number."""
    if not isinstance(source, GpuMemory):
        return host_ledger()
    shown = sorted(item for item in os.environ.items() if item[0].endswith("VISIBLE_DEVICES"))
    return Ledger(source.uuid() or f"{device} {shown}", lambda: source.limit().free, is_host=False)


class _ReclaimableMemory:
    """A device's `MemorySource`, whose cache includes what each predictor on that device keeps from its earlier calls."""

    def __init__(self, source: MemorySource, idle_memory: HostIdleMemory | CardIdleMemory) -> None:
        self._source = source
        self._idle_memory = idle_memory

    @property
    def device(self) -> DeviceKind:
        return self._source.device

    def limit(self) -> MemoryLimit:
        return self._source.limit()

    def release_cache(self) -> None:
        self._idle_memory.return_all()
