"""An explained log as a page."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..diagnose.logs import evidence_at_end
from ..diagnose.logtext import LogDigest
from ..diagnose.system_tools import how_it_ended
from ..findings import Finding
from ..records.reader import Record
from ..sizes import format_bytes
from ..terms import Cause, Code
from .page import Chart, Page

__all__ = ["log_page"]


def log_page(name: str, digest: LogDigest, findings: Sequence[Finding], record: Record | None = None) -> Page:
    facts, charts = [], []
    progress = digest.failure.progress if digest.failure else digest.progress
    if digest.record_path:
        missing = f"{digest.record_path} was not found; for its last sizes, copy it beside the log"
        facts.append(("Record", f"{record.path}; {record.state}" if record else missing))
    if progress.step:
        facts.append(("Last step", f"{progress.step:,}" + (", then evaluation" if progress.evaluating else "")))
    if progress.memory:
        (first, low), (last, high) = progress.memory[0], progress.memory[-1]
        facts.append(("GPU memory", f"{format_bytes(low)} at step {first:,}, {format_bytes(high)} at step {last:,}"))
        marks = [(float(last), finding) for finding in findings[:1]]
        charts.append(Chart("GPU memory, as logged", "step", {"logged": np.array(progress.memory, float)}, marks=marks))
    cause = findings[0].details.get("cause") if findings else None
    if cause == Cause.UNDECIDED:
        verdict = "Memory ran out, but the log does not decide why."
    elif findings and findings[0].code == Code.STALLED:
        verdict = "The run stalled. Host memory may have run out, but the log does not prove it."
    elif findings and findings[0].details.get("points_to_memory") is False:
        verdict = "The process died. Nothing shows that memory was the cause."
    elif cause:
        verdict = f"Cause: {cause}."
    elif "library" in digest.passages:
        verdict = "cuDNN or cuBLAS failed without saying why. A full card is one cause of that: look at nvidia-smi."
    elif "onednn" in digest.passages:
        verdict = "oneDNN failed without saying why. Full host memory is one cause of that: try a smaller input."
    elif "loader" in digest.passages:
        verdict = "A data loader stopped, which does not by itself prove a memory fault. Look for an earlier error."
    elif "traceback" in digest.passages:
        verdict = "The log holds an error, but nothing in it points to memory."
    else:
        verdict = "The log shows no memory problem. If it just stops, the run may have been ended from outside. "
        verdict += how_it_ended(evidence_at_end(digest, record))
    return Page(f"paddle-memsafe explain: {name}", verdict, findings, facts, charts, {"cause": cause})
