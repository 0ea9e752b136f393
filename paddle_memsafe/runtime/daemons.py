"""Lists the daemonic processes of `multiprocessing` that a script starts, such as a data loader's workers.

Python ends those when their parent exits, but a parent that is killed cannot. `run` reads the list and does it instead.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from .patching import Patch

if TYPE_CHECKING:
    from multiprocessing.process import BaseProcess

__all__ = ["LIST_VARIABLE", "PATCHES", "Daemon", "read_daemons"]

LIST_VARIABLE = "PADDLE_MEMSAFE_DAEMONS"
"""Holds the path of the list. The supervisor creates that file, and removes it."""


class Daemon(NamedTuple):
    pid: int
    parent: int
    listed_at: int
    """Seconds since the epoch. A process that was created later has only been given the same pid."""


def read_daemons(path: str) -> list[Daemon]:
    with suppress(OSError), open(path, "rb") as file:
        rows = [line.split() for line in file]
        return [Daemon(*map(int, row)) for row in rows if len(row) == len(Daemon._fields)]
    return []


def _start(stock: Callable[[BaseProcess], None], self: BaseProcess) -> None:
    stock(self)
    if self.daemon and (path := os.environ.get(LIST_VARIABLE)) and os.path.exists(path):
        with suppress(OSError), open(path, "ab", buffering=0) as file:
            file.write(f"{self.pid} {os.getpid()} {int(time.time())}\n".encode())


PATCHES = [Patch("multiprocessing.process", "BaseProcess.start", "self", _start, "ending a killed trainer's workers")]
