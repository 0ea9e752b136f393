"""Records a script from outside, under `run`, and explains how it ends.

A script that runs a trainer or a `watch` block writes a better record itself. The supervisor then drops its own, and
only adds what the script cannot write: that it was killed, or failed outside its loop.
"""

from __future__ import annotations

import signal
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from ..diagnose.causes import Evidence, explain_shortage
from ..diagnose.commands import RunCommand
from ..diagnose.crash_codes import CTRL_C_STATUS
from ..diagnose.crashes import process_crashed
from ..diagnose.deaths import in_worker, process_killed, worker_killed
from ..diagnose.spikes import spike_finding
from ..errors import MemSafeError
from ..findings import Finding, leak_on, log_finding
from ..log import log
from ..probes.nvml import NvmlDevice
from ..probes.process import anonymous_bytes
from ..records.lines import SUPERVISOR, End, Found, Header, Setup, Step
from ..records.reader import end_state, ends_with_error, read_record
from ..records.writer import RecordWriter
from ..settings import Settings
from ..terms import Code, DeviceKind, Place, RunState, Series, Severity, Sizes
from ..trainers import TRAINERS, names_of
from . import messages
from .channel import Channel
from .failsafe import never_raises
from .journal import Journal, append_to_record
from .postmortem import explain_loader_event
from .script_records import ScriptExit, ScriptRecords
from .slowdowns import SlowdownWatch
from .system_sampler import SystemSampler
from .timeline_analyzer import TimelineAnalyzer

__all__ = ["SupervisorRecorder"]

