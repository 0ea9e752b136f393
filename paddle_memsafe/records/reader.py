"""Reads a record back. Whatever is wrong with a file is reported as a `MemSafeError` that names it."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import MemSafeError
from ..findings import FORMAT, Finding, with_finding
from ..shell import Shell
from ..sizes import counted
from ..terms import Code, Container, RunState, SampleName, Series, Severity
from .lines import TOOL, End, GuardUse, Header, LineType, Setup, Step

__all__ = ["Record", "end_state", "ends_with_error", "kinds_of_finding", "read_header", "read_record"]

_Json = dict[str, Any]
_BLOCK_BYTES = 1 << 20  # also the longest line that is read
_TAIL_BYTES = 1 << 16
_STEP_SERIES = (Series.RSS, Series.CPU, Series.GPU, Series.GPU_RESERVED)
_TICK_SERIES = tuple(series for series in Series if series not in (Series.CPU, Series.GPU_RESERVED, Series.CARD_FREE))


@dataclass
class Record:
    """What one file holds."""

    path: Path
    header: Header
    state: RunState = RunState.RUNNING
    seconds: float = 0.0
    steps: dict[str, int] = field(default_factory=dict)
    """The number of steps in each phase."""
    phases: list[tuple[float, str]] = field(default_factory=list)
    """When each phase began."""
    series: dict[Series, np.ndarray] = field(default_factory=dict)
    """Rows of seconds and bytes, in time order. A series includes its peaks within steps."""
    findings: list[Finding] = field(default_factory=list)
    guards: dict[str, GuardUse] = field(default_factory=dict)
    setup: Setup | None = None
    """None if the record does not say, as when `run` wrote it from outside the script."""
    last_step: Step | None = None
    """The step that was running when the record ends."""
    open_calls: dict[int, _Json] = field(default_factory=dict)
    """In a service, the lines of the steps that had not ended, by their number. The latest is `last_step`."""
    error: str | None = None
    """The exception that ended its last loop."""
    incomplete: bool = False
    """Whether lines were lost because the record could not be written."""

    def peak(self, series: Series) -> int | None:
        return int(self.series[series][:, 1].max()) if series in self.series else None

    def last_sizes(self) -> dict[Series, int]:
        return {series: int(rows[-1, 1]) for series, rows in self.series.items()}

    def other_samples(self) -> list[SampleName]:
        """What other threads of a service were reading beside `last_step`."""
        return [name for line in list(self.open_calls.values())[:-1] for name in line.get("samples") or ()]

    def add_finding(self, finding: Finding, seconds: float) -> None:
        finding = replace(finding, details={**finding.details, "t": seconds, "rank": self.header.rank})
        if self.header.service:
            finding = replace(finding, details={**finding.details, "worker": self.header.pid})
        if finding.code == Code.LEAK:
            self.findings = with_finding(self.findings, finding)
        else:
            self.findings.append(finding)


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            first = file.readline(_BLOCK_BYTES)
    except OSError as error:
        raise MemSafeError(f"{path}: {error.strerror}") from None
    line = _parse(first)
    if line is None and first[:16] in b'{"type":"start",':
        raise MemSafeError(f"{path} is empty or torn in its first line, so it holds no steps")
    if line is None or line.get("tool") != TOOL:
        raise MemSafeError(f"{path} is not a paddle_memsafe record; for a text log, use paddle-memsafe explain")
    if line.get("format") != FORMAT:
        raise MemSafeError(f"{path} has record format {line.get('format')!r}; upgrade paddle_memsafe to read it")
    numbers: _Json = {key: line.get(key) for key in ("time", "pid", "pid_started", "rank", "ranks", "job")}
    if not all(isinstance(number, (int, float)) and 0 <= number < 1 << 34 for number in numbers.values()):
        raise MemSafeError(f"{path}: its first line is damaged")
    command = list(map(str, line["command"])) if isinstance(line.get("command"), list) else []
    return Header(
        source=str(line.get("source")),
        host=str(line.get("host")),
        command=command,
        shell=next((shell for shell in Shell if shell == line.get("shell")), Shell.POSIX),
        container=next((container for container in Container if container == line.get("container")), None),
        supervised=bool(line.get("supervised")),
        run_id=str(line.get("run_id") or ""),
        attempt=line["attempt"] if isinstance(line.get("attempt"), int) else 1,
        service=str(line.get("service") or ""),
        **numbers,
    )


def read_record(path: Path) -> Record:
    """The whole record. Its steps are read straight into arrays, since there may be millions."""
    record = Record(path, read_header(path))
    columns: dict[Series, list[np.ndarray]] = {}
    unreadable = 0
    try:
        for block in _blocks(path):
            unreadable += block.count(None)
            _add_lines(record, [line for line in block if line], columns)
    except OSError as error:
        raise MemSafeError(f"{path}: {error.strerror}") from None
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise MemSafeError(f"{path} is damaged: a line has a missing or wrong value ({error})") from None
    for series, arrays in columns.items():
        rows = np.concatenate(arrays)
        record.series[series] = rows[np.argsort(rows[:, 0], kind="stable")]
    if unreadable:
        torn = counted(unreadable, "torn or unreadable line")
        message = f"{path.name} has {torn}, left out. A kill can tear the last line."
        record.findings.append(Finding(Code.BAD_RECORD, Severity.INFO, message, "None needed."))
    return record


def end_state(path: Path) -> RunState | None:
    """The state with which the record ends, or None if its loop never ended. Only the file's tail is read."""
    for line in reversed(_last_lines(path)):
        if line.get("type") == LineType.END:
            return End.from_json(line).state
        if line.get("type") in (LineType.STEP, LineType.PAUSE, LineType.RESUME):
            break
    return None


