"""Reads recorded runs back: their state, their series and their findings."""

from __future__ import annotations

import itertools
import socket
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import psutil

from ..errors import MemSafeError
from ..findings import Finding
from ..records import Line, read_header, read_lines
from .deaths import process_killed

__all__ = ["Rank", "Run", "load_rank", "load_run"]

_STEP_SERIES = ("rss", "rss_peak", "cpu", "cpu_peak", "gpu", "gpu_peak", "gpu_reserved")
_TICK_SERIES = (
    "rss",
    "gpu",
    "workers",
    "host_used",
    "host_cache",
    "host_limit",
    "shm_used",
    "shm_limit",
    "rlimit",
    "card_used",
    "card_limit",
    "card_others",
)
_SILENCE = 120  # seconds without a line, after which a process on another machine is taken for dead
_START_TIME_ERROR = 2  # seconds by which the start time of a process can be off
_CLOCK_DIFFERENCE = 60  # seconds by which the clocks of two machines may differ
_MOST_MISSING_NAMED = 64


@dataclass
class Rank:
    """One record file."""

    path: Path
    header: Line
    state: str = "running"
    """`running`, `finished`, `failed`, `stopped` or `killed`."""
    seconds: float = 0.0
    steps: dict[str, int] = field(default_factory=dict)
    phases: list[tuple[float, str]] = field(default_factory=list)
    """When each phase began."""
    series: dict[str, np.ndarray] = field(default_factory=dict)
    """Rows of seconds and bytes, in time order. A series includes its peaks within steps."""
    findings: list[Finding] = field(default_factory=list)
    last_step: Line | None = None
    error: str | None = None
    """The exception that ended its last loop."""
    incomplete: bool = False
    """Whether lines were lost because the record could not be written."""

    def peak(self, key: str) -> int | None:
        return int(self.series[key][:, 1].max()) if key in self.series else None

    def last_values(self) -> dict[str, float]:
        return {key: float(rows[-1, 1]) for key, rows in self.series.items()}

    def leak(self) -> Finding | None:
        return next((f for f in self.findings if f.code == "leak" and f.details.get("place") != "GPU"), None)


@dataclass(frozen=True)
class Run:
    ranks: list[Rank]
    other_files: int
    notes: list[Finding]
    missing_ranks: list[int] = field(default_factory=list)

    @property
    def findings(self) -> list[Finding]:
        return [finding for rank in self.ranks for finding in rank.findings] + self.notes

    @property
    def worst(self) -> Rank:
        """The rank with an error, else with a warning, else with the highest peak."""

        def badness(rank: Rank) -> tuple[bool, bool, int]:
            severities = {finding.severity for finding in rank.findings}
            return "error" in severities, "warning" in severities, rank.peak("gpu") or rank.peak("rss") or 0

        return max(self.ranks, key=badness)


def load_run(location: Path) -> Run:
    """The newest run in a folder (or in its `memsafe/`), or the run that a given file belongs to."""
    if not location.exists():
        raise MemSafeError(f"{location}: no such folder or file")
    folder = location if location.is_dir() else location.parent
    paths = sorted(folder.glob("*.jsonl")) or sorted(folder.glob("memsafe/*.jsonl"))
    headers, refusals = {}, []
    for path in paths:
        try:
            headers[path] = read_header(path)
        except MemSafeError as error:
            refusals.append(str(error))
    if not location.is_dir():
        headers[location], chosen, refusals = read_header(location), location, []
    elif not headers:
        raise MemSafeError(refusals[0] if refusals else f"{location} holds no records (*.jsonl)")
    else:
        chosen = max(headers, key=lambda path: headers[path]["time"])
    ranks = _ranks_of_launch(chosen, headers)
    for rank in ranks:
        _settle(rank)
    notes = [Finding("bad-record", "warning", text, "Move that file out of the folder.") for text in refusals]
    expected, present = int(headers[chosen]["ranks"]), {rank.header["rank"] for rank in ranks}
    absent = (number for number in range(expected) if number not in present)
    missing = list(itertools.islice(absent, _MOST_MISSING_NAMED)) if len(ranks) < expected else []
    if missing:
        message = f"This run had {expected} ranks. The record of rank {', '.join(map(str, missing))} is missing."
        fix = "Copy the records of the other machines into this folder. If a rank died as it started, read its log."
        notes.append(Finding("bad-record", "warning", message, fix))
    return Run(ranks, len(headers) - len(ranks), notes, missing)


