"""Gets a finding from a guard or a loader to the log and to the right record."""

from __future__ import annotations

import os
import sys
import time
from typing import TYPE_CHECKING

from ..findings import Finding, log_finding
from ..log import Notices, log
from ..monitor.channel import Channel
from ..monitor.command import run_command
from ..monitor.messages import GuardActed, LoaderFinding, Origin, Unprotected
from ..terms import Code, Guard, Severity
from .open_loops import OpenLoops
from .threads import ThreadValue

if TYPE_CHECKING:
    from ..monitor.recorder import Recorder

__all__ = ["DEFAULT_FIX", "Reporter"]

DEFAULT_FIX = "If memory runs out there, use a release that docs/support.md lists, or make the inputs smaller."
_MAX_SAMPLES_PER_CODE = 20
_WORTH_A_MESSAGE = 64 << 20


class Reporter:
    def __init__(self, notices: Notices, loops: OpenLoops, loader_owner: ThreadValue[Origin]) -> None:
        self._loader_owner = loader_owner
        self._notices = notices
        self._loops = loops
        self.default_recorder: Recorder | None = None
        """Takes the findings that are made outside any loop, in a service."""
        self.unrecorded_since = time.time()
        """When the last record ended. A loader may work ahead of its loop, so what it says from then on is for the next."""
        self._unrecorded: list[Finding] = []
        self._silenced_codes: set[str] = set()
        self._last_status = ""
        self.is_status_final = False
        """Set by code that changes settings for trials of its own, which are no news to the user."""

    def report(self, finding: Finding) -> None:
        """Log a finding, and put it in the record of the calling code's loop, or else in the next record."""
        log_finding(finding.for_command(sys.argv))
        recorders = self._recorders()
        for recorder in recorders:
            recorder.report(finding, already_logged=True)
        if not recorders:
            self._unrecorded.append(finding)

    def guard_acted(self, guard: Guard, saved: int, origin: Origin | None = None) -> None:
        """Count it for `report`. A loader gives its `origin`, and sends only what is worth a message."""
        if origin is None:
            for recorder in self._recorders():
                recorder.journal.note_guard(guard, max(0, saved))
        elif saved >= _WORTH_A_MESSAGE:
            Channel.shared().send(GuardActed(origin, guard, saved))

    def _recorders(self) -> set[Recorder]:
        recorders = {loop.recorder for loop in self._loops.innermost() if loop.recorder}
        return recorders or set(filter(None, [self.default_recorder]))

    def take_unrecorded(self) -> list[Finding]:
        """The findings that were logged while nothing was being recorded."""
        findings, self._unrecorded = self._unrecorded, []
        return findings

    def report_from_loader(self, finding: Finding, origin: Origin) -> None:
        """Report a sample once, whichever worker meets it and in however many epochs."""
        channel = Channel.shared()
        if finding.code in self._silenced_codes or not channel.is_new(repr(finding.sample or finding.message)):
            return
        if any(channel.is_new(f"{finding.code} {count}") for count in range(_MAX_SAMPLES_PER_CODE)):
            log_finding(finding.for_command(sys.argv))
            channel.send(LoaderFinding(origin, finding))
            return
        self._silenced_codes.add(finding.code)
        if channel.is_new(finding.code):
            log.warning(f"{_MAX_SAMPLES_PER_CODE} samples have been named for {finding.code}; further ones are not")

    def unprotected(self, message: str, fix: str = DEFAULT_FIX) -> None:
        """Report an `unprotected` warning. A repeat is dropped."""
        if not self._notices.is_new(message):
            return
        finding = Finding(Code.UNPROTECTED, Severity.WARNING, message, fix)
        if not run_command() and (
            origin := self._loader_owner.get()
        ):  # once for all the loader's workers, in all epochs
            if Channel.shared().is_new(f"{origin.pid} {message}"):
                log_finding(finding)
                Channel.shared().send(LoaderFinding(origin, finding))
        elif not run_command():
            self.report(finding)
        # Once for a rank, however many loader workers or child processes meet the same thing.
        elif Channel.shared().is_new(f"{os.environ.get('PADDLE_TRAINER_ID')} {message}"):
            log_finding(finding)
            Channel.shared().send(Unprotected(os.getpid(), finding))

    def status(self, line: str) -> None:
        """Log what is active, unless that is what was last logged."""
        if line != self._last_status and not self.is_status_final:
            self._last_status = line
            log.info(line)
