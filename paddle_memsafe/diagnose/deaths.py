"""Findings for processes that ended with no Python exception of their own."""

from __future__ import annotations

import signal
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..findings import Finding
from ..records.lines import Step
from ..records.reader import Record
from ..sizes import counted, format_bytes
from ..terms import Cause, Code, SampleName, Series, Severity
from .advice import choices, find_outliers, offer, restart_by_itself, without_shared_memory
from .evidence import Evidence
from .last_sizes import describe_sizes, was_nearly_full
from .suspects import rank_suspects
from .system_tools import how_it_ended, more_host_memory

__all__ = [
    "in_worker",
    "last_moments",
    "process_killed",
    "process_vanished",
    "shared_memory_full",
    "with_likely_causes",
    "worker_killed",
]

_SIGKILL = 9
_SIGBUS = getattr(signal, "SIGBUS", 7)


def _signal_name(number: int | None) -> str:
    names = {int(known): known.name for known in signal.Signals}
    return {**names, _SIGKILL: "SIGKILL"}.get(number or 0, "a signal")  # Windows, where a log may be read, has none


def _oom_counter_text(oom_kills: int | None) -> str:
    if oom_kills is None:
        return ""
    if oom_kills:
        return " The kernel's OOM kill counter rose, so memory ran out."
    return " The kernel's OOM kill counter did not rise, so something else sent the signal, or it crashed."


def shared_memory_full(evidence: Evidence, sign: str) -> Finding:
    message = f"{sign} That is how a full /dev/shm shows; Docker's default is only 64 MiB."
    without = offer(
        "Or have the loader use a pipe when /dev/shm is full, with the same batches", without_shared_memory(evidence)
    )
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
    fix = choices(fix, restart_by_itself(evidence) if number == _SIGKILL else None)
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
    what = f"The process was killed by {_signal_name(number)}" if number else "The process ended without a word"
    message, sample = last_moments(what, step, memory, loading)
    message += _oom_counter_text(oom_kills)
    if leak:
        message += " A leak had been reported."
    fix = leak.fix if leak else "Read the end of the trainer's log, and the job scheduler's."
    if evidence.source == "inference" and not leak:
        fix = "Read the server's log. It may name the signal, or a timeout after which it killed the worker."
    details = {"cause": Cause.LEAK if leak else Cause.PROCESS_KILLED, "signal": number, "oom_kills": oom_kills}
    finding = Finding(Code.PROCESS_KILLED, Severity.ERROR, message, fix, sample, memory.get(Series.RSS), details)
    may_be_memory = number == _SIGKILL and oom_kills != 0
    # A log's reader adds the causes itself, after what else the log says.
    if may_be_memory and evidence.live and not leak:
        finding = with_likely_causes(finding, evidence)
    return replace(finding, fix=choices(finding.fix, restart_by_itself(evidence) if number == _SIGKILL else None))


def process_vanished(
    evidence: Evidence, step: Step | None, memory: Mapping[Series, int], leak: Finding | None, was_supervised: bool
) -> Finding:
    """For a record that just stops. Nothing saw how the process ended, so its last sizes are all the evidence."""
    finding = process_killed(evidence, step, memory, leak=leak)
    sentences, is_full = [finding.message], was_nearly_full(memory)
    if was_supervised:
        whole = "container" if evidence.container else "job, or the machine,"
        sentences.append(f"paddle-memsafe run ended with it, as happens when the whole {whole} is stopped at once.")
    if is_full:
        sentences.append("Memory was nearly full, so most likely it ran out.")
    elif is_full is False:
        sentences.append("These sizes show no lack of memory. They would not show a sudden rise in the last seconds.")
    finding = replace(finding, message=" ".join(sentences))
    if is_full and not leak:
        finding = with_likely_causes(finding, evidence)
    fix = choices(
        how_it_ended(evidence),
        finding.fix if leak or is_full else None,
        more_host_memory(evidence) if is_full and not leak else None,
        # In a container the supervisor may well be killed with the script.
        None if was_supervised or evidence.container else "paddle-memsafe run records how a script ends.",
        None if was_supervised or evidence.container else restart_by_itself(evidence),
    )
    cause = Cause.LEAK if leak and is_full is not False else Cause.PROCESS_KILLED
    return replace(finding, fix=fix, details={**finding.details, "cause": cause, "points_to_memory": bool(is_full)})


def in_worker(death: Finding, record: Record) -> Finding:
    """The same, with what a service's record says of the calls that were lost. Any other record adds nothing."""
    if not record.header.service:
        return death
    step = record.last_step
    names = [*record.other_samples(), *(step.samples if step else ())]
    if not step:
        lost = "No call had reached a model."
    else:
        lost = f"It had {counted(max(1, len(record.open_calls)), 'call')} in progress"
        lost += f", on {', '.join(map(str, names))}." if names else "."
    return replace(death, message=f"{death.message} It was process {record.header.pid} of a service. {lost}")


def last_moments(
    what: str, step: Step | None, memory: Mapping[Series, int], loading: Sequence[SampleName]
) -> tuple[str, SampleName | None]:
    """The message that starts with `what` happened, and the sample that the process was busy with."""
    sample = step.sample if step else None
    if step:
        what += f" in {step.phase} step {step.number}"
        what += f" of epoch {step.epoch}" if step.epoch is not None else ""
        what += f", on input {'x'.join(map(str, step.shape))}" if step.shape else ""
    sentences = [f"{what}.", *describe_sizes(memory)]
    if loading:
        sentences.append(f"Being loaded: {', '.join(map(str, loading))}.")
    return " ".join(sentences), loading[0] if sample is None and loading else sample
