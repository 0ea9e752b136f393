"""What a dry run has measured, and the peaks and batch sizes that follow from it."""

from __future__ import annotations

import bisect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from ..pricing import NetworkCosts
from ..settings import Settings
from ..terms import DeviceKind, SampleName
from ..words import OPTION_FLAGS

__all__ = [
    "PREFETCHED",
    "Curve",
    "EvalCase",
    "GuardedTrial",
    "Measurements",
    "Offloaded",
    "OffloadedStep",
    "OversizeCover",
    "Point",
    "Stage",
]


class Stage(Enum):
    SAMPLES = auto()
    TRAINING = auto()
    OFFLOADING = auto()
    RECOMPUTING = auto()
    EVALUATION = auto()
    DONE = auto()


class Point(NamedTuple):
    size: float
    """Of the work: a batch size, or the share of an image's pixels."""
    peak: int
    """In bytes, with all that the process already held on the device."""


@dataclass
class Curve:
    """Measured peaks, by ascending size. Between and beyond them, memory is taken to follow straight lines."""

    points: list[Point] = field(default_factory=list)
    ran_out_at: int | None = None
    """The smallest size at which memory really ran out, if it did."""
    seconds: dict[int, float] = field(default_factory=dict)
    """The time of a step, by batch size. Only trials on a card note it."""

    def add(self, point: Point) -> None:
        bisect.insort(self.points, point)

    def is_measured(self, size: float) -> bool:
        return any(point.size == size for point in self.points)

    def at(self, size: float) -> int:
        if len(self.points) == 1:  # nothing tells the fixed part from the rest, so all of it is taken to grow
            return int(self.points[0].peak * max(1, size / self.points[0].size))
        index = next((i for i, point in enumerate(self.points) if point.size >= size), len(self.points) - 1)
        low, high = self.points[max(index, 1) - 1], self.points[max(index, 1)]
        return round(high.peak + max(0, high.peak - low.peak) * (size - high.size) / (high.size - low.size))

    def largest_within(self, budget: int, extra: Callable[[int], int] = lambda size: 0) -> int:
        """The largest whole size that fits, if it needs `extra(size)` bytes besides. 0 if none does."""
        low, high = 0, (self.ran_out_at or 1 << 20) - 1
        while low < high:
            middle = (low + high + 1) // 2
            fits = bool(self.points) and self.at(middle) + extra(middle) <= budget
            low, high = (middle, high) if fits else (low, middle - 1)
        return low


class OffloadedStep(NamedTuple):
    moved: int
    """Bytes that waited in host memory."""
    copy_seconds: float
    seconds: float


@dataclass
class Offloaded:
    """What the trials with offloading have shown."""

    largest: int
    """The largest batch that is known to train."""
    ran_out_at: int | None = None
    step: OffloadedStep | None = None
    """On the worst batch of the user's size, if that trains only with offloading."""

    @property
    def is_lower_bound(self) -> bool:
        return self.ran_out_at != self.largest + 1


class OversizeCover(NamedTuple):
    """An evaluation that the oversize guard can act on."""

    network: NetworkCosts
    """What `scan` takes the model to cost."""
    pixels: int
    can_tile: bool


class GuardedTrial(NamedTuple):
    """What the oversize guard really did with an evaluation that must be exact, and does not fit whole."""

    refusal: str | None = None
    """Why it does not fit, as a clause. None if it gave the exact result within the budget."""
    remedy: str = ""
    """After a refusal, a sentence on what else was tried."""
    options: Mapping[str, str] = {}
    """The config keys and values of that remedy, if it worked."""