def _ranks_of_launch(chosen: Path, headers: dict[Path, Line]) -> list[Rank]:
    """The chosen record and those of the other ranks that were launched with it.

    `job` comes from the ranks' addresses, which a later launch may use again. So a record must also have been running
    at the same time as the chosen one, and no other process of the chosen rank may have started closer to it.
    """
    first = load_rank(chosen)
    if first.header["ranks"] <= 1:
        return [first]
    same_job = {
        path: header
        for path, header in headers.items()
        if (header["job"], header["ranks"]) == (first.header["job"], first.header["ranks"])
    }
    rival_starts = [header["pid_started"] for header in same_job.values() if header["rank"] == first.header["rank"]]
    by_number = {first.header["rank"]: first}
    for path in sorted(same_job, key=lambda path: abs(same_job[path]["time"] - first.header["time"])):
        number, started = same_job[path]["rank"], same_job[path]["pid_started"]
        gap = abs(started - first.header["pid_started"])
        if number in by_number or any(abs(started - rival) < gap for rival in rival_starts):
            continue
        rank = load_rank(path)
        if _ran_together(first, rank):
            by_number[number] = rank
    return [by_number[number] for number in sorted(by_number)]


def _ran_together(one: Rank, other: Rank) -> bool:
    """Whether both processes had started before either record ends."""
    same_machine = one.header.get("host") == other.header.get("host")
    last_start = max(rank.header["pid_started"] for rank in (one, other))
    first_end = min(rank.header["time"] + rank.seconds for rank in (one, other))
    return bool(last_start <= first_end + (_START_TIME_ERROR if same_machine else _CLOCK_DIFFERENCE))


def load_rank(path: Path) -> Rank:
    rank = Rank(path, read_header(path))
    parts: dict[str, list[np.ndarray]] = {}
    unreadable = 0
    try:
        for block in read_lines(path):
            unreadable += block.count(None)
            _take(rank, [line for line in block if line], parts)
    except OSError as error:
        raise MemSafeError(f"{path}: {error.strerror}") from None
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise MemSafeError(f"{path} is damaged: a line has a missing or wrong value ({error})") from None
    for key, arrays in parts.items():
        rows = np.concatenate(arrays)
        rank.series[key] = rows[np.argsort(rows[:, 0], kind="stable")]
    if unreadable:
        message = f"{path.name} has {unreadable} torn or unreadable line(s), left out. A kill can tear the last line."
        rank.findings.append(Finding("bad-record", "info", message, "None needed."))
    return rank


def _take(rank: Rank, lines: list[Line], parts: dict[str, list[np.ndarray]]) -> None:
    steps, ticks = [], []
    for line in lines:
        kind = line.get("type")
        if kind == "step":
            steps.append(line)
            phase = line["phase"]
            rank.steps[phase] = rank.steps.get(phase, 0) + 1
            if not rank.phases or rank.phases[-1][1] != phase:
                rank.phases.append((_seconds(line), "" + phase))
            rank.last_step, rank.state = line, "running"
        elif kind == "tick":
            ticks.append(line)
        elif kind == "pause":
            steps.append(line)
            rank.last_step = None
        elif kind == "resume":
            rank.state = "running"
        elif kind == "finding":
            finding = Finding.from_json({key: value for key, value in line.items() if key != "type"})
            where = {"t": _seconds(line), "rank": rank.header["rank"]}
            rank.findings.append(replace(finding, details={**finding.details, **where}))
        elif kind == "end":
            rank.state = "" + line["state"]
            rank.error = str(line["error"]) if "error" in line else None
            rank.incomplete |= bool(line.get("incomplete"))
    if rank.last_step and not all(isinstance(rank.last_step.get(key) or [], list) for key in ("shape", "samples")):
        raise TypeError("shape and samples must be lists")
    rank.seconds = max([rank.seconds, *(_seconds(line) for line in lines[-1:] if "t" in line)])
    for group, keys in ((steps, _STEP_SERIES), (ticks, _TICK_SERIES)):
        present = set().union(*group)
        times = np.array([line["t"] for line in group], float)
        # Peaks come first, so that the last row at any time is the value then.
        for key in sorted(present.intersection(keys), reverse=True):
            rows = np.column_stack([times, np.array([line.get(key) for line in group], float)])
            rows = rows[((rows >= 0) & (rows < 1e18)).all(axis=1)]
            if len(rows):
                parts.setdefault(key.removesuffix("_peak"), []).append(rows)


def _seconds(line: Line) -> float:
    if not -1e9 < line["t"] < 1e9:
        raise ValueError("t is out of range")
    return max(0.0, float(line["t"]))


def _settle(rank: Rank) -> None:
    """A record with no end belongs to a process that is still running, or that was killed with nobody watching."""
    if rank.state == "running" and not _alive(rank):
        rank.state = "killed"
        finding = process_killed(rank.last_step, rank.last_values(), leak=rank.leak())
        where = {"t": rank.seconds, "rank": rank.header["rank"]}
        rank.findings.append(replace(finding, details={**finding.details, **where}))


def _alive(rank: Rank) -> bool:
    header = rank.header
    if header.get("host") != socket.gethostname():
        return bool(time.time() - header["time"] - rank.seconds < _SILENCE)
    try:
        process = psutil.Process(int(header["pid"]))
        return bool(abs(process.create_time() - header["pid_started"]) < 2 and process.status() != psutil.STATUS_ZOMBIE)
    except (psutil.Error, OverflowError):
        return False
