"""The closer looks at its own process that a recorder takes when memory grows."""

from __future__ import annotations

import gc
from collections.abc import Mapping

from ..diagnose.trends import PLACES
from ..probes.heap import trim_heap
from ..terms import Series, Sizes
from .holders import Holdings, count_holdings, named_roots
from .step_sampler import StepSampler
from .system_sampler import SystemSampler

__all__ = ["OwnInspector"]


class OwnInspector:
    """`roots` are the named objects from which a holder is sought, before the calling code's variables."""

    def __init__(self, steps: StepSampler, system: SystemSampler, roots: Mapping[str, object]) -> None:
        self._steps = steps
        self._system = system
        self._roots = roots

    def count_holdings(self) -> Holdings:
        return self._system.failsafe.call("tensor holder", lambda: count_holdings(named_roots(self._roots))) or {}

    def room_for(self, series: Series) -> int | None:
        free = self._system.free(PLACES[series].device)
        if series is not Series.GPU:
            return free
        allocated, reserved = self._steps.baseline[Series.GPU], self._steps.baseline[Series.GPU_RESERVED]
        # What the framework has cached is free to this process.
        ceilings = [None if free is None else free + reserved, self._steps.gpu_ceiling()]
        return min((ceiling - allocated for ceiling in ceilings if ceiling), default=None)

    def collect_garbage(self, series: Series) -> tuple[int, Sizes]:
        """The heap is trimmed before the collection too, so that what was free already is not taken for garbage."""
        if series is Series.WORKERS:
            return 0, {}
        before = self._trimmed_sizes(series)
        gc.collect()
        after = self._trimmed_sizes(series)
        return before[series] - after[series], after

    def trim_heap(self) -> None:
        trim_heap()

    def _trimmed_sizes(self, series: Series) -> Sizes:
        if series is not Series.GPU:
            trim_heap()
        sizes = self._steps.read()
        return {**sizes, Series.RSS: sizes[Series.RSS] - self._steps.file_bytes()}  # as `StepAnalyzer` measures it
