"""Decides whether growth is a leak, and keeps that verdict up to date.

Growth that `LeakDetector` finds opens a case, one at a time for each place. The case is dismissed if the memory is garbage,
or sits in a container with a size limit. Otherwise it is reported as `info`, since it may be a cache, and becomes a
`warning` once it has proved itself or threatens the run. If it levels off or is cleared, the finding is withdrawn.
A warning is never withdrawn while its holder grows.
"""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import replace
from typing import Protocol

from ..diagnose.leaks import Holder, Outlook, as_certain, as_possible_cache, leak_finding, slowed, withdrawn
from ..diagnose.trends import LEAST_GROWTH, PLACES, Growth, LeakDetector
from ..findings import Finding
from ..sizes import MIB
from ..terms import Phase, Place, Series, Sizes
from .command import run_command
from .holders import Holdings, bounded_gain, graph_holders, growing_holder
from .leak_case import LEAST_STEPS_BETWEEN_LOOKS, STILL_RISING, Case, Look

__all__ = ["Inspector", "LeakWatch"]

_EVALUATION = re.compile(r"eval|val|test", re.I)  # phases in which a metric keeps its results until the end
_FEW_STEPS_LEFT = 500
_LAST_STEPS = 50
_LAST_SHARE = 0.1  # of what the process holds. Saving a checkpoint takes memory too
_THREATENING_SHARE = 0.2  # of all the memory that was left when the growth began
_PROVING_STEPS = 5000  # of growth, in a loop that has no epochs to compare
_LIVE_GRAPH = MIB // 4  # a step. A graph that has been through its backward pass keeps less
_NEGLIGIBLE = 0.1  # of the growth that was seen
_LARGE_AT_THE_END = 256 * MIB
_RISING_AT_THE_END = 0.7  # of the rate that was first seen
_A_FALL = -0.5  # of the same


class Inspector(Protocol):
    """The closer looks that a case needs. They take time, so they are made only then."""

    def count_holdings(self) -> Holdings: ...

    def room_for(self, series: Series) -> int | None:
        """The bytes that a series can still grow by."""

    def collect_garbage(self, series: Series) -> tuple[int, Sizes]:
        """Returns how far the series fell by garbage alone, and the sizes that are left once the heap is trimmed too.

        They must be measured as those given to `LeakWatch.add` are, since the two are compared.
        """

    def trim_heap(self) -> None: ...


