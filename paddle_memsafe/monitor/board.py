"""A scratch folder through which loader workers, the trainer and the supervisor tell each other things.

What a process writes there outlives a SIGKILL. Every loading thread has a *slot* file that names the sample in hand;
rarer *notes* are appended to one shared file. Nothing here raises: without the folder, findings just say less.
"""

from __future__ import annotations

import atexit
import hashlib
import json
import os
import shutil
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

__all__ = ["Board", "Slot"]

_VARIABLE = "PADDLE_MEMSAFE_BOARD"
_SLOT_BYTES = 1024
Sample = Any


class Board:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._read_to = 0

    @classmethod
    def shared(cls, fresh: bool = False) -> Board:
        """The board that an ancestor made, else a new one that descendants inherit."""
        if fresh or not os.path.isdir(os.environ.get(_VARIABLE, "")):
            try:
                os.environ[_VARIABLE] = folder = tempfile.mkdtemp(prefix="memsafe-")
            except OSError:
                return cls(Path(os.devnull))
            atexit.register(_remove, folder, os.getpid())
        return cls(Path(os.environ[_VARIABLE]))

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def post(self, kind: str, **values: Any) -> None:
        with suppress(OSError), (self.folder / "notes").open("ab", buffering=0) as file:
            file.write(json.dumps({"type": kind, **values}).encode() + b"\n")

    def news(self) -> list[dict[str, Any]]:
        """The notes that this object has not returned yet."""
        with suppress(OSError, ValueError), (self.folder / "notes").open("rb") as file:
            file.seek(self._read_to)
            whole = file.read().rpartition(b"\n")[0]
            self._read_to += len(whole) + bool(whole)
            return [json.loads(line) for line in whole.splitlines()]
        return []

    def first_time(self, key: str) -> bool:
        """Whether no process has asked with this key before."""
        try:
            (self.folder / f"{hashlib.sha256(key.encode(errors='replace')).hexdigest()}.seen").touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True

    def in_hand(self, pid: int | None = None) -> list[Sample]:
        """The samples that a process, or all of them, began to load and did not finish."""
        samples = []
        with suppress(OSError, ValueError):
            for path in sorted(self.folder.glob(f"{pid or '*'}-*.slot")):
                text = path.read_bytes().partition(b"\n")[0].decode(errors="replace")
                samples += [int(text[1:]) if text[0] == "#" else text[1:]] if text else []
        return samples


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it
        Board(Path(folder)).remove()


class Slot:
    """The sample that this thread is loading. Use it as a context for one batch."""

    def __init__(self, board: Board) -> None:
        self._path = board.folder / f"{os.getpid()}-{threading.get_ident()}.slot"
        self._file: Any = None

    def __enter__(self) -> Slot:
        with suppress(OSError):
            self._file = self._path.open("wb", buffering=0)
        return self

    def __exit__(self, *error: object) -> None:
        if self._file:
            with suppress(OSError):
                self._file.close()
                self._path.unlink()

    def hold(self, sample: Sample) -> None:
        if self._file:
            with suppress(OSError):
                self._file.seek(0)
                text = f"{'#' if isinstance(sample, int) else ':'}{sample}"
                self._file.write(text.encode(errors="replace")[:_SLOT_BYTES] + b"\n")
