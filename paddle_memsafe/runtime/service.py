"""Records the calls of a deployed model. A service has no loop, many threads, and may run for months."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from ..monitor.channel import Channel
from ..monitor.command import run_command
from ..monitor.messages import GuardedCodeLoaded, Origin
from ..monitor.recorder import Recorder
from ..records.lines import Step
from ..sizes import MIB
from ..terms import Phase, SampleName
from .core import current, settings
from .exits import SuddenExits
from .setup import setup_of

__all__ = ["Service", "ServiceCall", "service"]

MAX_RECORD_BYTES = 16 * MIB  # about 70,000 calls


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


class _Calls(threading.local):
    open: ServiceCall | None = None
    next_sample: SampleName | None = None


class Service:
    def __init__(self) -> None:
        self._calls = _Calls()
        self._pid = 0
        self._lock = threading.Lock()
        self._recorder: Recorder | None = None
        self._running = 0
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

    @contextmanager
    def call(self) -> Iterator[ServiceCall]:
        """Around each entry point. Only the outermost block counts."""
        if self._calls.open:
            yield self._calls.open
            return
        call = self._calls.open = ServiceCall(self._calls.next_sample)
        self._calls.next_sample = None
        try:
            yield call
        except Exception as error:
            self._explain(call, error)
            raise
        finally:
            self._calls.open = None
            try:
                for action in call.when_done.values():
                    action()
            finally:
                for action in call.releases.values():
                    action()
            self._end_step(call)

    def begin_step(self, shape: Sequence[int] | None) -> None:
        """A model is about to run on an input of this shape. The first in a call puts the call in the record."""
        if current().notices.is_new("a deployed model has run") and run_command():
            Channel.shared().send(GuardedCodeLoaded())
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
