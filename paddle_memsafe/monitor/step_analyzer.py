"""Looks for spikes and leaks in a loop's steps."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from ..diagnose.evidence import Evidence
from ..diagnose.spikes import spike_finding
from ..diagnose.trends import PLACES, SpikeDetector
from ..findings import Finding
from ..records.lines import Step
from ..terms import Series, Sizes
from .leak_watch import Inspector, LeakWatch

__all__ = ["Boundary", "StepAnalyzer"]

_SMOOTHING = 0.2  # the weight of the newest steps in `step_seconds`
_RSS = Series.RSS
_WORKERS = Series.WORKERS

Boundary = tuple["Step | None", Sizes, bool, "Step | None", Sizes]
"""The moment between two steps: the step that ended, its transient memory, whether that may be a spike, the step that
began, and the sizes then.

It is a plain tuple because one is made at every step.
"""


class StepAnalyzer:
    def __init__(self, inspector: Inspector, evidence_of: Callable[[Step], Evidence]) -> None:
        self._evidence_of = evidence_of
        self.steps = 0
        """How many steps have been analysed."""
        self.step_seconds = 0.0
        """The usual length of a step."""
        self.leaks = LeakWatch(inspector)
        self._spikes: dict[str, SpikeDetector] = defaultdict(SpikeDetector)

    def analyse(
        self, boundaries: Sequence[Boundary], seconds: float, worker_bytes: int, file_bytes: int
    ) -> list[Finding]:
        """Take the boundaries of the last `seconds`, and return what they show.

        `file_bytes` of the resident size are pages of mapped files, which the system can take back. They are no leak.
        """
        if all(ended and begun and ended.phase == begun.phase for ended, _, _, begun, _ in boundaries):
            weight = _SMOOTHING if self.step_seconds else 1
            self.step_seconds += weight * (seconds / len(boundaries) - self.step_seconds)
        findings = []
        for ended, transient, may_be_spike, begun, baseline in boundaries:
            if ended and may_be_spike and (spike := self._spike_in(ended, transient)):
                findings.append(spike)
            if begun:
                self.steps += 1
                sizes = {**baseline, _WORKERS: worker_bytes, _RSS: baseline[_RSS] - file_bytes}
                self.leaks.add(begun.phase, begun.epoch, sizes, math.prod(begun.shape or ()))
        return findings + self.leaks.review(self.step_seconds)

    def _spike_in(self, step: Step, transient: Sizes) -> Finding | None:
        series = self._spikes[step.phase].add(transient, math.prod(step.shape or ()))
        if not series:
            return None
        when = f"in {step.phase} step {step.number}"
        return spike_finding(self._evidence_of(step), PLACES[series], transient[series], step.sample, when)
