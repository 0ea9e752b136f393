"""What a dry run has measured, and what follows from it: does the training fit, and what is the largest batch?"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..findings import Finding
from ..probes.heap import MAP_LARGE_BLOCKS
from ..scan.command import TrainerCommand
from ..sizes import format_bytes
from ..terms import Code, DeviceKind, SampleName, Severity
from .commands import RunCommand

__all__ = ["Curve", "EvalCase", "Measurements", "Point", "diagnose_dry_run"]


class Point(NamedTuple):
    size: float
    """Of the work: a batch size, or the share of an image's pixels."""
    peak: int
    """In bytes, with all that the process already held on the device."""


@dataclass
class Curve:
    """Measured peaks, by ascending size. Between and beyond them, memory is taken to follow straight lines."""

    points: list[Point] = field(default_factory=list)

    def is_measured(self, size: float) -> bool:
        return any(point.size == size for point in self.points)

    def at(self, size: float) -> int:
        if len(self.points) == 1:  # nothing tells the fixed part from the rest, so all of it is taken to grow
            return int(self.points[0].peak * max(1, size / self.points[0].size))
        index = next((i for i, point in enumerate(self.points) if point.size >= size), len(self.points) - 1)
        low, high = self.points[max(index, 1) - 1], self.points[max(index, 1)]
        return round(high.peak + max(0, high.peak - low.peak) * (size - high.size) / (high.size - low.size))

    def largest_within(self, budget: int, extra_per_unit: int = 0) -> int:
        """The largest whole size that fits, if each unit needs `extra_per_unit` bytes besides. 0 if none does."""
        low, high = 0, 1 << 20
        while low < high:
            middle = (low + high + 1) // 2
            fits = bool(self.points) and self.at(middle) + extra_per_unit * middle <= budget
            low, high = (middle, high) if fits else (low, middle - 1)
        return low


@dataclass
class EvalCase:
    sample: SampleName
    curve: Curve = field(default_factory=Curve)
    """By the share of the image's pixels."""
    pastes_dense_masks: bool = False
    is_guarded: bool = False
    """Whether the `oversize` setting would keep it within the budget."""

    @property
    def peak(self) -> int:
        return self.curve.at(1)