class LeakWatch:
    """`unit` is what a step stands for in messages."""

    def __init__(self, inspector: Inspector, unit: str = "step") -> None:
        self._inspector = inspector
        self._unit = unit
        self._detectors: dict[str, LeakDetector] = defaultdict(LeakDetector)
        self._is_evaluation: dict[str, bool] = {}
        self._has_evaluated: set[str] = set()
        """The phases that an evaluation has interrupted since their last step."""
        self._epochs: dict[str, int | None] = {}
        self._cases: dict[Place, Case] = {}
        self._new: list[tuple[Growth, LeakDetector]] = []
        self._findings: list[Finding] = []
        self._ceilings: dict[Series, float] = {}
        """Sizes up to which growth has been seen to be harmless."""
        self._last_looks: dict[tuple[Place, LeakDetector], Look] = {}
        self._reported = 0
        self._has_begun_an_epoch = self._has_ended = False

    def add(self, phase: str, epoch: int | None, sizes: Sizes, input_size: int = 0) -> None:
        """Take the sizes as a step begins."""
        if phase not in self._is_evaluation:
            self._is_evaluation[phase] = bool(_EVALUATION.match(phase))
        if self._is_evaluation[phase]:
            self._has_evaluated.update(self._detectors)
            return
        detector = self._detectors[phase]
        if self._epochs.setdefault(phase, epoch) != epoch or phase in self._has_evaluated:
            self._epochs[phase] = epoch
            self._has_evaluated.discard(phase)
            epochs = detector.epochs
            if growth := detector.end_epoch():
                self._new.append((growth, detector))
            self._has_begun_an_epoch |= detector.epochs > epochs
        if growth := detector.add(sizes, input_size):
            self._new.append((growth, detector))
        for case in self._cases.values():
            if case.detector is detector and case.growth.series in sizes:
                case.follow(sizes[case.growth.series])

    def review(self, step_seconds: float = 0, has_run_out: bool = False) -> list[Finding]:
        """The findings that are new, or replace earlier ones. Call it between steps, every few of them."""
        if self._has_begun_an_epoch:
            self._has_begun_an_epoch = False
            self._see_what_was_cleared()
        for case in list(self._cases.values()):
            if case.needs_a_look:
                self._see_whether_it_has_stopped(case)
        for detector in self._detectors.values():
            recent = detector.recent
            if recent and PLACES[recent.series] not in self._cases and (has_run_out or self._threatens(recent)):
                self._new.append((recent, detector))
        while self._new:
            self._open(*self._new.pop(0))
        for case in list(self._cases.values()):
            if case.is_warning:
                continue
            is_large = case.growth.per_step * case.steps > _THREATENING_SHARE * case.growth.level
            is_sure = self._is_proved(case) or (has_run_out and is_large)
            if (case.is_due or has_run_out) and (is_sure or not case.finding):
                self._report(case, step_seconds, is_sure)
        findings, self._findings = self._findings, []
        return findings

    def room_if_near_end(self, transient: Sizes) -> int | None:
        """The bytes left, if growth will soon use them up. `transient` is what a step needs for a moment."""
        recent = [detector.recent for detector in self._detectors.values() if detector.recent]
        for growth in [*(case.growth for case in self._cases.values()), *recent]:
            room = self._inspector.room_for(growth.series)
            margin = max(_LAST_STEPS * growth.per_step, _LAST_SHARE * growth.level)
            if room is not None and room - transient.get(growth.series, 0) < margin:
                return room
        return None

    def finish(self, step_seconds: float = 0) -> list[Finding]:
        """The loop has ended. Growth that lasted to its end, with no epoch left that could clear it, is a leak."""
        for detector in self._detectors.values():
            if growth := detector.end_epoch():
                self._new.append((growth, detector))
            if (recent := detector.recent) and recent.per_step * detector.steps > _LARGE_AT_THE_END:
                self._new.append((recent, detector))
        self._has_ended = True
        findings = self.review(step_seconds)
        for case in list(self._cases.values()):
            is_sure = not case.is_warning and self._has_no_epochs_to_wait_for(case) and self._rose_to_the_end(case)
            if not case.finding or is_sure:
                self._report(case, step_seconds, is_sure or self._is_proved(case))
        findings += self.review(step_seconds)
        self._has_ended = False  # a loop may be entered again
        return findings

    def _see_what_was_cleared(self) -> None:
        """What an epoch frees stays resident as holes in the heap, and would hide whether anything else is kept."""
        has_grown = any(place is Place.HOST for place, _ in self._last_looks)
        if has_grown and not (Place.HOST in self._cases and self._cases[Place.HOST].is_warning):
            self._inspector.trim_heap()
        for case in list(self._cases.values()):
            if not case.is_warning and not case.growth.epochs:
                change, _ = case.add_look(self._look(case), case.interval)
                if change.was_cleared and change.share <= STILL_RISING:
                    self._close_as_over(case, change.holder_grew)

    def _see_whether_it_has_stopped(self, case: Case) -> None:
        """The sizes between steps have stopped rising. A look decides whether the growth has stopped too."""
        case.needs_a_look = False
        change, steps = case.add_look(self._look(case), case.interval / 2)
        if change.holder_share > STILL_RISING and steps < 1.5 * case.interval:
            case.note_rise()
        goes_on = change.share > STILL_RISING or (case.is_warning and change.holder_grew)
        # Looks that are two intervals apart say as much as two quiet intervals. A warning waits for both.
        looks_suffice = steps >= 1.5 * case.interval and case.can_be_looked_at and not case.is_warning
        if not goes_on and (change.was_cleared or case.quiet_intervals >= 2 or looks_suffice):
            self._close_as_over(case, change.holder_grew)
        elif case.is_warning and case.quiet_intervals > 2:
            case.interval *= 2  # looks take time, and this may go on for the rest of the run

    def _rose_to_the_end(self, case: Case) -> bool:
        if not case.is_due:
            return True
        share = case.latest_share()
        # A fall is no levelling off: something was freed, by a look or by the loop, and may have hidden the growth.
        if case.can_be_looked_at and (case.was_looked_at_lately or share < _A_FALL):
            change, _ = case.add_look(self._look(case), LEAST_STEPS_BETWEEN_LOOKS)
            share = change.share if case.quiet_intervals else max(share, change.share)
        return share > _RISING_AT_THE_END

    def _open(self, growth: Growth, detector: LeakDetector) -> None:
        place = PLACES[growth.series]
        other = self._cases.get(place)
        # Growth from epoch to epoch says more than that within one, so it may take over from a young case.
        if other and (not growth.epochs or other.is_warning or other.steps > growth.steps / 2):
            return
        is_harmless = growth.level <= self._ceilings.get(growth.series, 0) and not growth.epochs
        case = None if is_harmless else self._new_case(growth, detector)
        if case is None:
            detector.forget(place, growth.steps)
            return
        if other and other.finding:  # the new finding will replace this one, and may name another holder
            details = {key: value for key, value in other.finding.details.items() if key != "holder"}
            case.finding = replace(other.finding, details=details)
        self._cases[place] = case

    def _new_case(self, growth: Growth, detector: LeakDetector) -> Case | None:
        """None if the growth is garbage, holes in the heap, or a container with a size limit that is filling."""
        key = PLACES[growth.series], detector
        garbage, sizes = self._inspector.collect_garbage(growth.series)
        earlier, look = self._last_looks.get(key), Look(detector.steps, sizes, {})
        if garbage > growth.total / 2:  # a leak beneath the garbage shows only from one collection to the next
            lasting = _lasting_rate(growth, earlier, look) or 0
            if lasting * growth.steps < LEAST_GROWTH[growth.series]:
                self._last_looks[key] = look
                return None
        look = self._last_looks[key] = look._replace(holdings=self._holdings(growth))
        rate = _lasting_rate(growth, earlier, look)
        if rate is not None and rate < _NEGLIGIBLE * growth.per_step:
            return None
        if rate is not None and rate < 0.7 * growth.per_step:
            growth = replace(growth, per_step=rate)
        return Case(growth, detector, look)

    def _close_as_over(self, case: Case, holder_grew: bool) -> None:
        ceiling = case.highest + case.growth.per_step * case.steps / 4
        self._close(case, ceiling, keep_epochs=not case.growth.epochs, holder_grew=holder_grew)

    def _close(self, case: Case, ceiling: float, keep_epochs: bool = False, holder_grew: bool = False) -> None:
        """With `keep_epochs`, the past epochs can still show a slower leak beneath this growth."""
        growth, place = case.growth, PLACES[case.growth.series]
        del self._cases[place]
        for series, level in case.detector.latest.items():  # the other series of this place grew by as much
            if PLACES.get(series) is place:
                self._ceilings[series] = level + ceiling - case.detector.latest.get(growth.series, 0)
        for detector in self._detectors.values():
            detector.forget(place)
            if not keep_epochs:
                detector.forget_epochs(place)
        if case.finding:
            ending = slowed if holder_grew else withdrawn
            self._findings.append(ending(case.finding, f"by {self._unit} {case.detector.steps:,}"))

    def _look(self, case: Case) -> Look:
        _, sizes = self._inspector.collect_garbage(case.growth.series)
        return Look(case.detector.steps, sizes, self._holdings(case.growth))

    def _holdings(self, growth: Growth) -> Holdings:
        return {} if growth.series is Series.WORKERS else self._inspector.count_holdings()  # other processes

    def _was_reclaimable(self, case: Case) -> bool:
        """Whether what was added since the case opened is garbage, or holes in the heap that trimming gives back."""
        series = case.growth.series
        _, sizes = self._inspector.collect_garbage(series)
        expected = case.growth.per_step * case.steps_open
        return series in sizes and sizes[series] - case.first_look.sizes[series] < _NEGLIGIBLE * expected

    def _threatens(self, growth: Growth, steps: int | None = None) -> bool:
        room = self._inspector.room_for(growth.series)
        if room is None:
            return False
        grown = growth.per_step * (steps or growth.steps)
        return room < _FEW_STEPS_LEFT * growth.per_step or grown > _THREATENING_SHARE * (grown + room)

    def _is_proved(self, case: Case) -> bool:
        has_lasted = case.steps >= _PROVING_STEPS and self._has_no_epochs_to_wait_for(case)
        if case.quiet_intervals:
            return False
        return (
            bool(case.growth.epochs)
            or case.has_outlived_an_epoch
            or has_lasted
            or self._threatens(case.growth, case.steps)
        )

    def _has_no_epochs_to_wait_for(self, case: Case) -> bool:
        """Predictions are kept for the caller, and a first epoch may clear what it has gathered."""
        phase = next(name for name, detector in self._detectors.items() if detector is case.detector)
        has_spanned_one = case.detector.epochs and case.steps > case.detector.steps_in_epoch
        return phase != Phase.PREDICT and bool(has_spanned_one or self._epochs[phase] is None)

    def _report(self, case: Case, step_seconds: float, is_sure: bool) -> None:
        growth, before = replace(case.growth, steps=case.steps), case.first_look.holdings
        steps_between, known_holder = case.steps_open, case.holder
        if is_sure and not known_holder and steps_between > case.growth.steps / 4 and self._was_reclaimable(case):
            self._close(case, 0)
            return
        after, added = case.without_emptied(self._holdings(growth)), growth.per_step * steps_between
        if not steps_between:  # the loop is over, so the holder must be told from one count
            before, added = {path: held for path, held in after.items() if held.count < growth.steps / 2}, growth.total
        room = self._inspector.room_for(growth.series)
        bounded, still_to_fill = bounded_gain(before, after)
        has_no_limit = known_holder in after and after[known_holder].spare is None
        if not has_no_limit and bounded > 0.6 * added and (room is None or still_to_fill < room):
            # A ceiling of twice the growth so far at most, so that a leak beside it is still looked for.
            self._close(case, max(case.highest, growth.level) + min(still_to_fill, growth.total))
            return
        holder = growing_holder(before, after, added, with_bounded=room is not None and still_to_fill >= room)
        if self._has_ended and not (case.is_due or holder or case.finding) and case.was_trimmed_away:
            self._close(case, 0)  # no later look can tell it from holes in the heap
            return
        growth = case.growth if growth.epochs else growth
        outlook = Outlook(room, step_seconds)
        finding = leak_finding(growth, outlook, holder, graph_holders(before, after), self._unit, run_command())
        if known_holder and "holder" not in finding.details and case.finding:  # it went with the loop's variables
            finding = as_certain(case.finding)
        if not is_sure and not _keeps_live_graphs(holder, growth):
            finding = as_possible_cache(finding)
        self._reported += case.finding is None
        number = case.finding.details["growth"] if case.finding else self._reported
        case.finding = replace(finding, details={**finding.details, "growth": number})
        self._findings.append(case.finding)


def _lasting_rate(growth: Growth, earlier: Look | None, now: Look) -> float | None:
    """The growth a step, less garbage, holes in the heap and bounded containers. None if there is no recent look."""
    series, steps = growth.series, now.step - earlier.step if earlier else 0
    if not earlier or series not in now.sizes or growth.epochs or not growth.steps / 2 < steps < 2.5 * growth.steps:
        return None
    return (now.sizes[series] - earlier.sizes[series] - bounded_gain(earlier.holdings, now.holdings)[0]) / steps


def _keeps_live_graphs(holder: Holder | None, growth: Growth) -> bool:
    """No cache does that. Kept predictions have graphs too, but there the tensors themselves are what grows."""
    if not holder or not holder.with_graph or growth.per_step < _LIVE_GRAPH:
        return False
    return holder.bytes - holder.saved_bytes < growth.total / 2
