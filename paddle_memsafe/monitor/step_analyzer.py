"""Looks for spikes and leaks in a loop's steps, and for what holds the leaked memory."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..diagnose.trends import PLACES, Growth, LeakDetector, SpikeDetector, leak_finding, spike_finding
from ..findings import Finding
from ..records.lines import Step
from ..terms import Phase, Series, Sizes
from .holders import Holdings, graph_holders, growing_holder

__all__ = ["Boundary", "StepAnalyzer"]

_LEAST_STEPS_BETWEEN_COUNTS = 5
_SMOOTHING = 0.2  # the weight of the newest steps in `step_seconds`

Boundary = tuple["Step | None", Sizes, "Step | None", Sizes]
"""The moment between two steps: the step that ended, its transient memory, the step that began, and the sizes then.

It is a plain tuple because one is made at every step.
"""


class _Suspicion(NamedTuple):
    """Growth that has been seen. Its holder is known once the holdings have been counted a second time."""

    growth: Growth
    first_count: Holdings
    counted_at_step: int

    @property
    def due_at_step(self) -> int:
        return self.counted_at_step + max(_LEAST_STEPS_BETWEEN_COUNTS, self.growth.steps // 32)


class StepAnalyzer:
    """`count_holdings` tallies what Python objects hold. `room_for` gives the bytes that a series can still grow by."""

    def __init__(self, count_holdings: Callable[[], Holdings], room_for: Callable[[Series], int | None]) -> None:
        self.steps = 0
        """How many steps have been analysed."""
        self.step_seconds = 0.0
        """The usual length of a step."""
        self._count_holdings = count_holdings
        self._room_for = room_for
        self._leaks: dict[str, LeakDetector] = defaultdict(LeakDetector)
        self._spikes: dict[str, SpikeDetector] = defaultdict(SpikeDetector)
        self._suspicions: list[_Suspicion] = []

    def analyse(self, boundaries: Sequence[Boundary], seconds: float, worker_bytes: int) -> list[Finding]:
        """Take the boundaries of the last `seconds`, and return what they show."""
        if all(ended and begun and ended.phase == begun.phase for ended, _, begun, _ in boundaries):
            weight = _SMOOTHING if self.step_seconds else 1
            self.step_seconds += weight * (seconds / len(boundaries) - self.step_seconds)
        findings, growths = [], []
        for ended, transient, begun, baseline in boundaries:
            if ended and (series := self._spikes[ended.phase].add(transient, math.prod(ended.shape or ()))):
                when = f"in {ended.phase} step {ended.number}"
                findings.append(spike_finding(PLACES[series], transient[series], ended.sample, when))
            self.steps += bool(begun)
            if begun and begun.phase != Phase.EVAL:  # a metric keeps its results until the evaluation ends
                sizes = {**baseline, Series.WORKERS: worker_bytes}
                if growth := self._leaks[begun.phase].add(sizes, math.prod(begun.shape or ())):
                    growths.append(growth)
        self._suspicions += [_Suspicion(growth, self._holdings_for(growth), self.steps) for growth in growths]
        if self._suspicions and self.steps >= self._suspicions[0].due_at_step:
            findings.append(self._leak(self._suspicions.pop(0)))
        return findings

    def finish(self) -> list[Finding]:
        """Report the leaks that were still waiting for their second count."""
        suspicions, self._suspicions = self._suspicions, []
        return [self._leak(suspicion) for suspicion in suspicions]

    def _holdings_for(self, growth: Growth) -> Holdings:
        return {} if growth.series is Series.WORKERS else self._count_holdings()  # workers are other processes

    def _leak(self, suspicion: _Suspicion) -> Finding:
        growth, before, counted_at_step = suspicion
        after = self._holdings_for(growth)
        holder = growing_holder(before, after, growth.per_step * max(1, self.steps - counted_at_step))
        room = self._room_for(growth.series)
        return leak_finding(growth, room, self.step_seconds, holder, graph_holders(before, after))