@dataclass
class Measurements:
    trainer: str
    device: DeviceKind
    batch_size: int
    batch_options: Sequence[str]
    """The config keys that set the batch size."""
    budget: int = 0
    budget_origin: str = ""
    is_budget_free_ram: bool = False
    """Whether the budget is what the host has free, which must also hold the loader's batches and the heap's holes."""
    heap_can_fragment: bool = False
    """Whether the command, as it was given, leaves such holes."""
    train: Curve = field(default_factory=Curve)
    """By batch size, with every batch padded to the worst shape."""
    single_peak: int | None = None
    """If the batch size is 1: the peak of the worst single sample, which is not padded."""
    ran_out_at: int | None = None
    """The batch size at which memory really ran out, if it did."""
    shape: Sequence[int] = ()
    """Of one sample of the worst batch."""
    weights: int = 0
    held: int = 0
    """Between steps: the weights, their gradients, the optimizer's state and any averaged weights."""
    assignment_per_sample: int = 0
    """The most that label assignment takes at once."""
    sample_bytes: int = 0
    workers: int = 0
    evaluations: list[EvalCase] = field(default_factory=list)
    not_examined: list[str] = field(default_factory=list)

    @property
    def train_peak(self) -> int | None:
        """None if not even one sample could be measured."""
        return self.single_peak or (self.train.at(self.batch_size) if self.train.points else None)

    @property
    def is_train_peak_measured(self) -> bool:
        return self.single_peak is not None or self.train.is_measured(self.batch_size)

    @property
    def largest_batch_size(self) -> int:
        return self._largest_within(self.budget)

    @property
    def largest_batch_size_with_holes(self) -> int:
        """The largest that is safe without `MAP_LARGE_BLOCKS`."""
        if not (self.is_budget_free_ram and self.heap_can_fragment):
            return self.largest_batch_size
        return self._largest_within(self.held + (self.budget - self.held) // _HEAP_PER_BYTE)

    def _largest_within(self, budget: int) -> int:
        queued = _QUEUED_BATCHES * self.sample_bytes * max(1, self.workers) if self.is_budget_free_ram else 0
        largest = self.train.largest_within(budget, queued)
        if self.single_peak and self.single_peak <= budget:
            largest = max(1, largest)
        return min(largest, (self.ran_out_at or math.inf) - 1)  # type: ignore[return-value]

    @property
    def worker_bytes(self) -> int:
        return _QUEUED_BATCHES * self.workers * self.batch_size * self.sample_bytes

    @property
    def worst_evaluation(self) -> EvalCase | None:
        return max((case for case in self.evaluations if case.curve.points), key=lambda case: case.peak, default=None)


_QUEUED_BATCHES = 4
_HEAP_PER_BYTE = 2  # of activations. Over an epoch, Mask R-CNN took 1.5 and a multi-scale recogniser 1.9


def diagnose_dry_run(found: Measurements, command: RunCommand) -> list[Finding]:
    findings = []
    if found.batch_size > found.largest_batch_size:
        findings.append(_batch_finding(found, command))
    elif found.batch_size > found.largest_batch_size_with_holes:
        findings.append(_heap_finding(found, command))
    case = found.worst_evaluation
    if case and case.peak > found.budget:
        findings.append(_eval_finding(found, case, command))
    return findings


def _batch_finding(found: Measurements, command: RunCommand) -> Finding:
    peak, largest = found.train_peak, found.largest_batch_size
    if peak is None or found.ran_out_at:
        message = f"Memory ran out on the worst batch of {found.ran_out_at}."
    else:
        basis = "measured" if found.is_train_peak_measured else "extrapolated"
        message = f"The worst batch of {found.batch_size} takes {format_bytes(peak)} ({basis})"
        message += "" if peak > found.budget else ", besides the batches that wait in the loader"
        message += f", and the budget is {format_bytes(found.budget)}."
    if not largest:
        fix = "Lower the training input size" + (", or turn on AMP." if found.device is DeviceKind.GPU else ".")
        return Finding(Code.BATCH_TOO_LARGE, Severity.ERROR, f"{message} Not even one sample fits.", fix, None, peak)
    message += (
        f" The largest that fits is {largest}. The learning rate usually goes with the batch size, so multiply it by "
        f"{largest / found.batch_size:.2g}."
    )
    options = [f"{key}={largest}" for key in found.batch_options]
    fix = RunCommand(TrainerCommand.words_with_options(command.words, options), command.settings).line()
    if largest > found.largest_batch_size_with_holes:
        fix = f"{MAP_LARGE_BLOCKS} {fix}"
    return Finding(Code.BATCH_TOO_LARGE, Severity.ERROR, message, fix, None, peak, {"options": options})


def _heap_finding(found: Measurements, command: RunCommand) -> Finding:
    message = (
        f"The tensors of a batch of {found.batch_size} fit, but holes in the C heap can double the RAM that they take. "
        "This variable prevents the holes, for about 15% more time."
    )
    fix = f"{MAP_LARGE_BLOCKS} {command.line()}"
    return Finding(Code.BATCH_TOO_LARGE, Severity.WARNING, message, fix, None, found.train_peak)


def _eval_finding(found: Measurements, case: EvalCase, command: RunCommand) -> Finding:
    basis = "measured" if case.curve.is_measured(1) else "extrapolated"
    message = (
        f"Evaluating it takes {format_bytes(case.peak)} ({basis}) while training's memory is held, "
        f"and the budget is {format_bytes(found.budget)}."
    )
    if case.is_guarded:
        message += " The oversize guard will keep it within the budget, in bands if those fit."
        return Finding(Code.INPUT_TOO_LARGE, Severity.INFO, message, "None is needed.", case.sample, case.peak)
    code, key, value = (
        (Code.PASTE_TOO_LARGE, "paste", "rle")
        if case.pastes_dense_masks
        else (Code.INPUT_TOO_LARGE, "oversize", "auto")
    )
    enabled = RunCommand(command.words, {name: old for name, old in command.settings.items() if name != "enable"})
    return Finding(code, Severity.ERROR, message, enabled.with_setting(key, value), case.sample, case.peak)
