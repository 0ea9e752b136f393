"""Records the calls of a deployed model. A service has no loop, many threads, and may run for months."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TypeVar

from ..monitor.channel import Channel
from ..monitor.command import run_command
from ..monitor.failsafe import never_raises
from ..monitor.messages import GuardedCodeLoaded, Origin
from ..monitor.recorder import Recorder
from ..probes.process import OwnMemory, peak_rss
from ..records.lines import Step
from ..sizes import MIB
from ..terms import Phase, SampleName
from .calls import CallSummary
from .core import current, settings
from .exits import SuddenExits
from .setup import setup_of

__all__ = ["Service", "ServiceCall", "last_call", "service"]

MAX_RECORD_BYTES = 16 * MIB  # about 70,000 calls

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


class Service:
    def __init__(self) -> None:
        self._calls = _Calls()
        self._pid = 0
        self._lock = threading.Lock()
        self._recorder: Recorder | None = None
        self._running = 0
        self._memory: tuple[int, OwnMemory] | None = None
        current().cleanup.callback(self._stop)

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
            call.peak = max(call.peak, self._own_memory().rss())

    @property
    def last_call(self) -> CallSummary | None:
        return self._calls.last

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
        yield _Whole()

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
                self._end_step(call)

    @never_raises
    def _take_peak(self, call: ServiceCall, highest_before: int) -> None:
        """The system's own counter is exact, but speaks only of a call that beat all earlier ones."""
        self.note_memory()
        if (highest := peak_rss()) > highest_before:
            call.peak = max(call.peak, highest)

    def _own_memory(self) -> OwnMemory:
        if self._memory is None or self._memory[0] != os.getpid():
            self._memory = os.getpid(), OwnMemory()
        return self._memory[1]

    def begin_step(self, shape: Sequence[int] | None) -> None:
        """A model is about to run on an input of this shape. The first in a call puts the call in the record."""
        if current().notices.is_new("a deployed model has run") and run_command():
            Channel.shared().send(GuardedCodeLoaded())
        self.note_memory()
        call = self._calls.open
        if call is None or call.step or current().loops.innermost() or not settings().is_on("monitor"):
            return  # a loop around the call has steps of its own
        if self._pid != os.getpid():  # a forked server process starts a record of its own
            self._pid, self._lock, self._recorder, self._running = os.getpid(), threading.Lock(), None, 0
        with self._lock:
            recorder = self._recorder = self._recorder or self._start()
            recorder.step(Phase.PREDICT, None, [] if call.sample is None else [call.sample], shape)
            call.step = recorder.current_step
            self._running += call.step is not None

    def worker_pids(self) -> list[int]:
        return []

    def is_fed_by(self, origin: Origin) -> bool:
        return False

    def _start(self) -> Recorder:
        runtime = current()
        describe = functools.partial(setup_of, runtime)
        recorder = Recorder(settings().log_dir or "memsafe", "inference", self, describe, MAX_RECORD_BYTES)
        recorder.start()
        runtime.state(SuddenExits).add(runtime.patcher, recorder)
        runtime.reporter.default_recorder = recorder
        for finding in runtime.reporter.take_unrecorded():
            recorder.report(finding, already_logged=True)
        return recorder

    def _explain(self, call: ServiceCall, error: Exception) -> None:
        for loop in current().loops.innermost():
            loop.explain(error)
        self.begin_step(None)
        if self._recorder and call.step:
            with self._lock:
                self._recorder.explain(error, call.step)

    def _end_step(self, call: ServiceCall) -> None:
        if self._recorder and call.step:
            with self._lock:
                self._running -= 1
                if not self._running:
                    self._recorder.pause()

    def _stop(self) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder:
            recorder.stop()


def service() -> Service:
    return current().state(Service)


def last_call() -> CallSummary | None:
    """What this thread's last call of a deployed pipeline came to, even if it failed. None before the first."""
    return service().last_call
