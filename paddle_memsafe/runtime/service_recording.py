"""The record of one process of a service, and its part in the service's totals."""

from __future__ import annotations

import functools
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from ..errors import BudgetError
from ..log import log, warn_once
from ..monitor.failsafe import never_raises
from ..monitor.messages import Origin
from ..monitor.recorder import Recorder
from ..monitor.service_records import default_folder, prune
from ..monitor.totals import add_counts, forget_ended_services, service_totals
from ..probes.family import service_id
from ..records.lines import Done, End, Step
from ..shortages import shortage_behind
from ..sizes import MIB
from ..terms import Phase, RunState, SampleName, Series
from .calls import CallOutcome, CallSummary
from .core import current, settings
from .exits import SuddenExits
from .patching import Patch
from .setup import setup_of

__all__ = ["ServiceRecording"]

MAX_RECORD_BYTES = 16 * MIB  # about 70,000 calls
_EXPLAINED_IN_A_ROW = 5
_SECONDS_BETWEEN_EXPLANATIONS = 60


class ServiceRecording:
    """Any thread may call it. A forked process needs one of its own."""

    def __init__(self) -> None:
        self.recorder: Recorder | None = None
        self._lock = threading.Lock()
        self._counting = threading.Lock()  # so that threads need not poll the lock between processes
        self._running = 0
        self._failures: Counter[str] = Counter()
        self._explained_at: dict[str, float] = {}
        self._counted_findings: Counter[str] = Counter()
        self._has_joined = False

    def open(self) -> None:
        with self._lock:
            if not self.recorder:
                self._start()

    def begin(self, sample: SampleName | None, shape: Sequence[int] | None) -> Step | None:
        with self._lock:
            recorder = self.recorder or self._start()
            recorder.step(Phase.PREDICT, None, [] if sample is None else [sample], shape, overlaps=self._running > 0)
            self._running += recorder.current_step is not None
            return recorder.current_step

    def end(self, step: Step) -> None:
        if recorder := self.recorder:
            with self._lock:
                self._running -= 1
                if self._running:
                    recorder.journal.add(Done(step.number))
                else:
                    recorder.pause()

    def deserves_post_mortem(self, error: Exception) -> bool:
        """A service under load may refuse every call. Each kind of failure is explained a few times, and then rarely."""
        if not (shortage := shortage_behind(error)):
            return True
        kind, now = str(shortage.refusal or "out of memory"), time.monotonic()
        with self._lock:
            self._failures[kind] += 1
            count = self._failures[kind]
            is_due = count <= _EXPLAINED_IN_A_ROW or now - self._explained_at[kind] >= _SECONDS_BETWEEN_EXPLANATIONS
            if is_due:
                self._explained_at[kind] = now
        if count > _EXPLAINED_IN_A_ROW and (is_due or count == _EXPLAINED_IN_A_ROW + 1):
            log.warning(f"{count:,} calls of this process have failed as '{kind}'; only one a minute is explained")
        return is_due

    def explain(self, error: Exception, step: Step) -> None:
        if recorder := self.recorder:
            with self._lock:
                recorder.explain(error, step)

    @never_raises
    def count(self, summary: CallSummary | None = None, error: BaseException | None = None) -> None:
        """Add a call that has ended, and this process's new findings, to the totals."""
        recorder = self.recorder
        writer = recorder.journal.writer if recorder else None
        try:
            with self._counting, service_totals() as totals:
                record = writer.path if writer and writer.working else None
                totals.note_worker(record, recorder.sizes.get(Series.GPU_RESERVED, 0) if recorder else 0)
                findings = Counter(recorder.journal.counts.copy() if recorder else {})
                add_counts(totals.findings, findings - self._counted_findings)
                self._counted_findings = findings
                if summary:
                    add_counts(totals.calls, {CallOutcome.of(summary, error): 1})
                    add_counts(totals.adjustments, dict.fromkeys(summary.adjustments, 1))
                    totals.waited += summary.waited
                    totals.peak = max(totals.peak, summary.peak)
                if isinstance(error, BudgetError):
                    add_counts(totals.refusals, {error.refusal: 1})
            if not self._has_joined:
                self._has_joined = True
                forget_ended_services()
        except OSError as problem:
            warn_once(f"the calls of this service cannot be counted ({problem})", "no totals")

    def stop(self) -> None:
        recorder, self.recorder = self.recorder, None
        if recorder:
            recorder.stop()

    def worker_pids(self) -> list[int]:
        return []

    def is_fed_by(self, origin: Origin) -> bool:
        return False

    def _start(self) -> Recorder:
        runtime, folder = current(), settings().log_dir or default_folder()
        describe = functools.partial(setup_of, runtime)
        recorder = self.recorder = Recorder(folder, "inference", self, describe, MAX_RECORD_BYTES, service_id())
        recorder.start()
        runtime.state(SuddenExits).add(runtime.patcher, recorder)
        runtime.patcher.install_on(signal, Patch("signal", "raise_signal", "...", self._raise, "the record's end"))
        runtime.reporter.default_recorder = recorder
        for finding in runtime.reporter.take_unrecorded():
            recorder.report(finding, already_logged=True)
        self.count()
        never_raises(prune)(Path(folder), service_id())
        return recorder

    def _raise(self, stock: Callable[[int], None], number: int) -> None:
        """After an orderly shutdown, uvicorn raises the signal again. That ends the process with no clean-up."""
        recorder = self.recorder
        with suppress(TypeError, ValueError):  # stock says what is wrong with the number
            if recorder and number in (signal.SIGTERM, signal.SIGINT) and signal.getsignal(number) == signal.SIG_DFL:
                recorder.write_end(End(RunState.STOPPED))
        stock(number)
