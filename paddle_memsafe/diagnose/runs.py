"""Finds the records that belong to one run, and decides how each rank ended."""

from __future__ import annotations

import itertools
import ntpath
import os
import socket
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from ..errors import MemSafeError
from ..findings import Finding, leak_on
from ..records.lines import Header
from ..records.reader import Record, end_state, read_header, read_record
from ..terms import Code, DeviceKind, RunState, Series, Severity
from .deaths import in_worker, process_vanished
from .evidence import Evidence

__all__ = ["Run", "evidence_of_record", "has_gone", "load_attempts", "load_run", "logged_record"]

_SILENCE = 120  # seconds without a line, after which a process on another machine is taken for dead
_START_TIME_ERROR = 2  # seconds by which the start time of a process can be off
_CLOCK_DIFFERENCE = 60  # seconds by which the clocks of two machines may differ
_MAX_MISSING_NAMED = 64


@dataclass(frozen=True)
class Run:
    ranks: list[Record]
    """Those of a training, or the workers of a service."""
    other_files: int
    notes: list[Finding]
    missing_ranks: list[int] = field(default_factory=list)

    @property
    def has_workers(self) -> bool:
        return len(self.ranks) > 1 and bool(self.ranks[0].header.service)

    @property
    def findings(self) -> list[Finding]:
        return [finding for rank in self.ranks for finding in rank.findings] + self.notes

    @property
    def worst(self) -> Record:
        """The rank with an error, else with a warning, else with the highest peak."""

        def badness(rank: Record) -> tuple[bool, bool, bool, int]:
            severities = {finding.severity for finding in rank.findings}
            peak = rank.peak(Series.GPU) or rank.peak(Series.RSS) or 0
            is_lost = self.has_workers and rank.state is RunState.KILLED
            return is_lost, Severity.ERROR in severities, Severity.WARNING in severities, peak

        return max(self.ranks, key=badness)


def load_run(location: Path) -> Run:
    """The last of `load_attempts`."""
    return load_attempts(location)[-1]


def load_attempts(location: Path) -> list[Run]:
    """The newest run in a folder (or in its `memsafe/`), or the run that a given file belongs to.

    It has several attempts only if `run --restarts` started it again. The first comes first.
    """
    if not location.exists():
        raise MemSafeError(f"{location}: no such folder or file")
    folder = location if location.is_dir() else location.parent
    paths = sorted(folder.glob("*.jsonl")) or sorted(folder.glob("memsafe/*.jsonl"))
    headers, refusals = {}, []
    for path in paths:
        try:
            headers[path] = read_header(path)
        except MemSafeError as error:
            if os.path.lexists(path):  # a service may have just pruned it
                refusals.append(str(error))
    if not location.is_dir():
        headers[location], chosen, refusals = read_header(location), location, []
    elif not headers:
        raise MemSafeError(refusals[0] if refusals else f"{location} holds no records (*.jsonl)")
    else:
        chosen = max(headers, key=lambda path: headers[path].time)
    attempts = [_load_launch(path, headers) for path in _one_of_each_attempt(chosen, headers)]
    notes = [Finding(Code.BAD_RECORD, Severity.WARNING, text, "Move that file out of the folder.") for text in refusals]
    other_files = len(headers) - sum(len(attempt.ranks) for attempt in attempts)
    return [*attempts[:-1], replace(attempts[-1], other_files=other_files, notes=notes + attempts[-1].notes)]


def _one_of_each_attempt(chosen: Path, headers: dict[Path, Header]) -> list[Path]:
    run_id = headers[chosen].run_id
    by_time = sorted(headers, key=lambda path: headers[path].time)
    newest = {headers[path].attempt: path for path in by_time if run_id and headers[path].run_id == run_id}
    newest[headers[chosen].attempt] = chosen
    return [newest[attempt] for attempt in sorted(newest)]


def _load_launch(chosen: Path, headers: dict[Path, Header]) -> Run:
    if headers[chosen].service:
        return _load_service(chosen, headers)
    ranks = _ranks_of_launch(chosen, headers)
    for rank in ranks:
        _decide_if_killed(rank)
    notes = []
    expected, present = int(headers[chosen].ranks), {rank.header.rank for rank in ranks}
    absent = (number for number in range(expected) if number not in present)
    missing = list(itertools.islice(absent, _MAX_MISSING_NAMED)) if len(ranks) < expected else []
    if missing:
        message = f"This run had {expected} ranks. The record of rank {', '.join(map(str, missing))} is missing."
        fix = "Copy the records of the other machines into this folder. If a rank died as it started, read its log."
        notes.append(Finding(Code.BAD_RECORD, Severity.WARNING, message, fix))
    return Run(ranks, 0, notes, missing)