_GRACE_SECONDS = 30  # how long a script has to start a record of its own before one is started for it
_STOP_SIGNALS = {getattr(signal, name, None) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGPIPE")}
_SIGKILL = 9
_MAX_CARDS = 16
_NO_GUARD = Finding(
    Code.UNPROTECTED,
    Severity.WARNING,
    f"This script ran no {names_of(each for each in TRAINERS if each.dry_runs)} trainer, "
    "so no guard limited the memory of its evaluation or inference.",
    "To evaluate large inputs of any Paddle model in less memory, call paddle_memsafe.protect(model).",
)


class SupervisorRecorder:
    """Call `tick` a few times a second while the script runs, then `finish`. Neither raises."""

    def __init__(
        self, pid: int, command: RunCommand, settings: Settings, channel: Channel, system: SystemSampler
    ) -> None:
        self._script = psutil.Process(pid)
        self._script.create_time()  # psutil keeps this, for after the process has gone
        self._command = command
        self._log_dir = settings.log_dir or "memsafe"
        self._is_wanted = settings.monitor
        self._channel = channel
        self._system = system
        self._started = time.time()
        self._journal = Journal(command.words)
        self._analyzer = TimelineAnalyzer(system)
        self._slowdowns = SlowdownWatch(system, self._evidence)
        self._script_records = ScriptRecords()
        self._sizes: Sizes = {}
        self._file_bytes = 0
        self._out_of_memory_pids: set[int] = set()
        self._loader_events: set[type] = set()
        """The kinds of message that loaders have sent."""
        self._coverage_is_known = False
        """Whether some process has run guarded code, or has itself said what is unprotected."""
        self._cards = [card for ordinal in range(_MAX_CARDS) if (card := NvmlDevice.find(ordinal))]
        system.card = system.card or NvmlDevice.find()

    def tick(self) -> None:
        never_raises(self._read_messages)()
        never_raises(self._check_workers)()
        never_raises(self._watch)()

    def finish(self, status: int, killed_by: int, asked_to_stop: bool) -> None:
        """`killed_by` is the signal that ended the script, or 0. `asked_to_stop`: the supervisor passed one on."""
        ending = ScriptExit(status, killed_by, asked_to_stop or killed_by in _STOP_SIGNALS or status == CTRL_C_STATUS)
        self._system.failsafe.call("post-mortem", lambda: self._finish(ending))

    def _check_workers(self) -> None:
        """A service outlives its workers. Once it is being stopped, a kill could not be told from that stop."""
        records = self._script_records
        gone = [pid for pid in records.workers if pid != self._script.pid and not _still_runs(pid)]
        for pid in gone if _still_runs(self._script.pid) else ():
            path = records.paths[pid]
            if records.end_state(pid) is None and path.exists():
                self._explain_death(path, None)
                append_to_record(path, End(RunState.KILLED))
            records.settle(pid)

    def _watch(self) -> None:
        if self._script_records.paths or not self._is_wanted or not self._sample():
            return
        seconds = time.time() - self._started
        rise = self._analyzer.spike(self._sizes)
        if rise and messages.LoaderSpike not in self._loader_events:  # a loader's own report also names the sample
            self._journal.report(spike_finding(self._evidence(), Place.HOST, rise, None, "for a while"))
        leaks = self._analyzer.leaks(self._sizes, self._file_bytes, seconds)
        for finding in [*leaks, *self._slowdowns.review(self._sizes, seconds)]:
            self._journal.report(finding)
        if seconds > _GRACE_SECONDS:
            self._open_own_record()

    def _sample(self) -> bool:
        """Read the script and its descendants, which count as workers. Returns False if the script has ended."""
        try:
            descendants = [child.pid for child in self._script.children(recursive=True)]
            rss, anonymous = anonymous_bytes(self._script)
        except psutil.Error:
            return False
        if not rss:
            return False
        own, self._file_bytes = {Series.RSS: rss}, rss - anonymous
        family = {self._script.pid, *descendants}
        if len(self._cards) > 1:
            in_use = (card for card in self._cards if family & card.processes().keys())
            self._system.card = next(in_use, self._system.card)
        self._system.sample_workers(descendants)
        self._system.sample_devices(family)
        self._sizes = {**self._system.latest, **own}
        if tick := self._system.tick_if_due(own):
            self._journal.add(tick)
        return True

    def _read_messages(self) -> None:
        records = self._script_records
        for message in self._channel.receive():
            if isinstance(message, (messages.SettingsChosen, messages.GuardedCodeLoaded, messages.Unprotected)):
                self._coverage_is_known = True
            if isinstance(message, messages.SettingsChosen):
                self._is_wanted, self._log_dir = message.monitor, message.log_dir
            elif isinstance(message, messages.RecordStarted):
                records.started(message.pid, Path(message.path))
            elif isinstance(message, messages.RecordEnded):
                records.ended(message.pid, message.state)
            elif isinstance(message, messages.Unprotected):
                self._record_finding(message.pid, message.finding)
            elif isinstance(message, messages.UncaughtShortage):
                self._explain_shortage(message)
            elif isinstance(message, (messages.LoaderSpike, messages.WorkerDied)) and not records.paths:
                self._loader_events.add(type(message))
                self._journal.report(explain_loader_event(message, self._system, self._channel, self._evidence()))
        records.file_findings()
        if records.paths or not self._is_wanted:
            self._journal.discard()

    def _explain_shortage(self, message: messages.UncaughtShortage) -> None:
        """A process gets one post-mortem at most."""
        if not self._is_wanted or message.pid in self._out_of_memory_pids:
            return
        self._out_of_memory_pids.add(message.pid)
        earlier = self._journal.findings
        if path := self._script_records.paths.get(message.pid):
            with suppress(MemSafeError):
                earlier = read_record(path).findings
        leak = leak_on(message.shortage.device, earlier)
        evidence = self._evidence(setup=message.setup)
        evidence = replace(evidence, shortage=message.shortage, trace=message.trace, leak=leak)
        finding = explain_shortage(evidence).for_command(self._command.words)
        log_finding(finding)
        self._record_finding(message.pid, finding)

    def _record_finding(self, pid: int, finding: Finding) -> None:
        """The supervisor's record is dropped if the script begins one, so the finding is held for that one too."""
        self._script_records.hold(pid, finding)
        if not self._script_records.paths:
            self._journal.report(finding, already_logged=True)

    def _finish(self, ending: ScriptExit) -> None:
        self._read_messages()
        # Such a script may not have reached its trainer yet, as when a package or a flag is wrong.
        has_worked = self._out_of_memory_pids or self._script_records.paths
        failed_otherwise = ending.status and not ending.is_sudden and not has_worked
        was_starting = (ending.was_stopped or failed_otherwise) and time.time() - self._started < _GRACE_SECONDS
        if not self._coverage_is_known and not was_starting:
            log_finding(_NO_GUARD)
            self._record_finding(self._script.pid, _NO_GUARD)
            self._script_records.file_findings()
        if not self._is_wanted:
            return
        if paths := list(self._script_records.paths.values()):
            self._end_script_records(ending)
        else:
            paths = [self._end_own_record(ending)]
        if ending.status and (failed := next(filter(ends_with_error, paths), None)):
            folder = self._command.shell.quote(str(failed.parent))
            log.info(f"for the cause, the fix and the memory timeline: paddle-memsafe report {folder}")

    def _open_own_record(self) -> RecordWriter:
        header = Header.of(self._script, SUPERVISOR, self._started, self._command.words)
        return self._journal.open(self._log_dir, header)

    def _end_own_record(self, ending: ScriptExit) -> Path:
        oom_kills = self._system.oom_kills()
        if ending.is_sudden:
            leak = leak_on(DeviceKind.CPU, self._journal.findings)
            self._journal.report(self._death(ending, self._evidence(), None, self._sizes, leak))
        elif ending.status and oom_kills and messages.WorkerDied not in self._loader_events:
            histories = self._system.worker_history
            largest = max(histories, key=lambda pid: histories[pid][-1], default=None)
            sizes = list(histories[largest]) if largest else []
            self._journal.report(worker_killed(self._evidence(), largest, _SIGKILL, None, sizes, oom_kills))
        writer = self._open_own_record()
        writer.add(End(ending.state, status=ending.status))
        writer.close()
        return writer.path

    def _end_script_records(self, ending: ScriptExit) -> None:
        """End the records whose processes could not, and note a failure that came after the last loop."""
        script, oom_kills = self._script.pid, self._system.oom_kills()
        states = self._script_records.end_states()
        # When one rank fails, its launcher ends the others.
        a_rank_failed = RunState.FAILED in states.values() or bool(self._out_of_memory_pids and ending.status)
        others_were_stopped = ending.was_stopped or (a_rank_failed and not oom_kills)
        for pid, state in list(states.items()):
            path = self._script_records.paths[pid]
            if state is None and pid != script and _still_runs(pid):  # it will end its own record
                continue
            # The Python of a virtual environment on Windows only starts the real one, and passes its status on.
            is_script = pid == script or bool(ending.crash and len(states) == 1)
            # PaddleOCR answers Ctrl-C by sending SIGKILL to its own group; its handler is noted as `stopped`.
            if is_script and (state is None or ((ending.signal or ending.crash) and state is not RunState.STOPPED)):
                state = ending.state
            elif state is None:
                state = RunState.STOPPED if others_were_stopped else RunState.KILLED
            if state is RunState.KILLED or (is_script and state is RunState.FAILED and ending.crash):
                self._explain_death(path, ending if is_script else None)
            if state is not end_state(path):
                append_to_record(path, End(state))
            states[pid] = state
        if ending.status and set(states.values()) <= {RunState.FINISHED}:
            path = self._script_records.path_for(script)
            if ending.is_sudden:
                self._explain_death(path, ending)
            append_to_record(path, End(ending.state, status=ending.status))

    def _evidence(self, source: str = SUPERVISOR, step: Step | None = None, setup: Setup | None = None) -> Evidence:
        return replace(Evidence.of_process(source, (), step, setup), command=self._command)

    def _explain_death(self, path: Path, ending: ScriptExit | None) -> None:
        """`ending` is None for a descendant of the script, whose exit status only its parent has seen."""
        try:
            record = read_record(path)
            step, sizes, leak = record.last_step, record.last_sizes(), leak_on(DeviceKind.CPU, record.findings)
            evidence = self._evidence(record.header.source, step, record.setup)
        except MemSafeError:  # the record could not be written
            record, step, sizes, leak, evidence = None, None, {}, None, self._evidence()
        finding = self._death(ending, evidence, step, sizes, leak).for_command(self._command.words)
        finding = in_worker(finding, record) if record else finding
        log_finding(finding)
        append_to_record(path, Found(finding))

    def _death(
        self, ending: ScriptExit | None, evidence: Evidence, step: Step | None, sizes: Sizes, leak: Finding | None
    ) -> Finding:
        loading = self._channel.samples_loading()
        if ending and ending.crash:
            return process_crashed(evidence, ending.crash, step, sizes, loading, leak)
        number = ending.signal if ending else 0
        return process_killed(evidence, step, sizes, number, self._system.oom_kills(), loading, leak)


def _still_runs(pid: int) -> bool:
    with suppress(psutil.Error):
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return False
