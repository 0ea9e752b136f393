"""Run records: append-only JSON Lines, one file per rank. docs/records.md describes the lines."""

from __future__ import annotations

import functools
import json
import os
import socket
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from .errors import MemSafeError, warn_once
from .findings import FORMAT

__all__ = ["Line", "RecordWriter", "read_header", "read_last_lines", "read_lines"]

Line = dict[str, Any]
_TOOL = "paddle_memsafe"
_LONGEST_LINE = 1 << 20
_TAIL_BYTES = 1 << 16
_quote = json.encoder.encode_basestring_ascii
_encode = json.JSONEncoder(separators=(",", ":"), default=str, check_circular=False).encode


class RecordWriter:
    """Writes each line with one system call, so it survives SIGKILL. A write that fails costs one warning."""

    def __init__(self, path: Path, started: float) -> None:
        self.path = path
        self.started = started
        self._file: Any = None
        self._failed = False

    @classmethod
    def create(cls, log_dir: str, source: str, process: psutil.Process, started: float, **header: Any) -> RecordWriter:
        """Start a new file for `process`; never an existing one."""
        rank = int(os.environ.get("PADDLE_TRAINER_ID") or 0)
        name = f"run-{time.strftime('%Y%m%d-%H%M%S', time.localtime(started))}-{os.urandom(3).hex()}.rank{rank}.jsonl"
        writer = cls(Path(log_dir, name).absolute(), started)
        launch = os.environ.get("PADDLE_TRAINER_ENDPOINTS", "") + os.environ.get("PADDLE_MASTER", "")
        identity = {"host": socket.gethostname(), "pid": process.pid, "pid_started": process.create_time()}
        ranks = {"rank": rank, "ranks": int(os.environ.get("PADDLE_TRAINERS_NUM") or 1)}
        first = {"type": "start", "tool": _TOOL, "format": FORMAT, "time": started, "source": source}
        writer.write({**first, **identity, **ranks, "job": zlib.crc32(launch.encode()), "command": sys.argv, **header})
        return writer

    @classmethod
    def resume(cls, path: Path) -> RecordWriter:
        """Append to the record of another process."""
        writer = cls(path, read_header(path)["time"])
        with path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            if file.read() != b"\n":  # its last line is torn
                writer._append(b"\n")
        return writer

    @property
    def working(self) -> bool:
        return not self._failed

    def add(self, kind: str, **values: Any) -> None:
        self.write({"type": kind, "t": round(time.time() - self.started, 3), **values})

    def add_end(self, state: str, **values: Any) -> None:
        """The `end` line. A record without one is taken for a kill, so it is written even after a write has failed."""
        line = {"type": "end", "t": round(time.time() - self.started, 3), "state": state}
        self.write({**line, **values})
        if self._failed:
            with suppress(OSError):
                self._force_last_line(_encode({**line, "incomplete": True}).encode() + b"\n")

    def add_step(self, step: Line, sizes: dict[str, int]) -> None:
        """`add`, for the one line that is written at every step. What seldom changes is formatted only when it does."""
        shape, epoch = step["shape"] or (), step["epoch"]
        line = _step_format(step["phase"], None if epoch is None else int(epoch), len(shape), *sizes)
        samples = []
        for name in step["samples"]:
            samples.append(_quote(name) if isinstance(name, str) else str(int(name)))
        ms = int(1000 * (time.time() - self.started))
        values = ms // 1000, ms % 1000, step["step"], *shape, ",".join(samples).encode(), *sizes.values()
        self._append(line % values)

    def write(self, line: Line) -> None:
        self._append(_encode(line).encode() + b"\n")

    def close(self) -> None:
        """Release the file. A later write opens it again."""
        file, self._file = self._file, None
        if file:
            file.close()

    def _force_last_line(self, data: bytes) -> None:
        """Write after the last whole line. If the file cannot grow, write over as many of its last lines as needed."""
        with self.path.open("r+b", buffering=0) as file:
            tail_start = file.seek(max(0, self.path.stat().st_size - _TAIL_BYTES))
            tail = file.read()
            for bytes_given_up in (0, len(data)):
                kept = tail[: max(0, len(tail) - bytes_given_up)].rfind(b"\n") + 1
                if not kept:  # the header must stay
                    return
                file.seek(tail_start + kept)
                with suppress(OSError):
                    if file.write(data) == len(data):
                        file.truncate()
                        return

    def _append(self, data: bytes) -> None:
        if self._failed:
            return
        try:
            if self._file is None:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self._file = self.path.open("ab", buffering=0)
            written = self._file.write(data)
            if written < len(data):  # the disk has just filled; asking again raises the reason
                self._file.write(data[written:])
        except (OSError, ValueError) as error:
            self._failed = True
            reason = getattr(error, "strerror", error)
            warn_once(f"cannot write records in {self.path.parent} ({reason}); the run goes on without them")


@functools.lru_cache(maxsize=8)
def _step_format(phase: str, epoch: int | None, dimensions: int, *keys: str) -> bytes:
    fixed = f'"phase":{_quote(phase)},"epoch":{_encode(epoch)}'.replace("%", "%%")
    shape = f"[{','.join(['%d'] * dimensions)}]" if dimensions else "null"
    sizes = "".join(f',"{key}":%d' for key in keys)
    return f'{{"type":"step","t":%d.%03d,{fixed},"step":%d,"shape":{shape},"samples":[%s]{sizes}}}\n'.encode()


def read_header(path: Path) -> Line:
    """A record's first line, checked."""
    try:
        with path.open("rb") as file:
            first = file.readline(_LONGEST_LINE)
    except OSError as error:
        raise MemSafeError(f"{path}: {error.strerror}") from None
    header = _parse(first)
    if header is None and first[:16] in b'{"type":"start",':
        raise MemSafeError(f"{path} is empty or torn in its first line, so it holds no steps")
    if header is None or header.get("tool") != _TOOL:
        raise MemSafeError(f"{path} is not a paddle_memsafe record; for a text log, use paddle-memsafe explain")
    if header.get("format") != FORMAT:
        raise MemSafeError(f"{path} has record format {header.get('format')!r}; upgrade paddle_memsafe to read it")
    numbers = (header.get(key) for key in ("time", "pid", "pid_started", "rank", "ranks", "job"))
    if not all(isinstance(number, (int, float)) and 0 <= number < 1 << 34 for number in numbers):
        raise MemSafeError(f"{path}: its first line is damaged")
    return header


def read_lines(path: Path) -> Iterator[list[Line | None]]:
    """The lines of a record, some thousands at a time. A line that cannot be read is None."""
    with path.open("rb") as file:
        while block := file.read(_LONGEST_LINE):
            texts = (block + file.readline(_LONGEST_LINE)).splitlines()
            try:  # one call for the block is several times faster than one for each line
                lines = json.loads(b"[" + b",".join(texts) + b"]")
                yield [line if type(line) is dict else None for line in lines]
            except (ValueError, RecursionError):
                yield [_parse(text) for text in texts if text.strip()]


def read_last_lines(path: Path) -> list[Line]:
    """The readable lines near the end of a record; none if the file cannot be read."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
            return [line for text in file.read().splitlines() if (line := _parse(text))]
    except OSError:
        return []


def _parse(text: bytes) -> Line | None:
    try:
        line = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return line if isinstance(line, dict) else None
