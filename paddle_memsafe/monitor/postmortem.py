"""Gathers the evidence of a failure from a live process. `diagnose` decides the cause."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from ..diagnose.causes import Evidence, explain_shortage
from ..diagnose.deaths import worker_killed
from ..diagnose.spikes import spike_finding
from ..findings import Finding, leak_on
from ..records.lines import Step
from ..shortages import shortage_behind
from ..terms import DeviceKind, Place, Series, Sizes
from .channel import Channel
from .live_errors import most_boxes, trace_of
from .messages import LoaderSpike, WorkerDied
from .system_sampler import SystemSampler

__all__ = ["ProcessState", "explain_error", "explain_loader_event"]


class ProcessState(NamedTuple):
    """What a recorder knows of its process when that fails."""

    sizes: Sizes
    gpu_limit: int
    """The limit that the user has put on its GPU memory, or 0."""
    evidence: Evidence
    """Its command, settings and guards."""
    findings: Iterable[Finding]


def explain_error(
    error: BaseException, step: Step | None, process: ProcessState, system: SystemSampler
) -> Finding | None:
    """The `oom` finding for an error raised in `step`, or None if the error is not about memory."""
    shortage = shortage_behind(error)
    if not shortage:
        return None
    system.sample_devices()
    if shortage.free is None:
        shortage = replace(shortage, free=system.free(shortage.device))
    if process.gpu_limit and shortage.device == DeviceKind.GPU:
        shortage = replace(shortage, limit=process.gpu_limit)
    evidence = replace(
        process.evidence,
        shortage=shortage,
        trace=trace_of(error),
        leak=leak_on(shortage.device, process.findings),
        own=process.sizes.get(Series.GPU_RESERVED),
        others=system.latest.get(Series.CARD_OTHERS),
        boxes=most_boxes(error),
    )
    if step:
        evidence = replace(evidence, phase=step.phase, steps_done=step.number, sample=step.sample, shape=step.shape)
    return explain_shortage(evidence)


def explain_loader_event(
    message: LoaderSpike | WorkerDied, system: SystemSampler, channel: Channel, evidence: Evidence
) -> Finding:
    if isinstance(message, LoaderSpike):
        return spike_finding(evidence, Place.LOADER, message.bytes, message.sample, "while this sample was loaded")
    sample = next(iter(channel.samples_loading(message.pid)), None)
    sizes = list(system.worker_history.get(message.pid, ()))
    return worker_killed(evidence, message.pid, message.signal, sample, sizes, system.oom_kills())
