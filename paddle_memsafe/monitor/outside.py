"""The supervisor's view of a script: it records those that do not record themselves, and explains a kill."""

from __future__ import annotations

import shlex
import signal
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ..diagnose.deaths import process_killed, worker_killed
from ..diagnose.runs import load_rank
from ..diagnose.trends import LeakDetector, leak_finding, spike_finding
from ..errors import MemSafeError, log
from ..findings import Finding
from ..probes.nvml import Card
from ..records import Line, RecordWriter
from ..sizes import GIB
from .board import Board
from .gauges import Gauges
from .recorder import announce, finding_for_note

__all__ = ["OutsideView"]

_GRACE_SECONDS = 30  # how long a script has to start a record of its own before one is started for it
_ASKED_TO_STOP = {getattr(signal, name, None) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGPIPE")}
_START_UP_SECONDS = 60  # imports and data set loading grow steadily too


class OutsideView:
    def __init__(self, pid: int, command: Sequence[str], log_dir: str | None, board: Board, gauges: Gauges) -> None:
        self._process = psutil.Process(pid)
        self._process.create_time()  # psutil keeps this, for after the process has gone
        self._command, self._log_dir, self._board, self._gauges = list(command), log_dir or "memsafe", board, gauges
        self._started = time.time()
        self._wanted = True
        self._records: dict[int, Path] = {}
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
            elif note["type"] == "record":
                self._records[note["pid"]] = Path(note["path"])
            elif not self._records and (finding := finding_for_note(note, self._gauges, self._board)):
                self._notes.append(note)
                self._report(finding)
        if self._writer and (self._records or not self._wanted):
            self._writer.close()
            with suppress(OSError):
                self._writer.path.unlink()
                self._writer.path.parent.rmdir()
            self._writer = None

    def _finish(self, status: int, killed_by: int, asked: bool) -> None:
        self._read_notes()
        if not self._wanted:
            return
        stopped = asked or killed_by in _ASKED_TO_STOP
        oom_kills = self._gauges.oom_kills()
        # When one rank fails, its launcher ends the others.
        collateral = not oom_kills and any(b'"state":"failed"' in _end_line(path) for path in self._records.values())
        for pid, path in self._records.items():
            with suppress(MemSafeError):
                own = pid == self._process.pid
                self._close_for(path, killed_by if own else 0, stopped or (collateral and not own), oom_kills)
        if not self._records:
            if killed_by and not stopped:
                self._report(
                    process_killed(None, self._memory, killed_by, oom_kills, self._board.in_hand(), self._leak)
                )
            elif status and oom_kills and not any(note["type"] == "death" for note in self._notes):
                worker, sizes = max(self._gauges.worker_sizes.items(), key=lambda item: item[1][-1], default=(None, ()))
                self._report(worker_killed(worker, 9, None, list(sizes), oom_kills))
            state = "stopped" if stopped else "killed" if killed_by else "failed" if status else "finished"
            self._add("end", state=state)
            self._open().close()
        paths = [*self._records.values(), *([self._writer.path] if self._writer else [])]
        if status and any(b'"severity":"error"' in _tail(path) for path in paths):
            log.info(f"for the memory timeline: paddle-memsafe report {shlex.quote(str(paths[0].parent))}")

    def _close_for(self, path: Path, killed_by: int, stopped: bool, oom_kills: int | None) -> None:
        """End the record of a process that could not end it."""
        if not killed_by and _end_line(path):
            return
        rank, writer = load_rank(path), RecordWriter.resume(path)
        # PaddleOCR answers Ctrl-C by sending SIGKILL to its own group; its handler is noted as `stopped`.
        if rank.state != "stopped":
            if not stopped:
                loading = self._board.in_hand()
                finding = process_killed(rank.last_step, rank.last_values(), killed_by, oom_kills, loading, rank.leak())
                finding = finding.for_command(self._command)
                writer.add("finding", **finding.to_json())
                announce(finding)
            writer.add("end", state="stopped" if stopped else "killed")
        writer.close()

    def _report(self, finding: Finding) -> None:
        finding = finding.for_command(self._command)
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
                self._log_dir, "supervisor", self._process, self._started, command=self._command
            )
        for line in self._waiting:
            self._writer.write(line)
        self._waiting = []
        return self._writer


def _tail(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 16384))
        return file.read()
    return b""


def _end_line(path: Path) -> bytes:
    """The record's last line, if that is an `end`."""
    line = _tail(path).rstrip().rpartition(b"\n")[2]
    return line if line.startswith(b'{"type":"end"') else b""
