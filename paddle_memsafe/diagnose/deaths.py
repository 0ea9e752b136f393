"""Findings for processes that ended with no Python exception of their own."""

from __future__ import annotations

import signal
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..findings import Finding
from ..records.lines import Step
from ..sizes import format_bytes
from ..terms import Cause, Code, SampleName, Series, Severity
from .advice import choices, find_outliers, offer, without_shared_memory
from .evidence import Evidence
from .suspects import rank_suspects

__all__ = ["process_killed", "shared_memory_full", "with_likely_causes", "worker_killed"]

_SIGKILL = 9
_SIGBUS = getattr(signal, "SIGBUS", 7)


def _signal_name(number: int | None) -> str:
    return {int(known): known.name for known in signal.Signals}.get(number or 0, "a signal")


def _oom_counter_text(oom_kills: int | None) -> str:
    if oom_kills is None:
        return ""
    if oom_kills:
        return " The kernel's OOM kill counter rose, so memory ran out."
    return " The kernel's OOM kill counter did not rise, so something else sent the signal, or it crashed."


def shared_memory_full(evidence: Evidence, sign: str) -> Finding:
    message = f"{sign} That is how a full /dev/shm shows; Docker's default is only 64 MiB."
    without = offer("Or have the loader do without shared memory", without_shared_memory(evidence))
    fix = choices("Start the container with --shm-size=8g.", without)
    return Finding(Code.SHARED_MEMORY, Severity.ERROR, message, fix, details={"cause": Cause.SHARED_MEMORY})


def with_likely_causes(finding: Finding, evidence: Evidence) -> Finding:
    """For a kill or a stall, which shows that host memory ran short, but not why."""
    message = f"{finding.message} What takes the memory is likely one of these:"
    return replace(finding, message=message, fix="Make the checks in turn.").with_suspects(rank_suspects(evidence))


def worker_killed(
    evidence: Evidence,
    pid: int | None,
    number: int | None,
    sample: SampleName | None = None,
    sizes: Sequence[int] = (),
    oom_kills: int | None = None,
) -> Finding:
    """`sizes` are the worker's last resident sizes, oldest first; `oom_kills` is how far the kernel's counter rose."""
    who = f"Loader worker {pid}" if pid else "A loader worker"
    if number == _SIGBUS:
        return shared_memory_full(evidence, f"{who} died of a bus error.")
    message = f"{who} was killed by {_signal_name(number)}"
    message += "." if sample is None else f" while loading sample {sample}."
    if sizes:
        message += f" In its last seconds its memory went from {format_bytes(min(sizes))} to {format_bytes(sizes[-1])}."
    fix = f"Look for a huge image, or a polygon far outside its image: {find_outliers(evidence)}"
    details = {"cause": Cause.WORKER_KILLED, "pid": pid, "signal": number, "oom_kills": oom_kills}
    message += _oom_counter_text(oom_kills)
    return Finding(Code.WORKER_KILLED, Severity.ERROR, message, fix, sample, sizes[-1] if sizes else None, details)


def process_killed(
    evidence: Evidence,
    step: Step | None,
    memory: Mapping[Series, int],
    number: int | None = None,
    oom_kills: int | None = None,
    loading: Sequence[SampleName] = (),
    leak: Finding | None = None,
) -> Finding:
    """`step` was running, `memory` holds the last sizes, `number` is the signal, and `loading` were being loaded."""
    message = f"The process was killed by {_signal_name(number)}" if number else "The process ended without a word"
    sample = None
    if step:
        message += f" in {step.phase} step {step.number}"
        message += f" of epoch {step.epoch}" if step.epoch is not None else ""
        message += f", on input {'x'.join(map(str, step.shape))}" if step.shape else ""
        sample = step.sample
    message += "."
    if Series.RSS in memory:
        message += f" It last held {format_bytes(memory[Series.RSS])}"
        message += f", and its workers {format_bytes(memory[Series.WORKERS])}." if memory.get(Series.WORKERS) else "."
    if Series.HOST_USED in memory and Series.HOST_LIMIT in memory:
        used, limit = format_bytes(memory[Series.HOST_USED]), format_bytes(memory[Series.HOST_LIMIT])
        message += f" The host was using {used} of {limit}."
    if loading:
        message += f" Being loaded: {', '.join(map(str, loading))}."
    message += _oom_counter_text(oom_kills)
    if leak:
        message += " A leak had been reported."
        fix = leak.fix
    elif number is None:
        fix = "dmesg -T | grep -i 'killed process' shows if the kernel did it. paddle-memsafe run records the signal."
    else:
        fix = "Read the end of the trainer's log, and the job scheduler's."
    details = {"cause": Cause.LEAK if leak else Cause.PROCESS_KILLED, "signal": number, "oom_kills": oom_kills}
    sample = loading[0] if sample is None and loading else sample
    finding = Finding(Code.PROCESS_KILLED, Severity.ERROR, message, fix, sample, memory.get(Series.RSS), details)
    may_be_memory = number == _SIGKILL and oom_kills != 0
    # A log's reader adds the causes itself, after what else the log says.
    return with_likely_causes(finding, evidence) if may_be_memory and evidence.live and not leak else finding
