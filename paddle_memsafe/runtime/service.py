"""Records the calls of a deployed model. A service has no loop, many threads, and may run for months."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TypeVar

from ..monitor.channel import Channel
from ..monitor.command import run_command
from ..monitor.failsafe import never_raises
from ..monitor.messages import GuardedCodeLoaded
from ..probes.process import OwnMemory, peak_rss
from ..records.lines import Step
from ..terms import SampleName
from .calls import CallSummary
from .core import current, settings
from .service_recording import ServiceRecording

__all__ = ["Service", "ServiceCall", "last_call", "service"]

_Result = TypeVar("_Result")


@dataclass
class ServiceCall:
    """One call of the user's, however many models it runs."""

    sample: SampleName | None = None
    step: Step | None = None
    """Set once the call is in the record."""
    when_done: dict[object, Callable[[], None]] = field(default_factory=dict)
    """What to do as the call ends, each under a key so that it is done once."""
    releases: dict[object, Callable[[], None]] = field(default_factory=dict)
    """The same, for what lets other calls begin. These come last."""
    waited: float = 0.0
    """Seconds in the queues for memory."""
    adjustments: dict[str, bool] = field(default_factory=dict)
    """What was done to make it fit, and whether that is exact."""
    peak: int = 0

    def summary(self) -> CallSummary:
        return CallSummary(all(self.adjustments.values()), tuple(self.adjustments), self.peak, self.waited)


@dataclass
class _Whole:
    """What the parts of one call have come to so far."""

    summary: CallSummary = field(default_factory=CallSummary)


class _Calls(threading.local):
    open: ServiceCall | None = None
    next_sample: SampleName | None = None
    last: CallSummary | None = None


class _Process:
    """What a forked worker must not share with its parent."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.memory = OwnMemory()
        self.recording = ServiceRecording()
        self.forks: dict[int, _Process] = {}


class Service:
    def __init__(self) -> None:
        self._calls = _Calls()
        self._process = _Process()
        current().cleanup.callback(lambda: self.recording.stop())

    @property
    def recording(self) -> ServiceRecording:
        return self._own().recording

    @property
    def open_call(self) -> ServiceCall | None:
        """That of the calling thread."""
        return self._calls.open

    @property
    def sample(self) -> SampleName | None:
        """Names the input of the calling thread's call: by its file, or else by the step of a loop around it."""
        call = self._calls.open
        sample = call.sample if call else None
        return next((loop.sample for loop in current().loops.innermost()), None) if sample is None else sample

    def note_file(self, path: SampleName | None) -> None:
        """The file that the open call is reading. Outside a call, the one that the next call will be given."""
        call = self._calls.open
        if call is None:
            self._calls.next_sample = path
        elif call.sample is None:
            call.sample = path

    def note_adjustment(self, adjustment: str, is_exact: bool) -> None:
        """A guard has made the open call fit in this way, such as `banded`."""
        if call := self._calls.open:
            name = str(adjustment)
            call.adjustments[name] = is_exact and call.adjustments.get(name, True)

    def note_memory(self) -> None:
        """Count what the process holds now towards the open call's peak. Call it before a model's tensors are freed."""
        if call := self._calls.open:
            call.peak = max(call.peak, self._own().memory.rss())

    @property
    def last_call(self) -> CallSummary | None:
        return self._calls.last

    def begin_page(self, name: SampleName | None) -> None:
        """The open call goes on to another page, which is a step of its own. Outside a call, as `note_file`."""
        call = self._calls.open
        if call is None:
            self._calls.next_sample = name
        elif name is not None and name != call.sample:
            if call.step:
                self.recording.end(call.step)
            call.sample, call.step = name, None

    @contextmanager
    def call(self) -> Iterator[ServiceCall]:
        """Around each entry point. Only the outermost block counts."""
        if self._calls.open:
            yield self._calls.open
            return
        with self._whole() as whole, self._part_of(whole) as call:
            yield call

    def each_result(self, results: Iterable[_Result]) -> Iterator[_Result]:
        """Around an entry point that is a generator. The work for each result is a `call`.

        `last_call` and `metrics` take them all as one, as the user does.
        """
        remaining = iter(results)
        with nullcontext(_Whole()) if self._calls.open else self._whole() as whole:
            while True:
                with nullcontext() if self._calls.open else self._part_of(whole):
                    try:
                        result = next(remaining)
                    except StopIteration:
                        return
                yield result
                del result  # a page's images must not stay while the next page is read

    @contextmanager
    def _whole(self) -> Iterator[_Whole]:
        whole = _Whole()
        try:
            yield whole
        except GeneratorExit:  # no more results are wanted
            self.recording.count(whole.summary)
            raise
        except BaseException as error:
            self.recording.count(whole.summary, error)
            raise
        self.recording.count(whole.summary)

    @contextmanager
    def _part_of(self, whole: _Whole) -> Iterator[ServiceCall]:
        call = self._calls.open = ServiceCall(self._calls.next_sample)
        self._calls.next_sample = None
        highest_before = peak_rss()
        try:
            yield call
        except Exception as error:
            self._explain(call, error)
            raise
        finally:
            self._take_peak(call, highest_before)
            self._calls.open = None
            self._calls.last = whole.summary = whole.summary.followed_by(call.summary())
            try:
                for action in call.when_done.values():
                    action()
            finally:
                for action in call.releases.values():
                    action()
                if call.step:
                    self.recording.end(call.step)

    @never_raises
    def _take_peak(self, call: ServiceCall, highest_before: int) -> None:
        """The system's own counter is exact, but speaks only of a call that beat all earlier ones."""
        self.note_memory()
        if (highest := peak_rss()) > highest_before:
            call.peak = max(call.peak, highest)

    def _own(self) -> _Process:
        """The first threads of a new worker may ask at the same time, and must get the same answer."""
        known, pid = self._process, os.getpid()
        if known.pid != pid:
            known = self._process = known.forks.setdefault(pid, _Process())
        return known

    def begin_step(self, shape: Sequence[int] | None) -> None:
        """A model is about to run on an input of this shape. The first in a call puts the call in the record."""
        if current().notices.is_new("a deployed model has run") and run_command():
            Channel.shared().send(GuardedCodeLoaded())
        self.note_memory()
        call = self._calls.open
        if call is None or call.step or current().loops.innermost() or not settings().is_on("monitor"):
            return  # a loop around the call has steps of its own
        call.step = self.recording.begin(call.sample, shape)

    def _explain(self, call: ServiceCall, error: Exception) -> None:
        self.begin_step(None)
        if not self.recording.deserves_post_mortem(error):
            return
        for loop in current().loops.innermost():
            loop.explain(error)
        if call.step:
            self.recording.explain(error, call.step)


def service() -> Service:
    return current().state(Service)


def last_call() -> CallSummary | None:
    """What this thread's last call of a deployed pipeline came to, even if it failed. None before the first."""
    return service().last_call
