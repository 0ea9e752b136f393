"""Chooses the axis, the maps to keep and the height of each sweep's bands: the quickest choice that fits."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from .graph import HEIGHT, WIDTH, Node, pending_ancestors
from .schedule import Schedule
from .stages import Stage, stages_for

__all__ = ["BandsDoNotFit", "Plan", "Tuning", "plan"]

_SCRATCH_SHARE = 8
_WORK_OF_A_NUMBER = 20  # multiplications that take as long as reading and writing one number does
_GOOD_ENOUGH = 1.15  # of the time that the operators would take whole
_MOST_STEPS = 512


@dataclass(frozen=True)
class Tuning:
    """What makes bands quick for one way of running operators. None of it bears on the output."""

    band_pixels: int
    """Of the largest map. Taller bands are no quicker."""
    most_scratch: int
    """Bytes. An operator that would need more makes its rows in parts."""
    work_of_a_call: float
    """The multiplications that take as long as calling an operator does."""


# An allocator maps a block of more than 32 MiB afresh each time, which is slow.
_FOR_SINGLE_OPERATORS = Tuning(band_pixels=1 << 18, most_scratch=24 << 20, work_of_a_call=3e6)


class BandsDoNotFit(Exception):
    """No plan fits. `needed` is the bytes of the smallest, or None if there is no exact plan at all."""

    def __init__(self, needed: int | None = None) -> None:
        super().__init__(needed)
        self.needed = needed


@dataclass(frozen=True)
class Plan:
    targets: Sequence[Node]
    wanted: Collection[Node]
    steps: Sequence[tuple[Stage, Schedule | None]]
    peak: int
    """Bytes, beside the maps that have their values already."""
    work: float


def plan(
    targets: Sequence[Node],
    room: int,
    wanted: Collection[Node] = (),
    tuning: Tuning = _FOR_SINGLE_OPERATORS,
) -> Plan:
    """How to compute `targets` in `room` bytes. Raises BandsDoNotFit.

    `wanted` maps may be needed later, so those on the way are kept if there is room.
    """
    nodes = pending_ancestors(targets)
    size = [max(each.shape[axis] for node in nodes for each in [node, *node.inputs]) for axis in (HEIGHT, WIDTH)]
    least_work = sum(map(_work, nodes))
    least_peak = math.inf
    for kept in dict.fromkeys([frozenset(wanted).intersection(nodes), frozenset()]):
        best = None
        # Rows lie together in memory, and are added up in stock's order. So columns are for a strip, or a last resort.
        for axis in (HEIGHT, WIDTH) if size[1] <= 4 * size[0] else (WIDTH, HEIGHT):
            shares = _shares(size[axis - HEIGHT], tuning.band_pixels / math.prod(size))
            for largest_kept in _sizes_to_keep(nodes, room):
                stages = stages_for(targets, kept, axis, largest_kept)
                steps, peak, work = _fit(stages, axis, shares, room, tuning, least_peak)
                least_peak = min(least_peak, peak)
                if peak <= room and (best is None or work < best.work):
                    best = Plan(targets, kept, steps, peak, work)
                elif best:  # keeping still less only adds work
                    break
                if best and best.work <= _GOOD_ENOUGH * least_work:
                    return best
            if best:
                return best
    raise BandsDoNotFit(int(least_peak))


def _sizes_to_keep(nodes: Sequence[Node], room: int) -> Iterator[int]:
    """The limits on a kept map that are worth trying, the most generous first."""
    last = math.inf
    for size in sorted({node.bytes for node in nodes}, reverse=True):
        if size <= room and size < last / 1.5 and size >= room / 256:
            last = size
            yield size
    yield min(room // 256, int(min(last, room)) - 1)


def _shares(length: int, largest: float) -> list[float]:
    """Heights of a band, as shares of the image. They end at a single row, unless that would take too many steps."""
    least = 1 / min(length, _MOST_STEPS)
    shares = [max(least, min(1.0, largest))]
    while shares[-1] > least:
        shares.append(max(least, shares[-1] / 2))
    return shares


def _fit(
    stages: Sequence[Stage], axis: int, shares: Sequence[float], room: int, tuning: Tuning, to_beat: float
) -> tuple[list[tuple[Stage, Schedule | None]], int, float]:
    """Each stage with the tallest bands that fit; the peak; and the work. It gives up on a peak above `to_beat`."""
    steps: list[tuple[Stage, Schedule | None]] = []
    held, peak, work = 0, 0, 0.0
    for stage in stages:
        held += sum(node.bytes for node in stage.kept | {stage.root})
        if max(peak, held) > max(room, to_beat):
            return steps, max(peak, held), work
        schedule = None
        if stage.swept:
            schedule, extra = _tallest(stage, axis, shares, room - held, tuning.most_scratch)
            work += sum(map(_work, stage.swept)) + tuning.work_of_a_call * schedule.calls()
        else:
            extra = stage.root.scratch_per_row(axis) * stage.root.shape[axis]
            work += _work(stage.root)
        steps.append((stage, schedule))
        peak = max(peak, held + extra)
        held -= sum(node.bytes for node in stage.frees)
    return steps, peak, work


def _tallest(stage: Stage, axis: int, shares: Sequence[float], room: int, most_scratch: int) -> tuple[Schedule, int]:
    """The schedule and its peak. If none fits, that of the thinnest bands."""
    most_scratch = min(most_scratch, max(0, room) // _SCRATCH_SHARE)
    tallest = Schedule(stage, axis, shares[0], most_scratch)
    if (peak := tallest.peak()) <= room:
        return tallest, peak
    thinnest = Schedule(stage, axis, shares[-1], 0)
    least = thinnest.peak()
    for share in shares[1:] if least <= room else ():
        schedule = Schedule(stage, axis, share, most_scratch)
        if (peak := schedule.peak()) <= room:
            return schedule, peak
    return thinnest, least


def _work(node: Node) -> float:
    assert node.operator
    return math.prod(node.shape) * (node.operator.work + _WORK_OF_A_NUMBER)
