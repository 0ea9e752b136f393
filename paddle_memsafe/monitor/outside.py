"""The supervisor's view of a script: it records those that do not record themselves, and explains how they end."""

from __future__ import annotations

import shlex
import signal
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ..diagnose.causes import Evidence, explain_shortage
from ..diagnose.commands import RunCommand
from ..diagnose.deaths import process_killed, worker_killed
from ..diagnose.messages import Shortage
from ..diagnose.runs import load_rank
from ..diagnose.trends import LeakDetector, leak_finding, spike_finding
from ..errors import MemSafeError, log
from ..findings import Finding
from ..probes.nvml import Card
from ..records import Line, RecordWriter
from ..settings import Settings
from ..sizes import GIB
from .board import Board
from .endings import append_end, append_finding, end_state, ends_with_error
from .gauges import Gauges
from .recorder import announce, finding_for_note

__all__ = ["OutsideView"]

_GRACE_SECONDS = 30  # how long a script has to start a record of its own before one is started for it
_ASKED_TO_STOP = {getattr(signal, name, None) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGPIPE")}
_START_UP_SECONDS = 60  # imports and data set loading grow steadily too
_NO_GUARD = Finding(
    "unprotected",
    "warning",
    "This script ran no PaddleDetection or PaddleOCR trainer, so no guard limited its memory.",
    "None is needed if memory suffices. docs/support.md lists the code that the guards cover.",
)


class OutsideView:
    def __init__(self, pid: int, command: RunCommand, settings: Settings, board: Board, gauges: Gauges) -> None:
        self._process = psutil.Process(pid)
        self._process.create_time()  # psutil keeps this, for after the process has gone
        self._command = command
        self._log_dir = settings.log_dir or "memsafe"
        self._board = board
        self._gauges = gauges
        self._started = time.time()
        self._wanted = settings.monitor
        self._records: dict[int, Path] = {}
        """By pid, the latest record that each process has begun. The newest comes last."""
        self._end_states: dict[int, str] = {}
        """By pid, how a process said that its loop ended."""
        self._unfiled: list[tuple[int, Finding]] = []
        """Findings made outside any loop, with their pids. They wait for a process to begin a record."""
        self._out_of_memory: set[int] = set()
        self._coverage_known = False
        """Whether some process has run guarded code, or has itself said what is unprotected."""
        self._notes: list[Line] = []
        self._writer: RecordWriter | None = None
        self._waiting: list[Line] = []
        self._memory: dict[str, Any] = {}
        self._leaks, self._leak_second = LeakDetector(), 0
        self._leak: Finding | None = None
        self._totals: deque[int] = deque(maxlen=600)
        self._cards = [card for ordinal in range(16) if (card := Card.find(ordinal))]
        gauges.card = gauges.card or Card.find()

    def tick(self) -> None:
        self._gauges.ask("supervisor", self._tick, None)

    def finish(self, status: int, killed_by: int, asked: bool) -> None:
        """`asked` says that the supervisor passed on a signal to stop."""
        self._gauges.ask("post-mortem", lambda: self._finish(status, killed_by, asked), None)

    def _tick(self) -> None:
        self._read_notes()
        if self._records or not self._wanted:
            return
        try:
            pids = [child.pid for child in self._process.children(recursive=True)]
            own = {"rss": self._process.memory_info().rss}
        except psutil.Error:
            return
        if not own["rss"]:
            return
        family = {self._process.pid, *pids}
        used = [card for card in self._cards if family & card.processes().keys()] if len(self._cards) > 1 else []
        self._gauges.card = used[0] if used else self._gauges.card
        self._gauges.read_workers(pids)
        self._gauges.read_surroundings(family)
        self._memory = {**self._gauges.latest, **own}
        if line := self._gauges.tick(own):
            self._add("tick", **line)
        self._look_for_trends()
        if time.time() - self._started > _GRACE_SECONDS:
            self._open()

    def _look_for_trends(self) -> None:
        memory, totals = self._memory, self._totals
        total = memory["rss"] + memory["workers"]
        totals.append(total)
        top = max(totals)
        before = list(totals)[: totals.index(top)]
        if len(before) >= 6 and top - (usual := max(sorted(before)[len(before) // 2], total)) > max(GIB // 2, usual):
            if not any(note["type"] == "spike" for note in self._notes):  # a loader's own note also names the sample
                self._report(spike_finding("host", top - usual, None, "for a while"))
            totals.clear()
        second = int(time.time() - self._started)
        if second > max(self._leak_second, _START_UP_SECONDS):
            self._leak_second = second
            floor = {"rss": memory["rss"], "workers": memory["workers"]}
            if "card_used" in memory:
                floor["gpu"] = memory["card_used"] - memory.get("card_others", 0)
            if growth := self._leaks.add(floor):
                self._report(leak_finding(growth, self._gauges.free(growth.series), unit="second"))

    def _read_notes(self) -> None:
        for note in self._board.news():
            if note["type"] == "settings":
                self._wanted, self._log_dir = note["monitor"], note["log_dir"]
                self._coverage_known = True
            elif note["type"] == "guarded":
                self._coverage_known = True
            elif note["type"] == "record":
                self._records.pop(note["pid"], None)
                self._records[note["pid"]] = Path(note["path"])
                self._end_states.pop(note["pid"], None)
            elif note["type"] == "end":
                self._end_states[note["pid"]] = note["state"]
            elif note["type"] == "unprotected":  # its process has logged it
                self._coverage_known = True
                self._keep(note["pid"], Finding.from_json(note["finding"]))
            elif note["type"] == "shortage":
                self._explain(note)
            elif not self._records and (finding := finding_for_note(note, self._gauges, self._board)):
                self._notes.append(note)
                self._report(finding)
        self._file_findings()
        if self._writer and (self._records or not self._wanted):
            self._writer.close()
            with suppress(OSError):
                self._writer.path.unlink()
                self._writer.path.parent.rmdir()
            self._writer = None

    def _explain(self, note: Line) -> None:
        """The post-mortem of an out-of-memory error that no watched loop saw. A process gets one at most."""
        pid = note["pid"]
        if not self._wanted or pid in self._out_of_memory:
            return
        self._out_of_memory.add(pid)
        leak = self._leak
        if pid in self._records:
            with suppress(MemSafeError):
                leak = load_rank(self._records[pid]).leak()
        evidence = Evidence(Shortage(**note["shortage"]), note["frames"], leak=leak, live=True, command=self._command)
        finding = explain_shortage(evidence).for_command(self._command.words)
        announce(finding)
        self._keep(pid, finding)

    def _keep(self, pid: int, finding: Finding) -> None:
        """Record a finding. The supervisor's record is dropped if the script begins one, so it goes there too."""
        self._unfiled.append((pid, finding))
        if not self._records:
            self._add("finding", **finding.to_json())

    def _file_findings(self) -> None:
        while self._records and self._unfiled:
            pid, finding = self._unfiled.pop(0)
            append_finding(self._record_for(pid), finding)

    def _record_for(self, pid: int) -> Path:
        """The record of that process, else the newest one, which is the one that `report` shows."""
        return self._records.get(pid) or list(self._records.values())[-1]

    def _finish(self, status: int, killed_by: int, asked: bool) -> None:
        self._read_notes()
        stopped = asked or killed_by in _ASKED_TO_STOP
        still_starting = stopped and time.time() - self._started < _GRACE_SECONDS
        if not self._coverage_known and not still_starting:
            announce(_NO_GUARD)
            self._keep(self._process.pid, _NO_GUARD)
            self._file_findings()
        if not self._wanted:
            return
        if self._records:
            self._end_records_of_script(status, killed_by, stopped)
        else:
            self._end_own_record(status, killed_by, stopped)
        paths = [*self._records.values(), *([self._writer.path] if self._writer else [])]
        if status and (failed := next(filter(ends_with_error, paths), None)):
            log.info(f"for the memory timeline: paddle-memsafe report {shlex.quote(str(failed.parent))}")

    def _end_own_record(self, status: int, killed_by: int, stopped: bool) -> None:
        oom_kills = self._gauges.oom_kills()
        if killed_by and not stopped:
            self._report(process_killed(None, self._memory, killed_by, oom_kills, self._board.in_hand(), self._leak))
        elif status and oom_kills and not any(note["type"] == "death" for note in self._notes):
            worker, sizes = max(self._gauges.worker_sizes.items(), key=lambda item: item[1][-1], default=(None, ()))
            self._report(worker_killed(worker, 9, None, list(sizes), oom_kills))
        writer = self._open()
        writer.add_end(_state_of(status, killed_by, stopped), status=status)
        writer.close()

    def _end_records_of_script(self, status: int, killed_by: int, stopped: bool) -> None:
        """End the records whose processes could not, and note a failure that came after the last loop."""
        script, oom_kills = self._process.pid, self._gauges.oom_kills()
        states = {pid: end_state(path) or self._end_states.get(pid) for pid, path in self._records.items()}
        # When one rank fails, its launcher ends the others.
        ended_by_launcher = not oom_kills and ("failed" in states.values() or bool(self._out_of_memory and status))
        for pid, path in self._records.items():
            state = states[pid]
            # PaddleOCR answers Ctrl-C by sending SIGKILL to its own group; its handler is noted as `stopped`.
            if pid == script and (state is None or (killed_by and state != "stopped")):
                state = _state_of(status, killed_by, stopped)
            elif state is None:
                state = "stopped" if stopped or ended_by_launcher else "killed"
            if state == "killed":
                self._explain_kill(path, killed_by if pid == script else 0, oom_kills)
            if state != end_state(path):
                append_end(path, {"state": state})
            states[pid] = state
        if status and set(states.values()) == {"finished"}:
            path, state = self._record_for(script), _state_of(status, killed_by, stopped)
            if state == "killed":
                self._explain_kill(path, killed_by, oom_kills)
            append_end(path, {"state": state, "status": status})

    def _explain_kill(self, path: Path, killed_by: int, oom_kills: int | None) -> None:
        try:
            rank = load_rank(path)
            step, memory, leak = rank.last_step, rank.last_values(), rank.leak()
        except MemSafeError:  # the record could not be written
            step, memory, leak = None, {}, None
        finding = process_killed(step, memory, killed_by, oom_kills, self._board.in_hand(), leak)
        finding = finding.for_command(self._command.words)
        announce(finding)
        append_finding(path, finding)

    def _report(self, finding: Finding) -> None:
        finding = finding.for_command(self._command.words)
        if finding.code == "leak" and finding.details["place"] != "GPU":
            self._leak = finding
        self._add("finding", **finding.to_json())
        announce(finding)

    def _add(self, kind: str, **values: Any) -> None:
        line = {"type": kind, "t": round(time.time() - self._started, 3), **values}
        if self._writer:
            self._writer.write(line)
        else:
            self._waiting.append(line)

    def _open(self) -> RecordWriter:
        if not self._writer:
            self._writer = RecordWriter.create(
                self._log_dir, "supervisor", self._process, self._started, command=self._command.words
            )
        for line in self._waiting:
            self._writer.write(line)
        self._waiting = []
        return self._writer


def _state_of(status: int, killed_by: int, stopped: bool) -> str:
    """The `state` of a record's `end` line, from how the script's process ended."""
    if stopped:
        return "stopped"
    if killed_by:
        return "killed"
    return "failed" if status else "finished"
