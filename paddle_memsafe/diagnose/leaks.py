"""The words of a `leak` finding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..findings import Finding
from ..sizes import MIB, counted, format_bytes
from ..terms import Cause, Code, Series, Severity
from .commands import RunCommand
from .trends import PLACES, Growth, duration

__all__ = ["Holder", "Outlook", "as_certain", "as_possible_cache", "leak_finding", "slowed", "withdrawn"]

_DOUBT = " It may be a cache, or be cleared later. A warning follows if it goes on."
_WORKER_FIX = (
    "Look for a cache in the Dataset or a transform. A long Python list of labels also grows in each worker, "
    "by copy-on-write, until the epoch ends: keep it in a NumPy array, or use fewer workers."
)


@dataclass(frozen=True)
class Holder:
    """Objects that share an attribute path."""

    path: str
    count: int
    kind: str
    bytes: int
    with_graph: int
    method: str | None = None
    """The one method that uses the attribute, if it looks safe to run without gradients."""
    saved_bytes: int = 0
    """The part of `bytes` that their graphs have saved, where that can be counted."""
    bytes_when_full: int | None = None
    """If it is a container with a size limit."""


@dataclass(frozen=True)
class Outlook:
    """How long the growth can go on."""

    free: int | None = None
    step_seconds: float | None = None


def leak_finding(
    growth: Growth,
    outlook: Outlook | None = None,
    holder: Holder | None = None,
    graph_paths: Sequence[str] = (),
    unit: str = "step",
    command: RunCommand | None = None,
) -> Finding:
    """`holder` is what was seen to grow; `graph_paths` are tensors that hold a graph, for when nothing was.

    `command` is the user's, if it was given to `run`.
    """
    place = PLACES[growth.series]
    details: dict[str, object] = {"cause": Cause.LEAK, "place": place, f"bytes_per_{unit}": round(growth.per_step)}
    rate, span = f"{format_bytes(growth.per_step)} a {unit}", counted(growth.steps, unit)
    if growth.epochs:
        details["bytes_per_epoch"] = per_epoch = round(growth.total / growth.epochs)
        rate, span = f"{format_bytes(per_epoch)} from one epoch or evaluation to the next", f"{growth.epochs} of them"
    message = f"Memory grows by {rate} ({place}; steady for {span})."
    if outlook and outlook.free is not None:
        details["steps_left"] = steps = max(0, int(outlook.free / growth.per_step))
        message += f" At that rate the {format_bytes(outlook.free)} left last an estimated {counted(steps, unit)}"
        if outlook.step_seconds:
            details["seconds_left"] = round(steps * outlook.step_seconds)
            message += f", or {duration(steps * outlook.step_seconds)}"
        message += "."
    fix = "Look for a list or a running sum that keeps tensors. If a method keeps graphs, name it: "
    fix += _no_grad("model.LAYER.METHOD", command)
    if holder:
        details.update(holder=holder.path, holder_bytes=holder.bytes)
        message, fix = f"{message} {_describe(holder)}", _holder_fix(holder, command)
    elif growth.series is Series.WORKERS:
        fix = _WORKER_FIX
    elif graph_paths:
        details["holder"] = graph_paths[0]
        message += f" No container grows, but these tensors hold a graph: {', '.join(graph_paths)}."
        fix = "Sum numbers, not tensors: total += float(loss)"
    return Finding(Code.LEAK, Severity.WARNING, message, fix, bytes=round(growth.total), details=details)


def as_possible_cache(finding: Finding) -> Finding:
    return replace(finding, severity=Severity.INFO, message=finding.message + _DOUBT)


def as_certain(finding: Finding) -> Finding:
    return replace(finding, severity=Severity.WARNING, message=finding.message.removesuffix(_DOUBT))


def withdrawn(finding: Finding, when: str) -> Finding:
    message = f"The growth of {finding.details['place']} memory that was reported has stopped, {when}."
    details = {**finding.details, "withdrawn": finding.severity}
    return replace(finding, severity=Severity.INFO, message=message, fix="None is needed.", details=details)


def slowed(finding: Finding, when: str) -> Finding:
    """For growth that was never a warning, and has fallen to a small part of its rate while its holder still grows."""
    message = (
        f"The growth of {finding.details['place']} memory that was reported has slowed, {when}, but "
        f"{finding.details['holder']} still grows. It is reported again if it keeps a steady rate."
    )
    return replace(finding, message=message)


def _describe(holder: Holder) -> str:
    text = f"Holder: {holder.path}, {holder.count:,} {holder.kind}"
    if holder.with_graph:
        text += " that hold a graph" if holder.with_graph == holder.count else ", some of which hold a graph"
        return text + (f", {format_bytes(holder.bytes)} in all." if holder.bytes >= MIB else ".")
    return f"{text} of {format_bytes(holder.bytes)}."


def _holder_fix(holder: Holder, command: RunCommand | None) -> str:
    if holder.bytes_when_full:
        return f"Lower the size limit of {holder.path}: full, it would take {format_bytes(holder.bytes_when_full)}."
    if not holder.with_graph:
        limit = "lru_cache(maxsize=N)" if "<cache>" in holder.path else "collections.deque(maxlen=N)"
        return f"Clear {holder.path.rpartition('[...]')[0] or holder.path} as the run goes, or bound it with {limit}."
    fix, owner = (
        f"Store tensor.detach() or float(tensor) in {holder.path}",
        holder.path.partition("[")[0].rpartition(".")[0],
    )
    if not owner or "<" in holder.path:
        return f"{fix}."
    method = f"{owner}.{holder.method or 'METHOD'}"
    return f"{fix}, or name the method that fills it: {_no_grad(method, command)}"


def _no_grad(name: str, command: RunCommand | None) -> str:
    if command is None:
        return f'no_grad="{name}", for watch, enable or MemSafeCallback'
    earlier = command.settings.get("no_grad")
    return command.with_setting("no_grad", f"{earlier},{name}" if earlier else name)
