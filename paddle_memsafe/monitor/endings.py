"""What the supervisor reads from and adds to a record that another process writes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import MemSafeError
from ..findings import Finding
from ..records import Line, RecordWriter, read_last_lines

__all__ = ["append_end", "append_finding", "end_state", "ends_with_error"]


def end_state(path: Path) -> str | None:
    """The `state` with which the record ends, or None if its loop never ended."""
    for line in reversed(read_last_lines(path)):
        if line.get("type") == "end":
            return str(line.get("state"))
        if line.get("type") in ("step", "pause", "resume"):
            break
    return None


def ends_with_error(path: Path) -> bool:
    """Whether one of the last lines is a finding of severity `error`."""
    return any(line.get("severity") == "error" for line in read_last_lines(path))


def append_finding(path: Path, finding: Finding) -> None:
    with suppress(MemSafeError), _reopened(path) as writer:  # the record may never have been written
        writer.add("finding", **finding.to_json())


def append_end(path: Path, ending: Line) -> None:
    with suppress(MemSafeError), _reopened(path) as writer:
        writer.add_end(**ending)


@contextmanager
def _reopened(path: Path) -> Iterator[RecordWriter]:
    writer = RecordWriter.resume(path)
    try:
        yield writer
    finally:
        writer.close()
