"""Measures the memory that a call of a Paddle network takes on its device."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ....guards.measured_cost import Probe
from ....guards.sharing import BudgetGate
from ....pricing import GPU_MARGIN
from ....probes.allocator import Allocator
from ....probes.budget import MemorySource, memory_source
from ....probes.host import HostMemory
from ....probes.readings import MemoryLimit
from ....runtime import current
from ....terms import Series
from .meter import metering
from .polling import polling_peak

__all__ = ["current_gate", "current_memory", "peak_of", "probe_of"]

_POLL_SECONDS = 5e-5


class _HostBesideLoaders(HostMemory):
    """A trainer's loader answers a failed allocation by using another sample, which would change the metric."""

    def limit(self) -> MemoryLimit:
        return replace(super().limit(), is_shared=True)


def current_memory() -> MemorySource:
    """The memory of the device that Paddle computes on."""
    import paddle

    allocator = Allocator(paddle)
    return _HostBesideLoaders() if allocator.device_name == "cpu" else memory_source(allocator.device_name, allocator)


def current_gate() -> BudgetGate:
    """The gate of the device that Paddle computes on."""
    import paddle

    return current().state(BudgetGate).for_device(paddle.get_device())


def peak_of(call: Callable[[], Any], allocator: Allocator | None = None) -> int | None:
    probe = probe_of(call, allocator)
    return probe.peak if probe else None


def probe_of(call: Callable[[], Any], allocator: Allocator | None = None) -> Probe | None:
    """The most that `call` adds to Paddle's allocator, with a margin on a GPU.

    A `Meter` follows the operators that Python calls. A thread also polls the count, to see inside an exported program
    and into cuDNN's workspace. Paddle's own peak counts too, if this call has raised it.

    On a device whose memory Paddle does not count, this returns None without running `call`. The host's count would
    miss nearly everything that the call allocates there.
    """
    import paddle

    allocator = allocator or Allocator(paddle)
    series = allocator.series
    if series is None:
        allocator.warn_if_not_counted()
        return None
    with metering(allocator, series) as meter:
        start, old_peak = meter.now(), allocator.peaks()[series]
        with polling_peak(lambda: allocator.sizes()[series], _POLL_SECONDS) as polled:
            call()
    new_peak = allocator.peaks()[series]
    peak = max(start, polled.bytes, meter.take_peak(), new_peak if new_peak > old_peak else 0) - start
    return Probe(int(peak * GPU_MARGIN) if series is Series.GPU else peak, meter.largest_softmax)
