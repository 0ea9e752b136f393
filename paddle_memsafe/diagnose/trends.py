"""Tells a leak from a spike from ordinary noise, a step at a time, in constant memory."""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..sizes import MIB, counted
from ..terms import Place, Series

__all__ = [
    "LEAST_GROWTH",
    "PLACES",
    "STEPS_TO_SEE_A_LEAK",
    "Growth",
    "LeakDetector",
    "SpikeDetector",
    "duration",
    "steady_rise",
]

PLACES = {Series.GPU: Place.GPU, Series.CPU: Place.HOST, Series.RSS: Place.HOST, Series.WORKERS: Place.WORKERS}
_SERIES_OF = {place: [series for series in PLACES if PLACES[series] is place] for place in Place}
STEPS_TO_SEE_A_LEAK = 200
"""About how many steps of one phase `LeakDetector` needs before it can report anything."""
# Allocator counts are exact. Resident sizes also move as the heap fragments, so they must grow more to be believed.
LEAST_GROWTH = {Series.GPU: 8 * MIB, Series.CPU: 8 * MIB, Series.RSS: 16 * MIB, Series.WORKERS: 48 * MIB}
_WARM_UP = 20  # steps that are ignored, while the optimizer's state and the caches are being made
_WIDENING = 4  # steps in a block of the finest scale, and blocks of one scale in a block of the next
_BLOCKS = 10  # blocks that must rise before growth counts as steady
_SCALES = 8  # the coarsest has blocks of 65,536 steps
_LEAST_RECENT_GROWTH = 64 * MIB  # at the finest scale
_EPOCHS = 5  # whose lowest sizes must rise
_LEAST_EPOCH = 20  # steps. A shorter one is joined to the next
_SHAPES_REMEMBERED = 4096
_SHAPE_CACHE_STEPS = 256  # with blocks this long, caches for new input shapes no longer explain growth
_INPUT_SIZE = "input"  # kept beside the series, to tell a leak from inputs that grow


def steady_rise(baselines: Sequence[float], least: float) -> float | None:
    """The rise per entry, if `baselines` climb by `least` or more throughout: in no single jump, and not levelling off."""
    rises = [after - before for before, after in zip(baselines, baselines[1:])]
    total, third = sum(rises), len(rises) // 3
    if not third or total < least or max(rises) > 0.4 * total or min(rises) < -0.15 * total:
        return None
    if sum(rise <= 0 for rise in rises) > len(rises) // 8:
        return None
    return total / len(rises) if sum(rises[-third:]) >= 0.65 * sum(rises[:third]) > 0 else None


@dataclass(frozen=True)
class Growth:
    series: Series
    per_step: float
    steps: int
    """How long it was seen to grow."""
    level: float = 0
    """The size that it has reached."""
    epochs: int = 0
    """If it was found by comparing epochs: how many."""

    @property
    def total(self) -> float:
        return self.per_step * self.steps


@dataclass
class _Scale:
    """The lowest value of each series in each of the last few blocks of steps."""

    baselines: deque[dict[str, float]] = field(default_factory=lambda: deque(maxlen=_BLOCKS))
    lowest: dict[str, float] = field(default_factory=dict)
    filled: int = 0
    fastest: dict[str, float] = field(default_factory=dict)
    """The highest typical rise that each series has shown. Growth well below it is a warm-up tailing off."""

    def add(self, values: Mapping[str, float], block: int) -> bool:
        for key, value in values.items():
            if value < self.lowest.get(key, value + 1):
                self.lowest[key] = value
        self.filled += 1
        if self.filled < block:
            return False
        self.baselines.append(self.lowest)
        self.lowest, self.filled = {}, 0
        return True


