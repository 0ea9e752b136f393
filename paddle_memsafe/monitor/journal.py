"""Where a recorder's output goes: lines to the record, and findings also to the log and a list."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..errors import MemSafeError
from ..findings import Finding, log_finding, with_finding
from ..records.lines import End, Found, GuardUse, Header, Line, Setup
from ..records.reader import read_header
from ..records.writer import RecordWriter
from ..terms import Code, RunState

__all__ = ["Journal", "append_to_record"]

_MAX_SPIKES = 20
_MAX_FINDINGS = 20  # of each code, that are carried into a new file


def append_to_record(path: Path, line: Line) -> None:
    """Add a line to the record of another process, if that record could be written at all."""
    with suppress(MemSafeError):
        writer = RecordWriter.reopen(path, read_header(path))
        writer.add(line)
        writer.close()


def _latest_of_each_code(findings: Sequence[Finding]) -> list[Finding]:
    left = Counter(finding.code for finding in findings)
    kept = []
    for finding in findings:
        if left[finding.code] <= _MAX_FINDINGS:
            kept.append(finding)
        left[finding.code] -= 1
    return kept


class Journal:
    """Lines that are added before `open` wait for it."""

    def __init__(self, command: Sequence[str]) -> None:
        self.findings: list[Finding] = []
        self.counts: dict[str, int] = {}
        """How many findings have been made, by code."""
        self.writer: RecordWriter | None = None
        self._command = command
        self._earlier_file: Path | None = None
        self._setup: Setup | None = None
        self._guards: dict[str, GuardUse] = {}
        self._unwritten_guards: set[str] = set()
        self._waiting: list[tuple[Line, float]] = []

    def open(self, log_dir: str, header: Header) -> RecordWriter:
        """Create the record's file, unless that has been done."""
        self.writer = self.writer or RecordWriter.create(log_dir, header)
        while self._waiting:
            self.writer.add(*self._waiting.pop(0))
        return self.writer

    def continue_in_new_file(self, header: Header) -> RecordWriter:
        """End this file and delete the one before it. The latest findings are repeated, so that `report` shows them."""
        old = self.writer
        assert old
        writer = RecordWriter.create(str(old.path.parent), header)
        if self._setup:
            writer.add(self._setup)
        self.findings = _latest_of_each_code(self.findings)
        for finding in self.findings:
            writer.add(Found(finding))
        self._unwritten_guards.update(self._guards)
        self.writer = writer
        old.add(End(RunState.FINISHED))
        old.close()
        if self._earlier_file:
            self._earlier_file.unlink(missing_ok=True)
        self._earlier_file = old.path
        return writer

    def add(self, line: Line) -> None:
        if self.writer:
            self.writer.add(line)
        else:
            self._waiting.append((line, time.time()))

    def report(self, finding: Finding, already_logged: bool = False) -> None:
        """Keep, record and log a finding. Its fix is given the config that the command names."""
        if finding.code == Code.SPIKE and sum(known.code == Code.SPIKE for known in self.findings) >= _MAX_SPIKES:
            return
        finding = finding.for_command(self._command)
        self.findings = with_finding(self.findings, finding)
        self.counts[finding.code] = self.counts.get(finding.code, 0) + ("withdrawn" not in finding.details)
        self.add(Found(finding))
        if not already_logged:
            log_finding(finding)

    def note_setup(self, setup: Setup) -> None:
        """Record it, if it has changed."""
        if setup != self._setup:
            self._setup = setup
            self.add(setup)

    def note_guard(self, guard: str, saved: int) -> None:
        self._guards[guard] = self._guards.get(guard, GuardUse(guard)).once_more(saved)
        self._unwritten_guards.add(guard)

    def write_guards(self) -> None:
        """Called now and then, since a guard may act many times in a step."""
        for guard in list(self._unwritten_guards):
            self._unwritten_guards.discard(guard)
            self.add(self._guards[guard])

    def discard(self) -> None:
        """Delete the record's file, and its folder if that is then empty."""
        writer, self.writer = self.writer, None
        if writer:
            writer.close()
            with suppress(OSError):
                writer.path.unlink()
                writer.path.parent.rmdir()
