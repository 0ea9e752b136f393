"""Records a loop from inside its process. The callback, `watch` and the trainer integrations all use this."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import psutil

from ..diagnose.evidence import Evidence
from ..findings import Finding
from ..log import log
from ..probes.cards import card_named_in
from ..probes.nvml import NvmlDevice
from ..probes.several_cards import NvmlGroup
from ..records.lines import End, Header, Pause, Resume, Setup, Step
from ..shortages import is_first_sighting, shortage_behind
from ..sizes import MIB
from ..terms import SampleName, Series, Sizes
from .channel import Channel
from .failsafe import never_raises
from .inspector import OwnInspector
from .journal import Journal
from .live_errors import trace_of
from .messages import (
    GuardActed,
    LoaderFinding,
    LoaderMessage,
    LoaderSpike,
    Origin,
    RecordEnded,
    RecordStarted,
    WorkerDied,
)
from .postmortem import ProcessState, explain_error, explain_loader_event
from .slowdowns import SlowdownWatch
from .step_analyzer import Boundary, StepAnalyzer
from .step_sampler import StepSampler
from .system_sampler import SystemSampler

__all__ = ["Loaders", "Recorder", "ScalarWriter"]

_POLL_SECONDS = 0.1
_QUICK_STEP_SECONDS = 0.06  # steps shorter than this are not polled: their boundaries are readings enough
_POLLS_PER_WORKER_READ = 3
_POLLS_PER_HOST_READ = 7 * _POLLS_PER_WORKER_READ  # a multiple, since quick steps skip the polls in between
_STEPS_ANALYSED_AT_ONCE = 10  # ten cost little more than one, since caches are cold either way
_MAX_SAMPLES = 16

ScalarWriter = Callable[[Mapping[Series, float], int], None]
"""Takes sizes in MiB and the step number, as for VisualDL."""


class Loaders(Protocol):
    """The data loaders that feed the recorded loop."""

    def worker_pids(self) -> Collection[int]: ...

    def is_fed_by(self, origin: Origin) -> bool:
        """Whether a loader's message is meant for this loop."""


