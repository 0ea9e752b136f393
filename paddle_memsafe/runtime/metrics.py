"""A service's figures for Prometheus."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import psutil

from ..errors import require
from ..log import warn_once
from ..monitor.totals import Totals, service_totals
from ..probes.host import HostMemory
from ..terms import Code, DeviceKind, Refusal
from .calls import CallOutcome

if TYPE_CHECKING:
    from prometheus_client import Metric

__all__ = ["ServiceCollector", "metrics"]

_PREFIX = "paddle_memsafe_"
_FINDINGS = (Code.LEAK, Code.SPIKE, Code.OOM, Code.PROCESS_KILLED, Code.UNPROTECTED)


def metrics() -> ServiceCollector:
    """A `prometheus_client` collector. Its figures are those of the whole service, whichever worker is asked."""
    require("prometheus_client", '"paddle_memsafe[metrics]"')
    return ServiceCollector()


class ServiceCollector:
    def collect(self) -> Iterator[Metric]:
        try:
            with service_totals() as totals:
                totals.drop_dead_workers()
        except OSError as error:  # zeros would say that nothing has happened
            warn_once(f"the calls of this service cannot be counted ({error})", "no totals")
        else:
            yield from _counters(totals)
            yield from _gauges(totals)
        yield from _limit()


def _counters(totals: Totals) -> Iterator[Metric]:
    """Known labels start at 0, since a rate misses the first rise of a series that did not exist."""
    from prometheus_client.core import CounterMetricFamily

    for name, label, known, counts, meaning in (
        ("calls", "outcome", CallOutcome, totals.calls, "Calls of deployed pipelines"),
        ("refusals", "kind", Refusal, totals.refusals, "Calls that raised BudgetError"),
        ("adjustments", "adjustment", (), totals.adjustments, "Calls that were made to fit in this way"),
        ("findings", "code", _FINDINGS, totals.findings, "Findings that were recorded, and workers that were killed"),
    ):
        family = CounterMetricFamily(_PREFIX + name, meaning, labels=[label])
        for value, count in {**dict.fromkeys(map(str, known), 0), **counts}.items():
            family.add_metric([value], count)
        yield family
    yield CounterMetricFamily(f"{_PREFIX}waited_seconds", "Time that calls have queued for memory", totals.waited)


def _gauges(totals: Totals) -> Iterator[Metric]:
    from prometheus_client.core import GaugeMetricFamily

    yield GaugeMetricFamily(f"{_PREFIX}call_peak_bytes", "The most host memory of one worker in a call", totals.peak)
    yield GaugeMetricFamily(f"{_PREFIX}workers", "Living processes that have made a call", len(totals.workers))
    memory = GaugeMetricFamily(f"{_PREFIX}workers_memory_bytes", "What those processes hold", labels=["device"])
    memory.add_metric([str(DeviceKind.CPU)], sum(_resident(int(pid)) for pid in totals.workers))
    if on_cards := sum(size for _, _, size in totals.workers.values()):
        memory.add_metric([str(DeviceKind.GPU)], on_cards)
    yield memory


def _limit() -> Iterator[Metric]:
    from prometheus_client.core import GaugeMetricFamily

    limit = HostMemory().shared_limit()
    yield GaugeMetricFamily(f"{_PREFIX}memory_limit_bytes", "Host memory of the container or machine", limit.total)
    yield GaugeMetricFamily(f"{_PREFIX}memory_used_bytes", "How much of that is in use", limit.total - limit.free)


def _resident(pid: int) -> int:
    with suppress(psutil.Error):
        return int(psutil.Process(pid).memory_info().rss)
    return 0
