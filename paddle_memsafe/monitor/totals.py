"""What all the workers of a service have done, in one small file. Any worker can then answer for the whole service."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from ..probes.family import has_ended, is_running, service_id, start_of
from ..probes.private_folder import private_folder, write_privately
from ..records.reader import end_state
from ..terms import Code, RunState

__all__ = ["Totals", "add_counts", "forget_ended_services", "service_totals"]

_LOCK_SECONDS = 2  # it is held for under a millisecond, unless its holder has been suspended
_PREFIX = "service-"


@dataclass
class Totals:
    calls: dict[str, int] = field(default_factory=dict)
    """By outcome."""
    refusals: dict[str, int] = field(default_factory=dict)
    adjustments: dict[str, int] = field(default_factory=dict)
    findings: dict[str, int] = field(default_factory=dict)
    waited: float = 0.0
    peak: int = 0
    workers: dict[str, tuple[int, str, int]] = field(default_factory=dict)
    """By pid: when it started, its record or an empty text, and the bytes that it last had reserved on cards."""

    def note_worker(self, record: Path | None, on_cards: int) -> None:
        """List the calling process."""
        pid = os.getpid()
        if str(pid) not in self.workers:
            self.drop_dead_workers()
        self.workers[str(pid)] = start_of(pid), str(record or ""), on_cards

    def drop_dead_workers(self) -> None:
        """One that did not end its record counts as killed."""
        for pid, (started, record, _) in list(self.workers.items()):
            if not is_running(int(pid), started):
                del self.workers[pid]
                if os.path.isfile(record) and end_state(Path(record)) in (None, RunState.KILLED):
                    add_counts(self.findings, {Code.PROCESS_KILLED: 1})


def add_counts(counts: dict[str, int], more: Mapping[str, int]) -> None:
    for name, count in more.items():
        counts[str(name)] = counts.get(str(name), 0) + count


@contextmanager
def service_totals() -> Iterator[Totals]:
    """What the block makes of them is saved, whole or not at all. Raises OSError if the file cannot be used."""
    path = private_folder() / f"{_PREFIX}{service_id()}.json"
    with FileLock(path.with_suffix(".lock"), mode=0o600).acquire(_LOCK_SECONDS, poll_interval=0.001):
        try:
            totals = Totals(**json.loads(path.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            totals = Totals()
        yield totals
        write_privately(path, json.dumps(vars(totals)))


def forget_ended_services() -> None:
    for path in private_folder().glob(f"{_PREFIX}*"):
        if has_ended(path.stem.removeprefix(_PREFIX)):
            with suppress(OSError):
                path.unlink()
