"""Notices a lack of memory that raises no error and only slows the run: a throttled container, or a card that spills."""

from __future__ import annotations

import platform
import sys
from collections.abc import Callable

from ..diagnose.advice import choices, fewer_workers, offer, smaller_batch, smaller_input
from ..diagnose.evidence import Evidence
from ..findings import Finding
from ..sizes import MIB, format_bytes
from ..terms import Code, Phase, Series, Severity, Sizes
from .system_sampler import SystemSampler

__all__ = ["SlowdownWatch"]

_AT_THE_LIMIT = 0.95
_FULL_CARD = 0.9
_LEAST_SPILL = 128 * MIB
_SECONDS_OF_SPILL = 5  # the card is read less often than the allocator, so the two can disagree for a moment
_NO_FALLBACK = (
    "To get an error in place of a slow run, set CUDA - Sysmem Fallback Policy to Prefer No Sysmem Fallback, "
    "in NVIDIA Control Panel."
)


def _has_windows_driver() -> bool:
    """WSL uses it too."""
    return sys.platform == "win32" or "microsoft" in platform.release().lower()


class SlowdownWatch:
    """Each kind is reported once."""

    def __init__(self, system: SystemSampler, evidence: Callable[[], Evidence]) -> None:
        self._system = system
        self._evidence = evidence
        self._throttlings = self._count_throttlings()
        self._sought = {Code.THROTTLED, Code.GPU_SPILL} if _has_windows_driver() else {Code.THROTTLED}
        self._spilling_since: float | None = None

    def review(self, own: Sizes, seconds: float) -> list[Finding]:
        """`own` are the sizes of the process, and `seconds` is the time by any steady clock."""
        sizes, findings = {**self._system.latest, **own}, []
        if Code.THROTTLED in self._sought and self._is_throttled(sizes):
            findings.append(_throttled(self._evidence(), sizes))
            self._sought.remove(Code.THROTTLED)
        if Code.GPU_SPILL in self._sought and self._has_kept_spilling(sizes, seconds):
            findings.append(_spill(self._evidence(), sizes))
            self._sought.remove(Code.GPU_SPILL)
        return findings

    def _count_throttlings(self) -> int:
        return self._system.failsafe.call("memory.high", self._system.host.cgroup.throttlings) or 0

    def _is_throttled(self, sizes: Sizes) -> bool:
        """The kernel's counter alone proves little: it also rises when only the page cache is trimmed."""
        if Series.HIGH_LIMIT not in sizes or sizes[Series.HIGH_USED] < _AT_THE_LIMIT * sizes[Series.HIGH_LIMIT]:
            return False
        return self._count_throttlings() > self._throttlings

    def _has_kept_spilling(self, sizes: Sizes, seconds: float) -> bool:
        if _spilled(sizes) < _LEAST_SPILL:
            self._spilling_since = None
            return False
        if self._spilling_since is None:
            self._spilling_since = seconds
        return seconds - self._spilling_since >= _SECONDS_OF_SPILL


def _spilled(sizes: Sizes) -> int:
    """What the framework holds beyond all that is on a full card. Other processes make the true figure larger."""
    if Series.CARD_LIMIT not in sizes or sizes[Series.CARD_USED] < _FULL_CARD * sizes[Series.CARD_LIMIT]:
        return 0
    return sizes.get(Series.GPU_RESERVED, 0) - sizes[Series.CARD_USED]


def _throttled(evidence: Evidence, sizes: Sizes) -> Finding:
    used, limit = sizes[Series.HIGH_USED], sizes[Series.HIGH_LIMIT]
    message = (
        f"The container uses {format_bytes(used)}, and its memory.high is {format_bytes(limit)}. The kernel slows "
        "the run down there, and does not kill it, so it may seem to hang."
    )
    fix = choices(
        "Raise memory.high: MemoryHigh in systemd, or the memory request and limit in Kubernetes.",
        offer("Or hold fewer batches", fewer_workers(evidence)) if sizes.get(Series.WORKERS) else None,
    )
    return Finding(Code.THROTTLED, Severity.WARNING, message, fix, None, used, {"limit": limit})


def _spill(evidence: Evidence, sizes: Sizes) -> Finding:
    spilled = _spilled(sizes)
    message = (
        f"The process holds {format_bytes(sizes[Series.GPU_RESERVED])} of GPU memory on a card of "
        f"{format_bytes(sizes[Series.CARD_LIMIT])}. The driver keeps at least {format_bytes(spilled)} of that in RAM, "
        "which is much slower, and raises no error."
    )
    smaller = smaller_input if evidence.phase in (Phase.EVAL, Phase.PREDICT) else smaller_batch
    return Finding(Code.GPU_SPILL, Severity.WARNING, message, choices(smaller(evidence), _NO_FALLBACK), None, spilled)
