"""Appends lines to a record."""

from __future__ import annotations

import functools
import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from ..log import warn_once
from ..masking import masked, masked_data, secrets_in
from ..terms import Series, Sizes
from .lines import End, Header, Line, Pause, Step, Tick

__all__ = ["RecordWriter"]

_TAIL_BYTES = 1 << 16
_quote = json.encoder.encode_basestring_ascii
_encode = json.JSONEncoder(separators=(",", ":"), default=str, check_circular=False).encode


class RecordWriter:
    """Writes each line with one system call, so it survives SIGKILL. A write that fails costs one warning."""

    def __init__(self, path: Path, header: Header) -> None:
        self.path = path
        self.size = 0
        """The bytes that this object has written."""
        self._started = header.time
        self._secrets = secrets_in(header.command)
        self._file: BinaryIO | None = None
        self._failed = False

    @classmethod
    def create(cls, log_dir: str, header: Header) -> RecordWriter:
        """Start a new file in `log_dir`; never an existing one."""
        date = time.strftime("%Y%m%d-%H%M%S", time.localtime(header.time))
        name = f"run-{date}-{os.urandom(3).hex()}.rank{header.rank}.jsonl"
        writer = cls(Path(log_dir, name).absolute(), header)
        writer._append(_encode(header.to_json()).encode() + b"\n")
        return writer

    @classmethod
    def reopen(cls, path: Path, header: Header) -> RecordWriter:
        """Append to the record of another process."""
        writer = cls(path, header)
        with path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            if file.read() != b"\n":  # its last line is torn
                writer._append(b"\n")
        return writer

    @property
    def working(self) -> bool:
        return not self._failed

    def add(self, line: Line, at: float | None = None) -> None:
        """Write a line that belongs to the Unix time `at`, by default now."""
        self._append(self._format(line, at))
        if self._failed and isinstance(line, End):  # without this line, the run would be taken for killed
            with suppress(OSError):
                self._force_last_line(self._format(End(line.state, incomplete=True), at))

    def add_step(self, step: Step, sizes: Sizes, peaks: Sizes) -> None:
        """Write the line of a step that begins now. `peaks` are those of the step before it.

        This runs at every step, so it fills in a cached template and does not call the JSON encoder.
        """
        phase, number, epoch, shape, samples = step
        shape = shape or ()
        template = _step_template(phase, epoch, len(shape), tuple(sizes), tuple(peaks))
        names = []
        for name in samples:
            if isinstance(name, str):
                names.append(_quote(masked(name) if "://" in name else name))  # a URL may be signed
            else:
                names.append(str(int(name)))
        seconds, milliseconds = divmod(int(1000 * (time.time() - self._started)), 1000)
        values = seconds, milliseconds, number, *shape, ",".join(names).encode(), *sizes.values(), *peaks.values()
        self._append(template % values)

    def close(self) -> None:
        """Release the file. A later write opens it again."""
        file, self._file = self._file, None
        if file:
            file.close()

    def _format(self, line: Line, at: float | None) -> bytes:
        seconds = round((at or time.time()) - self._started, 3)
        values = line.to_json() if isinstance(line, (Pause, Tick)) else masked_data(line.to_json(), self._secrets)
        return _encode({"type": line.TYPE, "t": seconds, **values}).encode() + b"\n"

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
            self.size += written
            if written < len(data):  # the disk has just filled; asking again raises the reason
                self._file.write(data[written:])
        except (OSError, ValueError) as error:
            self._failed = True
            reason = getattr(error, "strerror", error)
            warn_once(f"cannot write records in {self.path.parent} ({reason}); the run goes on without them")


@functools.lru_cache(maxsize=8)
def _step_template(
    phase: str, epoch: int | None, dimensions: int, sizes: tuple[Series, ...], peaks: tuple[Series, ...]
) -> bytes:
    """A step's line, with `%` fields for the time, its number, its shape, its samples and each size."""
    fixed = f'"phase":{_quote(phase)},"epoch":{"null" if epoch is None else int(epoch)}'.replace("%", "%%")
    shape = f"[{','.join(['%d'] * dimensions)}]" if dimensions else "null"
    fields = "".join(f',"{key}":%d' for key in (*sizes, *(f"{series}_peak" for series in peaks)))
    return f'{{"type":"step","t":%d.%03d,{fixed},"step":%d,"shape":{shape},"samples":[%s]{fields}}}\n'.encode()
