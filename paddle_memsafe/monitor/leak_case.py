"""What is known of one growth of memory, from when it is first seen until it is dismissed or withdrawn.

There are two kinds of evidence. The sizes between steps cost nothing, but they also fall when this package collects
garbage or trims the heap. So they can only raise a doubt. A `Look` is always taken just after both have been done, so
what they free cannot show as a difference between two looks. Only such a difference shows that growth has stopped.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from ..diagnose.trends import Growth, LeakDetector
from ..findings import Finding
from ..terms import Severity, Sizes
from .holders import Holdings

__all__ = ["LEAST_STEPS_BETWEEN_LOOKS", "STILL_RISING", "Case", "Change", "Look"]

LEAST_STEPS_BETWEEN_LOOKS = 5
STILL_RISING = 0.25
"""Growth goes on while it keeps this share of its first rate."""
_LEAST_TO_EMPTY = 4  # objects. Fewer may have been counted under another variable's name
_LEAST_HOLDER_GAIN = 0.01  # of the expected growth, for a holder that gains bytes but no objects


class Look(NamedTuple):
    """What a closer look found, with nothing left that could be reclaimed."""

    step: int
    sizes: Sizes
    """Empty for the memory of another process, which cannot be collected or trimmed."""
    holdings: Holdings


class Change(NamedTuple):
    """The difference between two looks. A share is a rise, divided by what the growth would have added."""

    memory_share: float
    holder_share: float
    holder_grew: bool
    was_cleared: bool

    @property
    def share(self) -> float:
        return max(self.memory_share, self.holder_share)


@dataclass
class Case:
    """Steps are counted in the detector's phase, and judged an interval at a time."""

    growth: Growth
    detector: LeakDetector
    first_look: Look
    finding: Finding | None = None
    quiet_intervals: int = 0
    """How many intervals in a row have shown no rise in the sizes between steps."""
    needs_a_look: bool = False
    has_outlived_an_epoch: bool = False
    highest: float = 0
    _most_held: dict[str, float] = field(default_factory=dict)
    _emptied: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        look, growth = self.first_look, self.growth
        self.interval = growth.steps * (0.5 if growth.epochs else 0.3)
        self._looks = [look]
        self._reference: tuple[int, float] = look.step, look.sizes.get(growth.series, growth.level)
        """The step at which the last interval began, and the lowest size in that interval."""
        self._interval_start, self._lowest = look.step, math.inf
        self._epochs_at_opening = self._epochs_at_reference = self._epochs_at_interval_start = self.detector.epochs
        self.without_emptied(look.holdings)

    @property
    def is_warning(self) -> bool:
        return self.finding is not None and self.finding.severity == Severity.WARNING

    @property
    def holder(self) -> str | None:
        """The path that the finding names."""
        return self.finding.details.get("holder") if self.finding else None

    @property
    def steps_open(self) -> int:
        return self.detector.steps - self.first_look.step

    @property
    def steps(self) -> int:
        return self.growth.steps + self.steps_open

    @property
    def is_due(self) -> bool:
        """Whether enough has been added for a second count to show the holder."""
        return self.steps_open >= max(LEAST_STEPS_BETWEEN_LOOKS, self.growth.steps // (self.growth.epochs or 32))

    @property
    def was_trimmed_away(self) -> bool:
        """Whether trimming the heap, as the case opened, gave back most of the growth."""
        growth = self.growth
        return growth.level - self.first_look.sizes.get(growth.series, growth.level) > growth.total / 2

    @property
    def can_be_looked_at(self) -> bool:
        return self.growth.series in self.first_look.sizes

    @property
    def was_looked_at_lately(self) -> bool:
        """Whether a look may have lowered the sizes that `latest_share` compares."""
        return len(self._looks) > 1 and self._looks[-1].step >= self._reference[0]

    def latest_share(self) -> float:
        """The latest rise in the sizes between steps, as a share of what the growth would have added."""
        return self._share_since_reference(self.detector.steps, self.detector.latest.get(self.growth.series, 0))

    def follow(self, size: float) -> None:
        """Take the size between two steps. The lowest size of each interval is compared with that of the one before."""
        self._lowest, self.highest = min(self._lowest, size), max(self.highest, size)
        if self.detector.steps - self._interval_start < self.interval:
            return
        if self._reference[1] - self._lowest > self.growth.total / 2:
            self.quiet_intervals += 2  # a fall says as much as two level intervals
        elif self._interval_start > self._reference[0]:
            if self._share_since_reference(self._interval_start, self._lowest) > STILL_RISING:
                self.note_rise()
            else:
                self.quiet_intervals += 1
        self.needs_a_look = self.quiet_intervals > 0
        self._reference = self._interval_start, self._lowest
        self._interval_start, self._lowest = self.detector.steps, math.inf
        self._epochs_at_reference, self._epochs_at_interval_start = self._epochs_at_interval_start, self.detector.epochs

    def note_rise(self) -> None:
        """The growth has gone on through the last interval."""
        self.quiet_intervals = 0
        self.has_outlived_an_epoch |= self._epochs_at_reference > self._epochs_at_opening

    def add_look(self, look: Look, least_steps: float) -> tuple[Change, int]:
        """Compare it with the latest look that is `least_steps` older, or else the oldest. Also returns their distance."""
        earlier = next((old for old in reversed(self._looks) if look.step - old.step >= least_steps), self._looks[0])
        self._looks = [*self._looks[self._looks.index(earlier) :], look]
        self.without_emptied(look.holdings)
        return self.change_between(earlier, look), look.step - earlier.step

    def change_between(self, earlier: Look, later: Look) -> Change:
        series, path = self.growth.series, self.holder or ""
        expected = self.growth.per_step * max(1, later.step - earlier.step)
        rise = later.sizes.get(series, 0) - earlier.sizes.get(series, 0)
        was_cleared = -rise > self.growth.total / 2
        then, now = earlier.holdings.get(path), later.holdings.get(path)
        if now is None:
            return Change(rise / expected, 0, False, was_cleared)
        objects, gain = now.count - (then.count if then else 0), now.bytes - (then.bytes if then else 0)
        # A tensor's own bytes leave out the graph that it keeps, so its holder is measured by the number of objects.
        share = objects * self.growth.per_step * self.steps / max(1, now.count) if now.with_graph else gain
        has_grown = objects > 0.5 or (objects > -0.5 and gain > _LEAST_HOLDER_GAIN * expected)
        return Change(rise / expected, share / expected, has_grown, was_cleared or objects < -0.5)

    def without_emptied(self, holdings: Holdings) -> Holdings:
        """Take a new count. A holder that has been seen to empty is not the leak, however full it is again."""
        for path, most in self._most_held.items():
            if most >= _LEAST_TO_EMPTY and (path not in holdings or holdings[path].count < most / 2):
                self._emptied.add(path)
        for path, held in holdings.items():
            self._most_held[path] = max(held.count, self._most_held.get(path, 0))
        return {path: held for path, held in holdings.items() if path not in self._emptied}

    def _share_since_reference(self, step: int, size: float) -> float:
        return (size - self._reference[1]) / (self.growth.per_step * max(1, step - self._reference[0]))
