"""Finds the largest batch on a card by trying batches. A failed allocation there is only an error.

What the allocator must reserve does not follow the batch size in a line, since it can only free chunks that are wholly
idle. So the bytes of the tensors choose the next size to try, and the trial decides.
"""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from ....diagnose.measurements import PREFETCHED, Curve, Point, Stage
from ....guards.arguments import leaves
from ....guards.retry import attempt
from ....log import log
from ....terms import DeviceKind
from .steps import Steps, as_tensors, bytes_in

__all__ = ["GROWTH", "Batches", "Trials", "search"]

GROWTH = 8  # each measured batch is at most this many times the one before
_LARGEST_TRIED = 512  # samples, unless the user's batch is larger. Loading more would take minutes
_AMPLE = 0.5  # of the budget. A step that takes less is run once, since fragments cannot stop it
_FIRST_RETREAT = 0.93  # after a failure. Fragments seldom take more


class Batches(NamedTuple):
    """Each function gives that many samples, collated as arrays."""

    worst: Callable[[int], Any]
    """Padded to the worst shape."""
    usual: Callable[[int], Any]
    """Drawn at random, as in an epoch."""
    singles: Callable[[], dict[str, Any]]
    """The worst samples each by itself, by their description, for a batch size of 1."""


def search(
    curve: Curve, peak_of: Callable[[int], int | None], promised: Callable[[Curve], int], wanted: int, most: int
) -> None:
    """Add to `curve` until the largest size that it has `promised` was tried, or is above `most`.

    `peak_of` tries a size, and gives None if memory ran out. The size `wanted` is tried too, if it seems to fit.
    """
    size, failures = 1, 0
    while True:
        if (peak := peak_of(size)) is None:
            curve.ran_out_at, failures = size, failures + 1
        else:
            curve.add(Point(size, peak))
        largest = min(promised(curve), most)
        if size == 1 and peak is not None and largest == 1 and not curve.ran_out_at:
            size = 2  # one point does not tell the weights from what grows
            continue
        if not largest or curve.is_measured(largest):
            return
        trained = max(int(point.size) for point in curve.points if point.size < largest)
        size = min(largest, GROWTH * trained if trained > 1 else 2)
        if trained < wanted < size:
            size = wanted
        elif size + 1 == curve.ran_out_at:
            retreat = int(_FIRST_RETREAT**failures * curve.ran_out_at)
            size = max(retreat, (trained + size + 1) // 2)


class Trials:
    """Tries batches under the settings that are in force."""

    def __init__(self, steps: Steps, batches: Batches) -> None:
        self._steps = steps
        self._batches = batches
        self._shapes_vary = False
        self._has_state = True
        """Whether the last step left the optimizer's state whole."""

    def find_largest(self, curve: Curve, stage: Stage, remark: str = "") -> None:
        """Afterwards `Measurements.largest_of(curve)` is a batch that has trained."""
        found = self._steps.found

        def peak_of(size: int) -> int | None:
            self._steps.begin(stage, f"training on a batch of {size}{remark}")
            worst, ample = self._batches.worst(size), _AMPLE * found.budget
            expected = curve.at(size) if curve.points else found.first_peak
            if self._has_state and expected <= ample and size != found.batch_size:
                peak = self._attempt(self._steps.step(worst, size))
                if peak is None or peak <= ample:
                    return peak
            return self.try_as_in_an_epoch(worst, size)

        def timed_peak_of(size: int) -> int | None:
            if (peak := peak_of(size)) is not None:
                curve.seconds[size] = self._steps.seconds
            return peak

        most = max(found.batch_size, min(found.samples, _LARGEST_TRIED))
        search(curve, timed_peak_of, found.largest_of, found.batch_size, most)

    def try_as_in_an_epoch(self, worst: Any, size: int) -> int | None:
        """The peak of a step on `worst`, without the batches that wait. None if memory ran out."""
        return self._attempt(self._short_epoch(worst, size))

    def _short_epoch(self, worst: Any, size: int) -> Generator[Any, None, int]:
        """Batches of other shapes come first and leave their fragments, while the next ones wait on the card."""
        steps = self._steps
        steps.start_afresh()
        steps.batch_size = size
        usual = [self._batches.usual(size) for _ in range(PREFETCHED[DeviceKind.GPU])]
        shapes = {tuple(getattr(value, "shape", ()) for value in leaves(batch)) for batch in [worst, *usual]}
        self._shapes_vary |= len(shapes) > 1
        with steps.device.keeping_margin(steps.found.budget, self._shapes_vary):
            waiting = [as_tensors(batch) for batch in usual]
            for batch in usual:
                waiting.append(as_tensors(batch))
                yield waiting.pop(0)
            return (yield from steps.step(worst, size)) - sum(map(bytes_in, usual))

    def _attempt(self, batches: Generator[Any, None, int]) -> int | None:
        success = attempt(lambda: self._steps.run(batches))
        self._has_state = success is not None
        if success is None:
            log.info("dry-run:   it ran out of memory")
            return None
        return success.result
