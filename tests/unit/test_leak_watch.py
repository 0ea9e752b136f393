"""Verdicts that depend on what a closer look finds. Loops that really allocate are in tests/monitor/test_verdicts.py."""

import pytest

from paddle_memsafe.monitor.holders import _Holding
from paddle_memsafe.monitor.leak_watch import LeakWatch
from paddle_memsafe.sizes import GIB, MIB
from paddle_memsafe.terms import Series


class Heap:
    """An inspector that finds no holder, and `left` bytes after trimming."""

    def __init__(self, left):
        self.left = left

    def count_holdings(self):
        return {}

    def room_for(self, series):
        return 20 * GIB

    def collect_garbage(self, series):
        return 0, {series: self.left}


@pytest.mark.parametrize(("left", "severities"), [(300 * MIB, []), (700 * MIB, ["warning"])])
def test_growth_first_seen_at_the_end_is_a_leak_unless_trimming_gives_it_back(left, severities):
    watch = LeakWatch(Heap(left))
    for step in range(100):
        watch.add("train", None, {Series.RSS: (300 + 4 * step) * MIB})
        assert not watch.review()
    assert [finding.severity for finding in watch.finish()] == severities


class Sawtooth:
    """A loop that empties `predictions` as each epoch ends, and adds `leak` bytes to `kept` at every step.

    With `has_holes`, what it frees stays resident until the heap is trimmed.
    """

    def __init__(self, leak, has_holes):
        self.leak, self.has_holes = leak, has_holes
        self.predictions = self.kept = self.holes = 0

    def sizes(self):
        return {Series.RSS: 300 * MIB + self.predictions * MIB // 2 + self.kept * self.leak + self.holes}

    def count_holdings(self):
        return {
            "predictions[...]": _Holding("arrays", count=self.predictions, bytes=self.predictions * MIB // 2),
            "kept[...]": _Holding("arrays", count=self.kept, bytes=self.kept * self.leak),
        }

    def room_for(self, series):
        return 20 * GIB

    def trim_heap(self):
        self.holes = 0

    def collect_garbage(self, series):
        self.trim_heap()
        return 0, self.sizes()

    def warned_of(self, epochs, length):
        watch, findings = LeakWatch(self), []
        for epoch in range(epochs):
            for step in range(length):
                watch.add("train", epoch, self.sizes())
                findings += watch.review() if step % 10 == 0 else []
                self.predictions, self.kept = self.predictions + 1, self.kept + 1
                self.holes = max(0, self.holes - MIB // 4)
            self.holes += self.predictions * MIB // 2 if self.has_holes else 0
            self.predictions = 0
        findings += watch.finish()
        return {finding.details.get("holder") for finding in findings if finding.severity == "warning"}


@pytest.mark.parametrize("has_holes", [False, True])
@pytest.mark.parametrize("length", [190, 250, 333, 500])
@pytest.mark.parametrize(("leak", "holders"), [(0, set()), (MIB // 10, {"kept[...]"}), (MIB // 4, {"kept[...]"})])
def test_a_leak_is_told_from_what_each_epoch_clears(leak, holders, length, has_holes):
    assert Sawtooth(leak, has_holes).warned_of(8, length) == holders


class Process:
    """A loop with `kept` objects of 1 MiB, `other` live bytes, and `holes` that trimming gives back."""

    def __init__(self, has_holder=True, room=20 * GIB):
        self.has_holder, self.room = has_holder, room
        self.kept, self.other, self.holes = 0, 2 * GIB, 0
        self.watch, self.findings, self.steps = LeakWatch(self), [], 0

    def sizes(self):
        return {Series.RSS: self.kept * MIB + self.other + self.holes}

    def count_holdings(self):
        return {"kept[...]": _Holding("arrays", count=self.kept, bytes=self.kept * MIB)} if self.has_holder else {}

    def room_for(self, series):
        return self.room

    def trim_heap(self):
        self.holes = 0

    def collect_garbage(self, series):
        self.trim_heap()
        return 0, self.sizes()

    def run(self, steps, keeps_every=1, epoch=None):
        """Returns what has been said so far: a severity, or `withdrawn`."""
        for step in range(self.steps, self.steps + steps):
            self.watch.add("train", epoch, self.sizes())
            self.findings += self.watch.review() if step % 10 == 0 else []
            self.kept += bool(keeps_every) and step % keeps_every == 0
        self.steps += steps
        return ["withdrawn" if "withdrawn" in found.details else found.severity for found in self.findings]


def test_a_warning_stands_while_its_holder_grows_whatever_else_is_freed():
    process = Process(room=400 * MIB)
    assert process.run(300) == ["warning"]
    process.other -= GIB
    assert process.run(300) == ["warning"]


def test_a_warning_stands_while_its_holder_grows_slowly_and_falls_when_it_stops():
    process = Process(room=400 * MIB)
    process.run(300)
    assert process.run(600, keeps_every=20) == ["warning"]
    assert process.run(3000, keeps_every=None) == ["warning", "withdrawn"]


def test_a_possible_cache_that_grows_more_slowly_is_not_said_to_have_stopped():
    process = Process()
    process.run(250)
    assert process.run(500, keeps_every=20) == ["info", "info"]
    assert "kept[...] still grows" in process.findings[-1].message


@pytest.mark.parametrize("has_holder", [False, True])
@pytest.mark.parametrize("holes", [30 * MIB, 60 * MIB, GIB])
def test_trimming_as_each_epoch_begins_is_not_taken_for_levelling_off(has_holder, holes):
    process = Process(has_holder)
    for epoch in range(4):
        process.run(250, epoch=epoch)
        process.holes += holes
        said = process.run(150, epoch=epoch)
    assert said == ["info", "warning"]


@pytest.mark.parametrize(("keeps_every", "freed", "severities"), [(1, GIB, ["warning"]), (None, 0, [])])
def test_a_free_just_before_the_end_does_not_hide_that_the_holder_still_grew(keeps_every, freed, severities):
    process = Process()
    process.run(600)
    process.other -= freed
    process.run(3 if freed else 60, keeps_every)
    assert [finding.severity for finding in process.watch.finish()] == severities
