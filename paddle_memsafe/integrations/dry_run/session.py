"""The steps of a dry run, which are the same for every trainer. Each approaches its worst case from below."""

from __future__ import annotations

import math
import random
import time
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from ...diagnose.measurements import Curve, EvalCase, Measurements, Point, Stage
from ...errors import MemSafeError
from ...guards.arguments import leaves, with_leaves
from ...guards.retry import attempt
from ...guards.sharing import BudgetGate
from ...log import log
from ...probes.heap import heap_can_fragment, map_large_blocks
from ...runtime import current, settings
from ...runtime.batches import input_shape
from ...shortages import shortage_of
from ...sizes import MIB, format_bytes
from ...terms import DeviceKind
from ..paddle.recompute import recompute_in
from . import Progress, finish, save
from .peaks import Device, Peak

__all__ = ["FIRST_PIXELS", "Evaluation", "Session", "as_tensors", "bytes_in", "seed_everything", "spread_over"]

_GROWTH = 8  # each measured batch is at most this many times the one before
FIRST_PIXELS = 16_000  # of an evaluation that is approached from below. Stock pastes 100 masks that small in 122 MiB
_LARGEST_TO_FIND_A_SLOPE = 16  # a batch size
_SAMPLES_LOOKED_AT = 16  # of a data set whose sizes are not known
_LONGEST_ERROR = 300  # characters
_ENOUGH_TO_EXTRAPOLATE = 400 * MIB  # of growth, after which a fixed cost no longer hides the slope
_ENOUGH_IF_STRAIGHT = 100 * MIB
_STRAIGHT = 0.02  # how far a point may be from the line through the two before it, as a share of the growth


@dataclass(frozen=True)
class Evaluation:
    case: EvalCase
    pixels: int
    """The pixels that its memory follows. 0 if it is known to be small, and can run at once."""
    run: Callable[[float], float]
    """Evaluates the sample as if it had about this share of those pixels, and returns the share that it took."""


def as_tensors(batch: Any) -> Any:
    """What a loader would hand out for this collated batch."""
    import paddle

    def is_numeric(value: Any) -> bool:
        return isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biuf"

    batch = list(batch) if isinstance(batch, tuple) else batch  # a loader does so, and some models rely on it
    return with_leaves(batch, [paddle.to_tensor(value) if is_numeric(value) else value for value in leaves(batch)])


def bytes_in(batch: Any) -> int:
    return sum(value.nbytes for value in leaves(batch) if isinstance(value, np.ndarray))


def spread_over(dataset: Sized) -> list[int]:
    """A few indices, from the first to the last."""
    return list(dict.fromkeys(np.linspace(0, len(dataset) - 1, _SAMPLES_LOOKED_AT).astype(int).tolist()))


def seed_everything() -> None:
    """So that the same command draws the same augmentations, and gives the same answer, each time."""
    import paddle

    for seed in (random.seed, np.random.seed, paddle.seed):
        seed(0)


