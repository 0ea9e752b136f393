"""The finding for memory that rose briefly and fell back."""

from __future__ import annotations

from dataclasses import replace

from ..findings import Finding
from ..sizes import format_bytes
from ..terms import Code, Place, SampleName, Severity
from .advice import find_outliers
from .evidence import Evidence

__all__ = ["spike_finding"]


def spike_finding(evidence: Evidence, place: Place, transient: int, sample: SampleName | None, when: str) -> Finding:
    """`evidence` tells which program it was, since `scan -c` reads only the configs of some."""
    message = f"Memory ({place}) rose by {format_bytes(transient)} {when} and fell back: a spike, not a leak."
    scan = find_outliers(replace(evidence, sample=sample))
    if sample is None:
        fix = f"Look for an input that is much larger than the rest: {scan}"
    else:
        fix = f"Compare this sample with the rest: {scan}"
    return Finding(Code.SPIKE, Severity.WARNING, message, fix, sample, transient, {"place": place})
