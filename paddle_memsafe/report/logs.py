"""An explained log as a page."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..diagnose.logtext import LogDigest
from ..findings import Finding
from ..sizes import format_bytes
from ..terms import Cause
from .page import Chart, Page

__all__ = ["log_page"]


def log_page(name: str, digest: LogDigest, findings: Sequence[Finding]) -> Page:
    facts, charts = [], []
    if digest.step is not None:
        facts.append(("Last step", f"{digest.step:,}" + (", then evaluation" if digest.evaluating else "")))
    if digest.memory:
        (first, low), (last, high) = digest.memory[0], digest.memory[-1]
        facts.append(("GPU memory", f"{format_bytes(low)} at step {first:,}, {format_bytes(high)} at step {last:,}"))
        marks = [(float(last), finding) for finding in findings[:1]]
        charts.append(Chart("GPU memory, as logged", "step", {"logged": np.array(digest.memory, float)}, marks=marks))
    cause = findings[0].details.get("cause") if findings else None
    if cause == Cause.UNDECIDED:
        verdict = "Memory ran out, but the log does not decide why."
    elif cause:
        verdict = f"Cause: {cause}."
    elif "loader" in digest.passages:
        verdict = "A data loader stopped, which does not by itself prove a memory fault. Look for an earlier error."
    elif "traceback" in digest.passages:
        verdict = "The log holds an error, but nothing in it points to memory."
    else:
        verdict = "The log shows no memory problem. If it just stops, dmesg -T tells whether the kernel killed the run."
    return Page(f"paddle-memsafe explain: {name}", verdict, findings, facts, charts, {"cause": cause})