def _load_service(chosen: Path, headers: dict[Path, Header]) -> Run:
    """The latest file of each worker, which repeats the findings of its earlier ones. The oldest worker comes first."""
    by_time = sorted(headers, key=lambda path: headers[path].time)
    latest = {
        (headers[path].pid, headers[path].pid_started): path
        for path in [*by_time, chosen]
        if headers[path].service == headers[chosen].service
    }
    workers = [read_record(path) for path in latest.values() if path == chosen or path.exists()]
    for worker in workers:
        _decide_if_killed(worker)
    return Run(workers, 0, [])


def logged_record(path: str, log_folder: Path) -> Record | None:
    """The record that a log names: at that path, or else copied to the log's folder or its `memsafe/`."""
    name = ntpath.basename(path)
    is_on_network = path.replace("\\", "/").startswith("//")
    for place in [*([] if is_on_network else [Path(path)]), log_folder / name, log_folder / "memsafe" / name]:
        with suppress(MemSafeError):
            if os.path.isfile(place):
                record = read_record(place)
                _decide_if_killed(record)
                return record
    return None


def _ranks_of_launch(chosen: Path, headers: dict[Path, Header]) -> list[Record]:
    """The chosen record and those of the other ranks that were launched with it.

    `job` comes from the ranks' addresses, which a later launch may use again. So a record must also have been running
    at the same time as the chosen one, and no other process of the chosen rank may have started closer to it.
    """
    first = read_record(chosen)
    if first.header.ranks <= 1:
        return [first]
    same_job = {
        path: header
        for path, header in headers.items()
        if (header.job, header.ranks, header.attempt) == (first.header.job, first.header.ranks, first.header.attempt)
    }
    rival_starts = [header.pid_started for header in same_job.values() if header.rank == first.header.rank]
    by_number = {first.header.rank: first}
    for path in sorted(same_job, key=lambda path: abs(same_job[path].time - first.header.time)):
        number, started = same_job[path].rank, same_job[path].pid_started
        gap = abs(started - first.header.pid_started)
        if number in by_number or any(abs(started - rival) < gap for rival in rival_starts):
            continue
        rank = read_record(path)
        if _ran_together(first, rank):
            by_number[number] = rank
    return [by_number[number] for number in sorted(by_number)]


def _ran_together(one: Record, other: Record) -> bool:
    """Whether both processes had started before either record ends."""
    same_machine = one.header.host == other.header.host
    last_start = max(rank.header.pid_started for rank in (one, other))
    first_end = min(rank.header.time + rank.seconds for rank in (one, other))
    return bool(last_start <= first_end + (_START_TIME_ERROR if same_machine else _CLOCK_DIFFERENCE))


def _decide_if_killed(rank: Record) -> None:
    """A record with no end belongs to a process that is still running, or that was killed with nobody watching."""
    if rank.state is RunState.RUNNING and not _is_alive(rank):
        if rank.header.service and (state := end_state(rank.path)):  # it has ended since its record was read
            rank.state = state
            return
        rank.state = RunState.KILLED
        leak = leak_on(DeviceKind.CPU, rank.findings)
        evidence = evidence_of_record(rank)
        finding = process_vanished(evidence, rank.last_step, rank.last_sizes(), leak, rank.header.supervised)
        rank.add_finding(in_worker(finding, rank).for_command(evidence.words, evidence.shell), rank.seconds)


def evidence_of_record(rank: Record) -> Evidence:
    header = rank.header
    return Evidence.of_process(header.source, header.command, rank.last_step, rank.setup).recorded_in(header)


def _is_alive(rank: Record) -> bool:
    header = rank.header
    if header.host != socket.gethostname():
        return time.time() - header.time - rank.seconds < _SILENCE
    return not has_gone(header)


def has_gone(header: Header) -> bool:
    """Whether the process is known to have ended. Of another machine's, that is not known."""
    if header.host != socket.gethostname():
        return False
    try:
        process = psutil.Process(int(header.pid))
        is_same_process = abs(process.create_time() - header.pid_started) < _START_TIME_ERROR
        return not is_same_process or process.status() == psutil.STATUS_ZOMBIE
    except (psutil.Error, OverflowError):
        return True