@dataclass
class EvalCase:
    sample: SampleName
    batch_size: int
    batch_option: str
    """The config key that sets that batch size."""
    curve: Curve = field(default_factory=Curve)
    """By the share of the batch's pixels."""
    pastes_dense_masks: bool = False
    cover: OversizeCover | None = None
    trial: GuardedTrial | None = None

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
    budget_flag: str | None = None
    """What `--budget` was given."""
    is_budget_automatic: bool = False
    is_budget_free_ram: bool = False
    """Whether the budget is what the host has free, which must also hold the loader's batches and the heap's holes."""
    heap_can_fragment: bool = False
    """Whether the command, as it was given, leaves such holes."""
    train: Curve = field(default_factory=Curve)
    """By batch size, with every batch padded to the worst shape, and without the batches that wait."""
    recomputed: Curve = field(default_factory=Curve)
    """The same with `recompute`. It is measured if that is off, and the batch does not fit."""
    offloaded: Offloaded | None = None
    """None if offloading was not measured. Every other figure is with nothing moved."""
    settings: Settings = field(default_factory=Settings)
    """Those of the command."""
    option_flags: Sequence[str] = OPTION_FLAGS
    """The spellings of the trainer's flag before KEY=VALUE words."""
    flag_of_key: Mapping[str, str] = field(default_factory=dict)
    """The config keys that have a flag of their own. A KEY=VALUE word beats that flag."""
    learning_rates: Mapping[str, float | list[float]] = field(default_factory=dict)
    """By config key. Empty if no option can change the rate."""
    transforms_with_batch_size: Mapping[str, Sequence[Mapping[str, Any]]] = field(default_factory=dict)
    """By config key: lists in which a transform repeats the batch size. `-o` can only replace a list whole."""
    single_peak: int | None = None
    """If the batch size is 1: the peak of the worst single sample, which is not padded."""
    fragments: int = 0
    """The part of the budget that a training step must leave for the fragments of a card's allocator."""
    first_peak: int = 0
    """That of the first step, on one sample."""
    shape: Sequence[int] = ()
    """Of one sample of the worst batch."""
    drawn_size: tuple[int, int] | None = None
    """The height and width to which the model itself resizes that sample, if it does."""
    weights: int = 0
    held: int = 0
    """Between steps: the weights, their gradients, the optimizer's state and any averaged weights."""
    assignment_per_sample: int = 0
    """The most that label assignment takes at once."""
    bounds_assignment: bool = True
    """Whether `targets: bounded` is on, or would change nothing."""
    crowded_sample: SampleName | None = None
    most_boxes: int = 0
    sample_bytes: int = 0
    usual_sample_bytes: int = 0
    """A sample's share of an ordinary batch, such as those that wait in the loader."""
    samples: int = sys.maxsize
    """In an epoch. No more than that can wait."""
    workers: int = 0
    evaluations: list[EvalCase] = field(default_factory=list)
    not_examined: list[str] = field(default_factory=list)
    stage: Stage = Stage.DONE
    activity: str = ""
    """The last thing that was begun, such as "training on a batch of 2"."""
    failure: str | None = None
    """Why that was not finished."""
    has_ended: bool = False
    """False if the process died before it could say so."""

    @property
    def recomputes(self) -> bool:
        return self.settings.is_on("recompute")

    @property
    def is_training_known(self) -> bool:
        """False if a failure left too few points to tell what the user's batch takes."""
        has_failed = self.failure is not None and self.stage in (Stage.SAMPLES, Stage.TRAINING)
        if self.is_search_unfinished:
            return self.train.is_measured(self.batch_size)
        return not has_failed or len(self.train.points) >= min(2, self.batch_size)

    @property
    def is_search_unfinished(self) -> bool:
        """Whether a failure ended the trials on a card, so that a larger batch than those that trained may fit."""
        return self.device is DeviceKind.GPU and self.failure is not None and self.stage is Stage.TRAINING

    @property
    def train_peak(self) -> int | None:
        """None if not even one sample could be measured."""
        if not self.train.points:
            return None
        return (self.single_peak or self.train.at(self.batch_size)) + self.prefetched_bytes(self.batch_size)

    def prefetched_bytes(self, batch_size: int) -> int:
        """The batches that a loader keeps ready in the device's allocator."""
        return self._waiting_samples(PREFETCHED[self.device], batch_size) * self.usual_sample_bytes

    @property
    def is_train_peak_measured(self) -> bool:
        return self.single_peak is not None or self.train.is_measured(self.batch_size)

    @property
    def largest_batch_size(self) -> int:
        return self._largest_within(self.budget - self.fragments)

    @property
    def largest_batch_size_with_holes(self) -> int:
        """The largest that is safe without `MAP_LARGE_BLOCKS`."""
        if not (self.is_budget_free_ram and self.heap_can_fragment):
            return self.largest_batch_size
        return self._largest_within(self.held + (self.budget - self.held) // _HEAP_PER_BYTE)

    @property
    def largest_recomputed_batch_size(self) -> int:
        return self.largest_of(self.recomputed)

    def largest_of(self, curve: Curve) -> int:
        """The largest batch that fits in the budget, by this curve."""
        return curve.largest_within(self.budget - self.fragments, self._waiting_bytes)

    def _waiting_bytes(self, batch_size: int) -> int:
        queued = self._waiting_samples(_QUEUED_BATCHES * max(1, self.workers), batch_size) * self.sample_bytes
        return self.prefetched_bytes(batch_size) + (queued if self.is_budget_free_ram else 0)

    def _waiting_samples(self, batches: int, batch_size: int) -> int:
        return min(batches * batch_size, max(0, self.samples - batch_size))

    def _largest_within(self, budget: int) -> int:
        largest = self.train.largest_within(budget, self._waiting_bytes)
        if self.is_search_unfinished and self.train.points:
            largest = min(largest, int(self.train.points[-1].size))
        if self.single_peak and self.single_peak + self.prefetched_bytes(1) <= budget:
            largest = max(1, largest)
        return largest

    @property
    def worker_bytes(self) -> int:
        return _QUEUED_BATCHES * self.workers * self.batch_size * self.sample_bytes

    @property
    def worst_evaluation(self) -> EvalCase | None:
        cases = [case for case in self.evaluations if case.curve.points]
        return max(cases, key=lambda case: (bool(case.trial and case.trial.refusal), case.peak), default=None)


PREFETCHED = {DeviceKind.GPU: 2, DeviceKind.CPU: 5}  # batches. On a CPU those in the loader's queue count too
_QUEUED_BATCHES = 4  # for each worker, outside the allocator
_HEAP_PER_BYTE = 2  # of activations. Over an epoch, Mask R-CNN took 1.5 and a multi-scale recogniser 1.9