class Session:
    """Stands in for the training loader. The trainer's own loop takes each batch, and so runs its real step on it."""

    _worst_batch: Callable[[int], Any]
    _singles: Callable[[], Mapping[str, Any]]
    _evaluations: Callable[[], Iterable[Evaluation]] | None

    def __init__(self, found: Measurements, model: Any) -> None:
        self.dataset = SimpleNamespace(need_reset=False, set_epoch=lambda epoch: None)
        self.batch_size = 0
        """That of the step that is running."""
        self._found = found
        self._model = model
        self._device = Device()

    def __len__(self) -> int:
        return 1_000_000

    @contextmanager
    def keeping_measurements(self) -> Iterator[None]:
        """An error in this block ends the process, and is reported with all that was measured before it."""
        found = self._found
        self._begin(Stage.SAMPLES, "looking for the worst samples")
        try:
            yield
        except Exception as error:
            if shortage_of(error) and found.stage in (Stage.TRAINING, Stage.RECOMPUTING):
                if found.stage is Stage.TRAINING:
                    found.ran_out_at = max(1, self.batch_size)
                found.not_examined.append("evaluation, since a training step ran out of memory")
            else:
                found.failure = _in_one_line(error)
            finish(found)

    def run(
        self,
        train: Callable[[], object],
        worst_batch: Callable[[int], Any],
        singles: Callable[[], Mapping[str, Any]],
        evaluations: Callable[[], Iterable[Evaluation]] | None,
    ) -> NoReturn:
        """`train` starts the trainer's loop over this object.

        `worst_batch(n)` gives n samples, collated as arrays and padded to the worst shape. `singles` gives the worst
        samples each by itself, for a batch size of 1.
        """
        found = self._found
        self._worst_batch, self._singles, self._evaluations = worst_batch, singles, evaluations
        current().state(Progress).is_measuring = True
        found.weights = sum(
            math.prod(value.shape) * value.element_size() for value in self._model.state_dict().values()
        )
        found.budget, found.budget_origin = self._device.budget()
        found.is_budget_automatic = self._device.is_budget_automatic
        found.is_budget_free_ram = found.device is DeviceKind.CPU and found.is_budget_automatic
        found.heap_can_fragment = heap_can_fragment()
        found.settings = settings()
        if found.recomputes:
            recompute_in(self._model)
        map_large_blocks()  # so that holes do not stop the measuring
        self._device.fail_before_the_kernel_kills()
        train()
        raise MemSafeError("the trainer ran no training step. Has the run that it resumes already finished?")

    def __iter__(self) -> Iterator[Any]:
        found = self._found
        self._begin(Stage.TRAINING, "taking a first step, in which the optimizer makes its state")
        yield from self._step(self._worst_batch(1), 1)
        yield from self._measure(found.train, Stage.TRAINING)
        peaks = []
        for name, batch in self._singles().items() if found.batch_size == 1 else ():
            self._begin(Stage.TRAINING, f"training on {name}, with no padding")
            peaks.append((yield from self._step(batch, 1)))
        found.single_peak = max(peaks, default=None)
        if found.batch_size > found.largest_batch_size and not found.recomputes:
            with current().layers.scope({"recompute": True}):
                recompute_in(self._model)
                yield from self._measure(found.recomputed, Stage.RECOMPUTING)
        self._evaluate()
        found.stage = Stage.DONE
        finish(found)

    def _begin(self, stage: Stage, activity: str) -> None:
        """Say what comes next, and save what is known, in case the process does not survive it."""
        self._found.stage, self._found.activity = stage, activity
        save(self._found)
        log.info(f"dry-run: {activity}")

    @contextmanager
    def _measuring(self) -> Iterator[Peak]:
        start = time.monotonic()
        with self._device.measuring() as peak:
            yield peak
        log.info(f"dry-run:   {format_bytes(peak.bytes)}, in {time.monotonic() - start:.1f} s")

    def _measure(self, curve: Curve, stage: Stage) -> Iterator[Any]:
        """Hands out batches of ascending size, and adds their peaks to the curve."""
        found = self._found
        size: int | None = 1
        while size:
            self.batch_size = size
            self._begin(stage, f"training on a batch of {size}" + (", with recompute" * (stage is Stage.RECOMPUTING)))
            batch = self._worst_batch(size)
            curve.points.append(Point(size, (yield from self._step(batch, size))))
            if size == 1 and curve is found.train:
                found.shape, found.sample_bytes = (input_shape(batch) or [1])[1:], bytes_in(batch)
                found.usual_sample_bytes = min(found.usual_sample_bytes or found.sample_bytes, found.sample_bytes)
                found.held = self._device.held() - found.sample_bytes  # the trainer's loop still has the batch
                found.budget, found.budget_origin = self._device.budget()
            size = self._next_size(curve, size)

    def _step(self, batch: Any, size: int) -> Generator[Any, None, int]:
        """Hands out one batch, and returns the peak of the step that follows."""
        self.batch_size = size
        with self._measuring() as peak:
            yield as_tensors(batch)
        return peak.bytes

    def _next_size(self, curve: Curve, size: int) -> int | None:
        found, capacity = self._found, self._device.capacity()
        can_double = 2 * curve.at(size) - found.held <= capacity  # only the activations double
        if size == 1:  # a second point is always wanted
            return 2 if can_double else None
        following = min(found.batch_size, _GROWTH * size, curve.largest_within(min(capacity, found.budget)))
        if following > size:
            return following
        # While the optimizer's own step sets the peak, the line is flat, and would promise that any batch fits.
        is_flat = curve.at(size + 1) - curve.at(size) < 2 * found.sample_bytes
        return 2 * size if is_flat and can_double and 2 * size <= _LARGEST_TO_FIND_A_SLOPE else None

    def _evaluate(self) -> None:
        import paddle

        found = self._found
        if self._evaluations is None:
            found.not_examined.append("evaluation, which this command does not run")
            return
        self._begin(Stage.EVALUATION, "looking for the worst evaluation samples")
        self._model.eval()
        # Holding the gate keeps the oversize guard out. What it would do is known, and bands could take minutes.
        with paddle.no_grad(), current().state(BudgetGate).alone():
            for evaluation in self._evaluations():
                case, ran_out = evaluation.case, not self._approach(evaluation)
                if ran_out and not (case.curve.points and case.peak > found.budget):  # the smaller sizes hid that
                    found.failure = "it ran out of memory"
                    finish(found)
                found.evaluations.append(case)

    def _approach(self, evaluation: Evaluation) -> bool:
        """Adds points to the case's curve. False if memory ran out."""
        curve, held, sample = evaluation.case.curve, self._device.held(), evaluation.case.sample
        share = min(1.0, FIRST_PIXELS / evaluation.pixels) if evaluation.pixels else 1.0
        while True:
            name = sample if isinstance(sample, str) else f"sample {sample}"
            self._begin(Stage.EVALUATION, f"evaluating {name}" + (f" at {100 * share:.2g}% of the work" * (share < 1)))
            try:
                with self._measuring() as peak:
                    success = attempt(lambda: evaluation.run(share))  # noqa: B023  (called at once)
            except Exception:
                if share == 1:
                    raise
                share = 1  # some models take only the size that their config names
                continue
            if success is None:
                return False
            point = Point(success.result, peak.bytes)
            if not curve.points or point.size > curve.points[-1].size:
                is_enough = _shows_the_slope(curve, point)
                curve.points.append(point)
                if is_enough or 4 * (peak.bytes - held) + held > self._device.capacity():
                    return True
            if max(share, point.size) >= 1:
                return True
            share = min(1.0, 4 * max(share, point.size))


def _in_one_line(error: Exception) -> str:
    if isinstance(error, MemSafeError):
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    text = " ".join(str(error).split())[:_LONGEST_ERROR]
    return f"{type(error).__name__}: {text} ({place.filename}, line {place.lineno})"


def _shows_the_slope(earlier: Curve, point: Point) -> bool:
    if not earlier.points:
        return False
    growth = point.peak - earlier.points[0].peak
    is_straight = len(earlier.points) > 1 and abs(earlier.at(point.size) - point.peak) <= _STRAIGHT * growth
    return growth > (_ENOUGH_IF_STRAIGHT if is_straight else _ENOUGH_TO_EXTRAPOLATE)
