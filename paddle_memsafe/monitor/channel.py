"""How loader workers, the trainer and the supervisor talk to each other: through files in a scratch folder.

Files are used because what a process writes to one outlives a SIGKILL. Messages are appended to one shared file.
Each loading thread also has a small file of its own, which names the sample that it is loading.
Nothing here raises: without the folder, findings just say less.
"""

from __future__ import annotations

import atexit
import hashlib
import os
import pickle
import shutil
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from ..terms import SampleName
from .messages import Message

__all__ = ["Channel", "LoadingNote"]

_VARIABLE = "PADDLE_MEMSAFE_CHANNEL"
_LONGEST_NAME = 1024
_INDEX_MARK = "#"
_PATH_MARK = ":"


class Channel:
    """One reader's view of the folder. Every reader gets every message.

    Messages are pickled. That is safe, because only this user can write to a folder made by `mkdtemp`.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._read_to = 0

    @classmethod
    def shared(cls) -> Channel:
        """The channel that this process or an ancestor made, else a new one."""
        folder = os.environ.get(_VARIABLE, "")
        return cls(Path(folder)) if os.path.isdir(folder) else cls.create()

    @classmethod
    def create(cls) -> Channel:
        """A new channel, which the descendants of this process inherit. It is removed when this process exits."""
        try:
            os.environ[_VARIABLE] = folder = tempfile.mkdtemp(prefix="memsafe-")
        except OSError:
            return cls(Path(os.devnull))
        atexit.register(_remove, folder, os.getpid())
        return cls(Path(folder))

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def send(self, message: Message) -> None:
        with suppress(OSError), (self.folder / "messages").open("ab", buffering=0) as file:
            file.write(pickle.dumps(message).hex().encode() + b"\n")  # one write, so senders cannot interleave

    def receive(self) -> list[Message]:
        """The messages that this object has not returned yet, oldest first."""
        messages = []
        with suppress(OSError), (self.folder / "messages").open("rb") as file:
            file.seek(self._read_to)
            *lines, _unfinished = file.read().split(b"\n")
            for line in lines:
                self._read_to += len(line) + 1
                with suppress(ValueError, EOFError, pickle.UnpicklingError):  # torn by a full disk
                    messages.append(pickle.loads(bytes.fromhex(line.decode())))
        return messages

    def is_new(self, key: str) -> bool:
        """Whether no process has asked with this key before."""
        try:
            (self.folder / f"{hashlib.sha256(key.encode(errors='replace')).hexdigest()}.seen").touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True

    def samples_loading(self, pid: int | None = None) -> list[SampleName]:
        """The samples that a process, or any process, began to load and has not finished."""
        samples: list[SampleName] = []
        with suppress(OSError, ValueError):
            for path in sorted(self.folder.glob(f"{pid or '*'}-*.loading")):
                if text := path.read_bytes().partition(b"\n")[0].decode(errors="replace"):
                    samples.append(int(text[1:]) if text[0] == _INDEX_MARK else text[1:])
        return samples


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it
        Channel(Path(folder)).remove()


class LoadingNote:
    """Names the sample that this thread is loading, for `Channel.samples_loading`. Use it in a `with` for one batch."""

    def __init__(self, channel: Channel) -> None:
        self._path = channel.folder / f"{os.getpid()}-{threading.get_ident()}.loading"
        self._file: BinaryIO | None = None

    def __enter__(self) -> LoadingNote:
        with suppress(OSError):
            self._file = self._path.open("wb", buffering=0)
        return self

    def __exit__(self, *error: object) -> None:
        if self._file:
            with suppress(OSError):
                self._file.close()
                self._path.unlink()

    def write(self, sample: SampleName) -> None:
        if self._file:
            with suppress(OSError):
                self._file.seek(0)
                text = f"{_INDEX_MARK if isinstance(sample, int) else _PATH_MARK}{sample}"
                self._file.write(text.encode(errors="replace")[:_LONGEST_NAME] + b"\n")