class Recorder:
    """Writes a line as each step begins, samples memory inside steps from a thread, and reports what it finds.

    No method raises. After `stop`, `start` continues the same file. A file that reaches `max_file_bytes` is ended and a
    new one begun, and only the last two are kept.
    """

    def __init__(
        self,
        log_dir: str,
        source: str,
        loaders: Loaders,
        describe: Callable[[], Setup],
        max_file_bytes: int | None = None,
        service: str = "",
    ) -> None:
        self.describe = describe
        """Gives the settings and the guards that are in place now."""
        self._max_file_bytes = max_file_bytes
        self.journal = Journal(sys.argv)
        self.roots: dict[str, object] = {}
        """Named objects from which a leak's holder is sought, before the calling code's variables."""
        self.scalar_writer: ScalarWriter | None = None
        """Called about once a second."""
        self.reads_messages_from = time.time()
        """What loaders sent before this time is not for this record."""
        self.log_dir = log_dir
        self._source = source
        self._service = service
        self._loaders = loaders
        self._pid = os.getpid()
        self._thread: threading.Thread | None = None
        self._running = threading.Lock()  # held until `stop`; waiting on a bare lock is cheaper than on an Event
        self._reading_messages = threading.RLock()
        self._step: Step | None = None
        self._may_be_spike = True
        """False if the current step's rise has a post-mortem, or may be that of another thread's call."""
        self._steps_in_phase: dict[str, int] = {}
        self._unanalysed: list[Boundary] = []
        self._finding_cards = threading.Lock()
        self._cards_in_use: set[int] = set()
        self._nvml = NvmlGroup({})
        self.room_near_end: int | None = None
        """The bytes that are left, once a leak has nearly filled the memory. None until then."""
        self._stepped_at = 0.0
        self._analysed_at = 0.0
        self._scalars_written_at = 0.0

    @property
    def current_step(self) -> Step | None:
        return self._step

    @property
    def sizes(self) -> Sizes:
        """As the last step began or ended."""
        return self._steps.baseline if self.journal.writer else {}

    @never_raises
    def start(self) -> None:
        if self._thread:
            return
        if self.journal.writer:
            self.write_resume()
        else:
            self._open()
        self._note_setup()
        self._running = threading.Lock()
        self._running.acquire()
        self._thread = threading.Thread(target=self._sample_until_stopped, name="memsafe", daemon=True)
        atexit.register(self._at_exit)
        self._thread.start()

    @never_raises
    def step(
        self,
        phase: str,
        epoch: int | None,
        samples: Sequence[SampleName],
        shape: Sequence[int] | None,
        overlaps: bool = False,
    ) -> None:
        """A step begins, and the one before it ends. If it `overlaps` a running call, neither can be a spike."""
        writer = self.journal.writer
        if not writer:
            return
        number = self._steps_in_phase.get(phase, 0)
        self._steps_in_phase[phase] = number + 1
        if not number:  # since the record began, a trainer has put its guards in place and its model on a card
            self._note_setup()
            self._find_cards()
        peaks, transient = self._steps.end_step()
        baseline, ended = self._steps.baseline, self._step
        now = self._stepped_at = time.monotonic()
        begun = self._step = Step(phase, number, epoch, shape, samples[:_MAX_SAMPLES])
        writer.add_step(begun, baseline, peaks)
        self._unanalysed.append((ended, transient, self._may_be_spike and not overlaps, begun, baseline))
        self._may_be_spike = not overlaps
        if len(self._unanalysed) >= _STEPS_ANALYSED_AT_ONCE or now - self._analysed_at > 1:
            self._analyse(now)

    @never_raises
    def pause(self) -> None:
        """A step ends, and no other begins yet."""
        ended, self._step = self._step, None
        if ended:
            peaks, transient = self._steps.end_step()
            self.journal.add(Pause(self._steps.baseline, peaks))
            if self._may_be_spike:
                self._unanalysed.append((ended, transient, True, None, self._steps.baseline))
            self._analyse(time.monotonic())

    @never_raises
    def report(self, finding: Finding, already_logged: bool = False) -> None:
        self.journal.report(finding, already_logged)

    @never_raises
    def explain(self, error: BaseException, step: Step | None = None) -> None:
        """Write the post-mortem, if `error` is about memory or a dead worker. It came in `step`, or the current one."""
        writer = self.journal.writer
        if not writer or not is_first_sighting(error, observer=str(writer.path)):
            return
        already_logged = not is_first_sighting(error)
        self._read_messages()
        failed_card = card_named_in(str(trace_of(error)))
        self._find_cards(failed_card)
        for leak in self._analyzer.leaks.review(self._analyzer.step_seconds, True) if shortage_behind(error) else ():
            self.journal.report(leak)
        sizes, system = self._view_of(failed_card)
        process = ProcessState(sizes, self._steps.gpu_limit(), self._evidence(), self.journal.findings)
        if finding := explain_error(error, step or self._step, process, system):
            self._may_be_spike = False
            self.journal.report(finding, already_logged)

    @never_raises
    def stop(self, error: BaseException | None = None) -> None:
        thread, self._thread = self._thread, None
        if not thread or not self.journal.writer or os.getpid() != self._pid:  # a forked worker has a copy of this
            return
        atexit.unregister(self._at_exit)
        self._running.release()
        if thread.is_alive():
            thread.join(5)
        if error:
            self.explain(error)
        self._read_messages()
        self._note_setup()
        self.pause()
        for finding in self._analyzer.leaks.finish(self._analyzer.step_seconds):
            self.journal.report(finding)
        self.write_end(End.after(error))
        self.journal.writer.close()

    @never_raises
    def write_end(self, end: End) -> None:
        """Only the `end` line, with none of the waiting that `stop` does."""
        if self.journal.writer and os.getpid() == self._pid:
            self.journal.add(end)
            self._channel.send(RecordEnded(self._pid, end.state))

    @never_raises
    def write_resume(self) -> None:
        """Reopen the record after `write_end`."""
        if self.journal.writer and os.getpid() == self._pid:
            self.journal.add(Resume())
            self._channel.send(RecordStarted(self._pid, str(self.journal.writer.path)))

    def _open(self) -> None:
        self._system = SystemSampler()
        self._steps = StepSampler(self._system.failsafe)
        self._analyzer = StepAnalyzer(OwnInspector(self._steps, self._system, self.roots), self._evidence)
        self._slowdowns = SlowdownWatch(self._system, lambda: self._evidence(self._step))
        self._find_cards()
        self._channel = Channel.shared()
        header = Header.of(psutil.Process(), self._source, time.time(), sys.argv, self._service)
        writer = self.journal.open(self.log_dir, header)
        self._channel.send(RecordStarted(self._pid, str(writer.path)))
        if writer.working:
            log.info(f"recording to {writer.path}")

    @never_raises
    def _note_setup(self) -> None:
        self.journal.note_setup(self.describe())

    def _evidence(self, step: Step | None = None) -> Evidence:
        return Evidence.of_process(self._source, sys.argv, step, self.describe())

    @never_raises
    def _find_cards(self, failed_card: int | None = None) -> None:
        """A script may begin to use a card at any time."""
        with self._finding_cards:
            self._steps.find_cards(failed_card)
            ordinals = self._steps.cuda_ordinals
            if (in_use := {*ordinals, *self._steps.cards}) == self._cards_in_use:
                return
            self._cards_in_use = in_use
            found = self._system.failsafe.call("NVML", lambda: {index: NvmlDevice.find(index) for index in ordinals})
            self._system.card = self._nvml = NvmlGroup({index: card for index, card in (found or {}).items() if card})
            self._system.sample_devices()
            self._system.tick_soon()

    def _view_of(self, failed_card: int | None) -> tuple[Sizes, SystemSampler]:
        """The readings for a post-mortem. Of several cards only the one that failed counts, if it is known."""
        sizes = self._steps.read()
        if len(self._steps.cards) <= 1:
            return sizes, self._system
        sizes = {series: size for series, size in sizes.items() if series not in (Series.GPU, Series.GPU_RESERVED)}
        if failed_card is None:
            return sizes, SystemSampler(self._system.host)
        system = SystemSampler(self._system.host, self._nvml.cards.get(failed_card))
        return {**sizes, **self._steps.read_card(failed_card)}, system

    def _each_card(self) -> dict[str, Sizes]:
        readings, each = self._nvml.latest, {}
        for ordinal, card in self._steps.cards.items():
            by_driver = readings[ordinal].sizes() if ordinal in readings else {}
            each[card.device_name] = {**self._steps.read_card(ordinal), **by_driver}
        return each

    @never_raises
    def _begin_new_file_if_full(self) -> None:
        writer = self.journal.writer
        if writer and self._max_file_bytes and writer.size >= self._max_file_bytes:
            header = Header.of(psutil.Process(), self._source, time.time(), sys.argv, self._service)
            self._channel.send(RecordStarted(self._pid, str(self.journal.continue_in_new_file(header).path)))

    def _at_exit(self) -> None:
        self.stop(getattr(sys, "last_value", None))

    def _sample_until_stopped(self) -> None:
        """Each job catches its own errors. One that fails is tried again, and holds up no other."""
        polls = 0
        while True:
            is_stepping = time.monotonic() - self._stepped_at < _QUICK_STEP_SECONDS
            is_quick = is_stepping and 0 < self._analyzer.step_seconds < _QUICK_STEP_SECONDS
            if polls % _POLLS_PER_HOST_READ == 0:
                self._find_cards()
                self._sample_devices()
                self._read_messages()
                self._note_setup()
                self._begin_new_file_if_full()
            if polls % _POLLS_PER_WORKER_READ == 0:
                self._sample_workers()
            self._poll(is_quick, may_tick=polls % _POLLS_PER_WORKER_READ == 0)
            polls_to_wait = _POLLS_PER_WORKER_READ - polls % _POLLS_PER_WORKER_READ if is_quick else 1
            polls += polls_to_wait
            if self._running.acquire(timeout=polls_to_wait * _POLL_SECONDS):
                return

    @never_raises
    def _sample_devices(self) -> None:
        self._system.sample_devices()
        for finding in self._slowdowns.review(self._steps.read(), time.monotonic()):
            self.journal.report(finding)

    @never_raises
    def _sample_workers(self) -> None:
        self._system.sample_workers(self._loaders.worker_pids())

    @never_raises
    def _poll(self, is_quick: bool, may_tick: bool) -> None:
        own = self._steps.baseline if is_quick else self._steps.poll()
        if may_tick and (tick := self._system.tick_if_due(own)):
            self.journal.add(replace(tick, cards=self._each_card()))

    @never_raises
    def _read_messages(self) -> None:
        with self._reading_messages:
            for message in self._channel.receive():
                if isinstance(message, (GuardActed, LoaderFinding, LoaderSpike, WorkerDied)):
                    self._take_message(message)
            self.journal.write_guards()

    @never_raises
    def _take_message(self, message: LoaderMessage) -> None:
        if message.sent < self.reads_messages_from or not self._loaders.is_fed_by(message.origin):
            return
        if isinstance(message, GuardActed):
            self.journal.note_guard(message.guard, message.saved)
        elif isinstance(message, LoaderFinding):
            self.journal.report(message.finding, already_logged=True)
        else:
            self.journal.report(explain_loader_event(message, self._system, self._channel, self._evidence()))

    def _analyse(self, now: float) -> None:
        self._find_cards()
        boundaries, self._unanalysed = self._unanalysed, []
        if not boundaries:
            return
        worker_bytes = self._system.latest.get(Series.WORKERS, 0)
        seconds, file_bytes = now - self._analysed_at, self._steps.file_bytes()
        for finding in self._analyzer.analyse(boundaries, seconds, worker_bytes, file_bytes):
            self.journal.report(finding)
        transient = {series: max(sizes.get(series, 0) for _, sizes, *_ in boundaries) for series in boundaries[-1][1]}
        self.room_near_end = self._analyzer.leaks.room_if_near_end(transient)
        write_scalars = self.scalar_writer
        if write_scalars and now - self._scalars_written_at >= 1:
            self._scalars_written_at = now
            sizes = {series: size / MIB for series, size in {**self._system.latest, **self._steps.baseline}.items()}
            self._system.failsafe.call("VisualDL", lambda: write_scalars(sizes, self._analyzer.steps))
        self._analysed_at = time.monotonic()
