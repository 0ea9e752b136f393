"""The page of a dry run."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..diagnose.commands import RunCommand
from ..diagnose.dry_runs import diagnose_dry_run, handling_in
from ..diagnose.measurements import Curve, Measurements, Stage
from ..findings import Finding
from ..guards.policy import Handling
from ..probes.heap import MAP_LARGE_BLOCKS
from ..sizes import counted, format_bytes
from ..terms import Code, DeviceKind, Severity
from .page import Chart, Page

__all__ = ["dry_run_page"]

# Times the largest batch that was measured. A straight line knows no fragments, and peaks curve upwards.
_FAR_BEYOND = {DeviceKind.CPU: 8, DeviceKind.GPU: 1}


def dry_run_page(found: Measurements, command: RunCommand, not_examined: Sequence[str] = ()) -> Page:
    findings, case, largest = diagnose_dry_run(found, command), found.worst_evaluation, found.largest_batch_size
    facts = [("Budget", f"{format_bytes(found.budget)} on the {found.device.upper()} ({found.budget_origin})")]
    facts += _training_facts(found)
    train = {"batch_size": found.batch_size, "peak": found.train_peak, "largest_batch_size": largest}
    data: dict[str, Any] = {"device": found.device, "budget": found.budget, "eval": None}
    data["train"] = {**train, "measured": found.is_train_peak_measured, "points": found.train.points}
    offloaded = found.offloaded
    data["train"]["largest_batch_size_offloaded"] = offloaded.largest if offloaded else None
    if offloaded:
        step = offloaded.step._asdict() if offloaded.step else None
        data["train"]["offloading"] = {"is_lower_bound": offloaded.is_lower_bound, "step": step}
    if found.recomputed.points:
        data["train"]["largest_batch_size_with_recompute"] = found.largest_recomputed_batch_size
    if case:
        is_bounded = case.peak > found.budget and handling_in(found, case) is not Handling.FAILS
        basis = "bounded by the guard" if is_bounded else _basis(case.curve.is_measured(1))
        peak = found.budget if is_bounded else case.peak
        sample = case.sample if isinstance(case.sample, str) else f"sample {case.sample}"
        facts.append(("Evaluation", f"{format_bytes(peak)} ({basis}), on {sample}"))
        data["eval"] = {"peak": peak, "sample": case.sample, "measured": case.curve.is_measured(1)}
    gaps = data["not_examined"] = [*not_examined, *found.not_examined, *_never_reached(found)]
    data["failure"] = found.failure
    verdict = _answer(found, findings)
    if found.is_training_known:
        fits = "fits with nothing moved" if offloaded and offloaded.largest > largest else "fits"
        verdict += f". The largest batch that {fits} is {'at least ' * found.is_search_unfinished}{largest}"
        if largest > found.largest_batch_size_with_holes:
            verdict += f" with {MAP_LARGE_BLOCKS} in the environment, and {found.largest_batch_size_with_holes} without"
        if found.train.points and largest > _FAR_BEYOND[found.device] * (measured := found.train.points[-1].size):
            verdict += f". That is a rough figure, since no batch above {measured} was measured"
        if offloaded and offloaded.largest > largest:
            verdict += f". With offloading it is {'at least ' * offloaded.is_lower_bound}{offloaded.largest}"
    else:
        data["train"].update(peak=None, largest_batch_size=None)
    verdict += f". Not measured: {'; '.join(gaps)}." if gaps else "."
    return Page(
        f"paddle-memsafe dry-run: {command.shell.line(command.words)}", verdict, findings, facts, _charts(found), data
    )


def _never_reached(found: Measurements) -> list[str]:
    """What a failure kept from being measured."""
    if not found.failure:
        return []
    if found.stage is Stage.EVALUATION:
        return ["the rest of the evaluation" if found.evaluations else "evaluation"]
    return ["the rest of the training steps", "evaluation"]


def _answer(found: Measurements, findings: Sequence[Finding]) -> str:
    warned = {finding.code for finding in findings if finding.severity is Severity.WARNING}
    if any(finding.severity is Severity.ERROR for finding in findings):
        return "It does not fit"
    if found.failure:
        return "The dry run could not finish"
    if Code.BATCH_TOO_LARGE in warned:
        return "It may not fit"
    if Code.INPUT_TOO_LARGE in warned:
        return "It fits only with an evaluation that is not exact"
    return "It fits by offloading, with the same weights" if found.offloaded and found.offloaded.step else "It fits"


def _basis(is_measured: bool) -> str:
    return "measured" if is_measured else "extrapolated"


def _training_facts(found: Measurements) -> list[tuple[str, str]]:
    peak = found.train_peak
    if peak is None:
        return []
    shape, basis = "x".join(map(str, found.shape)), _basis(found.is_train_peak_measured)
    if found.drawn_size:
        shape += f", which the model resizes to at most {found.drawn_size[0]}x{found.drawn_size[1]}"
    if not found.is_training_known:
        return [("Training", f"{format_bytes(found.train.at(1))} (measured), for a batch of 1 at {shape}")]
    assignment = found.assignment_per_sample * found.batch_size
    facts = [
        ("Training", f"{format_bytes(peak)} ({basis}), for a batch of {found.batch_size} at {shape}"),
        ("  Weights", f"{format_bytes(found.weights)} (measured)"),
        ("  Optimizer", f"{format_bytes(max(0, found.held - found.weights))} (measured), with gradients and any EMA"),
        ("  Activations", f"{format_bytes(max(0, peak - found.held))} ({basis})"),
    ]
    if assignment:
        facts.append(("  Assignment", f"up to {format_bytes(assignment)} of those, to match labels ({basis})"))
    if found.workers:
        workers = counted(found.workers, "worker")
        queued = f"{format_bytes(found.worker_bytes)} of host memory (estimated), for the batches held by {workers}"
        facts.append(("Workers", queued))
    return facts


def _charts(found: Measurements) -> list[Chart]:
    if not found.train.points or not found.is_training_known:
        return []
    last_measured = found.train.points[-1].size
    end = max(found.batch_size, found.largest_batch_size + 1, last_measured + 1)

    def line(curve: Curve, sizes: Iterable[float]) -> np.ndarray:
        return np.array([(size, curve.at(size) + found.prefetched_bytes(int(size))) for size in sizes], float)

    lines = {
        "measured": line(found.train, (point.size for point in found.train.points)),
        "extrapolated": line(found.train, (last_measured, end)),
    }
    if found.recomputed.points:
        lines["with recompute"] = line(found.recomputed, (1, end))
    return [Chart("Memory of the worst training step", "batch size", lines, ("budget", found.budget))]
