"""A small file in which the processes on one limit list their claims. It needs no server, and no process to be alive."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import psutil
from filelock import BaseFileLock, FileLock

from ..log import warn_once
from ..probes.family import pid_namespace, start_of
from ..probes.private_folder import private_folder, write_privately
from .claims import Claim, is_due, still_to_come, to_be_given_back

__all__ = ["Ledger"]

_POLL_SECONDS = 0.01
_LOCK_SECONDS = 5  # it is held for microseconds, unless its holder has been suspended
_LIVENESS_SECONDS = 0.25
_REMEMBERED = 256
_IDLE = (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD, psutil.STATUS_STOPPED)


class Ledger:
    """`limit` names what is shared, and `free` reads what is left of it. `is_host`: it is the memory that RSS counts.

    If the file cannot be used, there is one warning, and every claim is granted.
    """

    def __init__(self, limit: str, free: Callable[[], int], is_host: bool, folder: Path | None = None) -> None:
        self._name = hashlib.sha256(f"{pid_namespace()} {limit}".encode()).hexdigest()[:16]
        self._free, self._is_host, self._folder = free, is_host, folder

    @contextmanager
    def claim(self, is_step: bool, size: int | None, deadline: float | None = None) -> Iterator[None]:
        """Wait for a turn, and hold it inside the block. Raises TimeoutError once `time.monotonic()` passes `deadline`."""
        mine = Claim(*_own_identity(os.getpid()), threading.get_ident(), is_step, size)
        try:
            while not self._ask(mine):
                if deadline is not None and time.monotonic() >= deadline:
                    raise TimeoutError
                time.sleep(_POLL_SECONDS)
            yield
        finally:
            with self._editing() as claims:
                claims[:] = [each for each in claims if each.is_beside(mine) or each.is_step != is_step]

    def others_wait(self) -> bool:
        return any(not claim.is_running for claim in self._others())

    def others_run(self) -> bool:
        return any(claim.is_running for claim in self._others())

    def promised_to_others(self) -> int:
        """Bytes that look free, but that other calls are about to take."""
        return still_to_come(self._others(), self._held)

    def taken_by_others(self) -> int:
        """Bytes that other calls hold now, and will give back."""
        return to_be_given_back(self._others(), self._held)

    def _ask(self, mine: Claim) -> bool:
        with self._editing() as claims:
            if mine not in claims:
                claims.append(mine)
            if any(map(mine.is_beside, claims)) and not is_due(mine, claims, self._free(), self._held):
                return False
            claims[claims.index(mine)] = replace(mine, held_before=self._held(mine.pid))
            return True

    def _others(self) -> list[Claim]:
        caller = os.getpid(), threading.get_ident()
        try:
            return [claim for claim in _living(_read(self._path())) if (claim.pid, claim.thread) != caller]
        except OSError:
            return []

    @contextmanager
    def _editing(self) -> Iterator[list[Claim]]:
        """The claims of living processes. What the block makes of the list is saved, whole or not at all."""
        try:
            path = self._path()
            lock = _lock_on(path.with_suffix(".lock"), os.getpid())
            lock.acquire(poll_interval=0.001)
        except OSError as error:  # filelock's Timeout is one
            self._start_afresh(error)
            yield []
            return
        try:
            before: list[Claim] = []
            try:
                before = _read(path)
            except OSError as error:
                self._start_afresh(error)
            claims = _living(before)
            yield claims
            if claims != before:
                _write(path, claims)
        finally:
            lock.release()

    def _start_afresh(self, error: OSError) -> None:
        """A claim that cannot be taken out would block the others for ever. Deleting needs no lock and no descriptor."""
        _warn(error)
        with suppress(OSError):
            self._path().unlink()

    def _path(self) -> Path:
        return private_folder(self._folder) / f"{self._name}.json"

    def _held(self, pid: int) -> int:
        with suppress(psutil.Error):
            return int(_process(pid).memory_info().rss) if self._is_host else 0
        return 0


def _read(path: Path) -> list[Claim]:
    try:
        return [Claim(*row) for row in json.loads(path.read_bytes())]
    except (FileNotFoundError, ValueError, TypeError):  # the next write mends it
        return []


def _write(path: Path, claims: list[Claim]) -> None:
    """An empty ledger is deleted, which works on a full disk too."""
    try:
        if claims:
            write_privately(path, json.dumps([list(vars(claim).values()) for claim in claims]))
        else:
            path.unlink(missing_ok=True)
    except OSError as error:
        _warn(error)
        with suppress(OSError):
            path.unlink()  # or a claim that has ended would stay in it


def _living(claims: list[Claim]) -> list[Claim]:
    """A process that has been killed or suspended takes no more memory, so it must block nobody."""
    own, moment = _own_identity(os.getpid()), int(time.monotonic() / _LIVENESS_SECONDS)
    return [each for each in claims if (each.pid, each.started) == own or _is_active(each.pid, each.started, moment)]


@functools.lru_cache(_REMEMBERED)
def _is_active(pid: int, started: int, moment: int) -> bool:
    """Reading a process's state is slow, so an answer holds for one `moment`."""
    with suppress(psutil.Error):
        return start_of(pid) == started and _process(pid).status() not in _IDLE
    return False


@functools.cache
def _own_identity(pid: int) -> tuple[int, int]:
    return pid, start_of(pid)


_process = functools.lru_cache(_REMEMBERED)(psutil.Process)


@functools.lru_cache(_REMEMBERED)
def _lock_on(path: Path, pid: int) -> BaseFileLock:
    """Each thread has its own turn on it. A forked process needs another object."""
    return FileLock(path, _LOCK_SECONDS, mode=0o600)


def _warn(error: OSError) -> None:
    warn_once(f"this process cannot take turns with others that use the same memory ({error})", "no ledger")