class LeakDetector:
    """Finds steady growth in the memory that is left between the steps of one phase.

    A block's minimum ignores spikes and the size of single batches. Blocks of 16, 64, 256... steps find fast growth
    early and slow growth in the end, and whole epochs find what each evaluation leaves behind.
    """

    def __init__(self) -> None:
        self.steps = 0
        self.epochs = 0
        """That have ended."""
        self.steps_in_epoch = 0
        self.latest: Mapping[Series, float] = {}
        self.recent: Growth | None = None
        """Fast growth in the last 40 steps. That is too short to tell it from a warm-up, so `add` does not return it."""
        self._scales = [_Scale() for _ in range(_SCALES)]
        self._epoch_lowest: dict[str, float] = {}
        self._past_epochs: deque[tuple[int, dict[str, float]]] = deque(maxlen=_EPOCHS)
        self._sizes: set[int] = set()
        self._last_new_size = 0

    def add(self, values: Mapping[Series, float], input_size: int = 0) -> Growth | None:
        """Take the sizes between two steps. Returns any growth that they complete; it is returned again while it lasts."""
        self.steps += 1
        self.steps_in_epoch += 1
        self.latest = values
        if input_size not in self._sizes:
            self._last_new_size = self.steps
            if len(self._sizes) < _SHAPES_REMEMBERED:
                self._sizes.add(input_size)
        if self.steps <= _WARM_UP:
            return None
        lowest: dict[str, float] = {_INPUT_SIZE: input_size}
        lowest.update(values.items())
        steps, found = 1, None
        for scale in self._scales:
            if not scale.add(lowest, _WIDENING):
                break
            lowest, steps = scale.baselines[-1], steps * _WIDENING
            if steps == _WIDENING:
                self.recent = self._judge(scale, steps)
                self._epoch_lowest = {key: min(size, self._epoch_lowest.get(key, size)) for key, size in lowest.items()}
            else:
                found = self._judge(scale, steps) or found
        return found

    def end_epoch(self) -> Growth | None:
        """An epoch, or a stretch between two evaluations, has ended. The first is a warm-up."""
        if self.steps_in_epoch < _LEAST_EPOCH:
            return None
        if self.epochs:
            self._past_epochs.append((self.steps_in_epoch, self._epoch_lowest))
        self.epochs, self.steps_in_epoch, self._epoch_lowest = self.epochs + 1, 0, {}
        for series, least in LEAST_GROWTH.items():
            values = [lowest[series] for _, lowest in self._past_epochs if series in lowest]
            rise = steady_rise(values, 4 * least) if len(values) == _EPOCHS else None
            if rise and values[-1] - values[-2] >= 0.9 * rise:
                steps = sum(length for length, _ in list(self._past_epochs)[:-1])
                return Growth(series, rise * (_EPOCHS - 1) / steps, steps, values[-1], _EPOCHS - 1)
        return None

    def forget_epochs(self, place: Place) -> None:
        for _, lowest in self._past_epochs:
            for series in _SERIES_OF[place]:
                lowest.pop(series, None)

    def forget(self, place: Place, within_steps: float = math.inf) -> None:
        """Start afresh for this place, at the scales that look back no further than that. Whole epochs are kept."""
        histories = []
        for power, scale in enumerate(self._scales, 1):
            if _BLOCKS * _WIDENING**power <= within_steps:
                histories += [*scale.baselines, scale.lowest, scale.fastest]
        for history in histories:
            for series in _SERIES_OF[place]:
                history.pop(series, None)
        self.recent = None

    def _judge(self, scale: _Scale, steps: int) -> Growth | None:
        baselines = scale.baselines
        if len(baselines) < _BLOCKS:
            return None
        # Kernel caches and the heap grow for a while with each new input shape.
        settling = self.steps - self._last_new_size < steps * _BLOCKS and steps < _SHAPE_CACHE_STEPS
        for series, least in LEAST_GROWTH.items():
            least = max(least, _LEAST_RECENT_GROWTH) if steps == _WIDENING else least
            if baselines[-1].get(series, 0) - baselines[0].get(series, math.inf) < least / 4:
                scale.fastest.pop(series, None)  # any warm-up is over
                continue
            values = [baseline[series] for baseline in baselines if series in baseline]
            typical = statistics.median(after - before for before, after in zip(values, values[1:]))
            scale.fastest[series] = fastest = max(typical, scale.fastest.get(series, 0))
            rise = steady_rise(values, least * (16 if settling and series is Series.RSS else 1))
            if rise and typical >= 0.9 * fastest and not _is_input_growing(baselines):
                return Growth(series, rise / steps, steps * _BLOCKS, self.latest.get(series, values[-1]))
        return None


def _is_input_growing(baselines: Sequence[Mapping[str, float]]) -> bool:
    inputs = [baseline[_INPUT_SIZE] for baseline in baselines]
    return inputs == sorted(inputs) and len(set(inputs)) > _BLOCKS // 2


class SpikeDetector:
    """Finds steps of one phase that briefly need far more than any before them, allowing for input size."""

    _WARM_UP = 3  # steps that only set the usual level
    _LEAST = 128 * MIB

    def __init__(self) -> None:
        self._steps = self._largest_input = 0
        self._usual: dict[Series, int] = {}

    def add(self, transient: Mapping[Series, int], input_size: int = 0) -> Series | None:
        """Take how far each series rose inside a step and fell again. Returns the series that spiked most, if any."""
        self._steps += 1
        spiked = None
        for series, size in transient.items():
            usual = self._usual.get(series, 0)
            if size > usual:
                scale = max(1.0, input_size / self._largest_input) if self._largest_input else 1.0
                if self._steps <= self._WARM_UP or size <= 2 * scale * usual + self._LEAST:
                    self._usual[series] = size
                elif spiked is None or size > transient[spiked]:
                    spiked = series
        if not spiked and input_size > self._largest_input:
            self._largest_input = input_size
        return spiked


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return counted(max(1, round(seconds)), "second")