def ends_with_error(path: Path) -> bool:
    """Whether one of the last lines is a finding of severity `error`."""
    return any(line.get("severity") == Severity.ERROR for line in _last_lines(path))


def kinds_of_finding(path: Path) -> set[str]:
    """The code of each finding in a record, and its cause if it has one. Raises OSError."""
    with path.open("rb") as file:
        lines = [_parse(text) or {} for text in file if text.startswith(b'{"type":"finding"')]
    return {str(line[key]) for line in lines for key in ("code", "cause") if key in line}


def _add_lines(record: Record, lines: list[_Json], columns: dict[Series, list[np.ndarray]]) -> None:
    steps, ticks = [], []
    last_step = None
    is_service = bool(record.header.service)
    step_type = LineType.STEP.value  # looked up once, for speed
    for line in lines:
        kind = line.get("type")
        if kind == step_type:
            steps.append(line)
            phase, last_step = line["phase"], line
            record.steps[phase] = record.steps.get(phase, 0) + 1
            if not record.phases or record.phases[-1][1] != phase:
                if not isinstance(phase, str):
                    raise TypeError("phase must be text")
                record.phases.append((_seconds(line), phase))
            record.state = RunState.RUNNING
            if is_service:
                record.open_calls[line["step"]] = line
        elif kind == LineType.DONE:
            record.open_calls.pop(line["step"], None)
            last_step, record.last_step = next(reversed(record.open_calls.values()), None), None
        elif kind == LineType.TICK:
            ticks.append(line)
        elif kind == LineType.PAUSE:
            steps.append(line)
            last_step = record.last_step = None
            record.open_calls.clear()
        elif kind == LineType.SETUP:
            record.setup = Setup.from_json(line)
        elif kind == LineType.RESUME:
            record.state = RunState.RUNNING
        elif kind == LineType.FINDING:
            finding = Finding.from_json({key: value for key, value in line.items() if key != "type"})
            record.add_finding(finding, _seconds(line))
        elif kind == LineType.GUARD:
            use = GuardUse(str(line["guard"]), int(line["count"]), max(0, min(int(line["saved"]), 1 << 80)))
            record.guards[use.guard] = use
        elif kind == LineType.END:
            end = End.from_json(line)
            record.state, record.error = end.state, end.error
            record.incomplete |= bool(end.incomplete)
    if last_step:
        record.last_step = Step.from_json(last_step)
    if lines and "t" in lines[-1]:
        record.seconds = max(record.seconds, _seconds(lines[-1]))
    _add_columns(steps, _STEP_SERIES, columns)
    _add_columns(ticks, _TICK_SERIES, columns)


def _add_columns(lines: list[_Json], wanted: tuple[Series, ...], columns: dict[Series, list[np.ndarray]]) -> None:
    present = set().union(*lines)
    times = np.array([line["t"] for line in lines], float)
    for series in sorted(wanted, reverse=True):
        # The peak comes first, so that the last row at any time is the size at that time.
        for key in (f"{series}_peak", series.value):
            if key in present:
                rows = np.column_stack([times, np.array([line.get(key) for line in lines], float)])
                rows = rows[((rows >= 0) & (rows < 1e18)).all(axis=1)]
                if len(rows):
                    columns.setdefault(series, []).append(rows)


def _seconds(line: _Json) -> float:
    if not -1e9 < line["t"] < 1e9:
        raise ValueError("t is out of range")
    return max(0.0, float(line["t"]))


def _blocks(path: Path) -> Iterator[list[_Json | None]]:
    """The lines of a record, some thousands at a time. A line that cannot be read is None."""
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            texts = (block + file.readline(_BLOCK_BYTES)).splitlines()
            try:  # one call for the block is several times faster than one for each line
                lines = json.loads(b"[" + b",".join(texts) + b"]")
                yield [line if type(line) is dict else None for line in lines]
            except (ValueError, RecursionError):
                yield [_parse(text) for text in texts if text.strip()]


def _last_lines(path: Path) -> list[_Json]:
    """The readable lines near the end of a record; none if the file cannot be read."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
            return [line for text in file.read().splitlines() if (line := _parse(text))]
    except OSError:
        return []


def _parse(text: bytes) -> _Json | None:
    try:
        line = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return line if isinstance(line, dict) else None
