"""The supervisor's knowledge of the records that the script's own processes write."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..diagnose.crash_codes import Crash, crash_of
from ..errors import MemSafeError
from ..findings import Finding
from ..records.lines import Found
from ..records.reader import end_state, read_header
from ..terms import RunState
from .journal import append_to_record

__all__ = ["ScriptExit", "ScriptRecords"]


@dataclass(frozen=True)
class ScriptExit:
    """How the script's process ended."""

    status: int
    signal: int
    """The signal that killed it, or 0."""
    was_stopped: bool
    """Whether someone asked it to end, as with Ctrl-C."""

    @property
    def crash(self) -> Crash | None:
        """On Windows, where no signal ends a process."""
        return crash_of(self.status)

    @property
    def is_sudden(self) -> bool:
        """Whether it died, with no chance to say why."""
        return not self.was_stopped and bool(self.signal or self.crash)

    @property
    def state(self) -> RunState:
        if self.was_stopped:
            return RunState.STOPPED
        if self.signal:
            return RunState.KILLED
        return RunState.FAILED if self.status else RunState.FINISHED


class ScriptRecords:
    def __init__(self) -> None:
        self.paths: dict[int, Path] = {}
        """By pid, the latest record that each process has begun. The newest comes last."""
        self._reported_states: dict[int, RunState] = {}
        self.workers: set[int] = set()
        """The processes of a service that were alive when last seen."""
        self._settled: set[int] = set()
        self._unfiled: list[tuple[int, Finding]] = []

    def started(self, pid: int, path: Path) -> None:
        self.paths.pop(pid, None)
        self.paths[pid] = path
        self._settled.discard(pid)
        self._reported_states.pop(pid, None)
        with suppress(MemSafeError):
            if read_header(path).service:
                self.workers.add(pid)

    def ended(self, pid: int, state: RunState) -> None:
        self._reported_states[pid] = state

    def settle(self, pid: int) -> None:
        """A worker has gone, and its record is complete. The newest record stays known, for `path_for`."""
        self.workers.discard(pid)
        self._settled.add(pid)
        for old in self._settled.intersection(list(self.paths)[:-1]):
            del self.paths[old]
            self._reported_states.pop(old, None)
            self._settled.remove(old)

    def end_state(self, pid: int) -> RunState | None:
        """How its loop ended; None if it never did."""
        return end_state(self.paths[pid]) or self._reported_states.get(pid)

    def end_states(self) -> dict[int, RunState | None]:
        """By pid, without the workers that are settled."""
        return {pid: self.end_state(pid) for pid in self.paths if pid not in self._settled}

    def path_for(self, pid: int) -> Path:
        """The record of that process, else the newest one, which is the one that `report` shows."""
        return self.paths.get(pid) or list(self.paths.values())[-1]

    def hold(self, pid: int, finding: Finding) -> None:
        """Keep a finding that was made outside any loop, for `file_findings`."""
        self._unfiled.append((pid, finding))

    def file_findings(self) -> None:
        """Add the held findings to their records. While there is no record, they go on waiting."""
        while self.paths and self._unfiled:
            pid, finding = self._unfiled.pop(0)
            append_to_record(self.path_for(pid), Found(finding))
