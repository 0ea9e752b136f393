"""Connects loops to the recorder. One recorder runs at a time: a loop inside another joins the outer one's."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from ..errors import log
from ..findings import Finding
from ..monitor.board import Board
from ..monitor.recorder import Recorder, announce
from . import loaders, no_grad, state
from .exits import recording_sudden_exits
from .loaders import Batch
from .samples import input_shape

__all__ = ["Watch", "log_dir_for", "report", "report_once", "stop_all", "sweep", "tell_supervisor", "watch"]

_open: list[Watch] = []
_NO_BATCH = Batch([], None)
_MOST_NAMED = 20
_enough: set[str] = set()
_unrecorded: list[Finding] = []
"""Findings that were logged while nothing was being recorded. The next record takes them."""


def log_dir_for(save_dir: str | None) -> str:
    return state.settings().log_dir or os.path.join(save_dir or "", "memsafe")


def tell_supervisor(save_dir: str | None) -> None:
    """Where the config wants records, and whether it wants any."""
    if state.SET_VARIABLE in os.environ:
        log_dir = os.path.abspath(log_dir_for(save_dir))
        Board.shared().post("settings", monitor=state.active("monitor")(), log_dir=log_dir)


def report(finding: Finding) -> None:
    """Log a finding, and put it in the open record, or else in the next one."""
    if _open and _open[-1].recorder:
        _open[-1].recorder.report(finding)
    else:
        announce(finding)
        _unrecorded.append(finding)


def report_once(finding: Finding) -> None:
    """`report`, from a loader: once for a sample, whichever worker meets it and in however many epochs."""
    board = Board.shared()
    if finding.code in _enough or not board.first_time(repr(finding.sample or finding.message)):
        return
    if not any(board.first_time(f"{finding.code} {count}") for count in range(_MOST_NAMED)):
        _enough.add(finding.code)
        if board.first_time(finding.code):
            log.warning(f"{_MOST_NAMED} samples have been named for {finding.code}; further ones are not")
        return
    announce(finding.for_command(sys.argv))
    board.post("finding", finding=finding.to_json(), trainer=loaders.trainer_pid(), time=time.time())


class Watch:
    """A watched loop. `watch` returns one, and the callback and the trainer integrations each own one."""

    def __init__(self, source: str) -> None:
        self.recorder: Recorder | None = None
        self.sample: str | int | None = None
        self.check_alive: Callable[[], None] = lambda: None
        """For a loop whose exceptions cannot be seen: ends this watch if that loop has gone."""
        self._source = source
        self._batch = _NO_BATCH
        self._where: Callable[[], tuple[str, int | None]] | None = None
        self._depth = 0
        self._cure_pending = False
        self._while_recording = ExitStack()

    @property
    def findings(self) -> list[Finding]:
        """What has been found so far."""
        return list(self.recorder.findings) if self.recorder else []

    def step(self, phase: str = "train", sample: Any = None, *, shape: Any = None, epoch: int | None = None) -> None:
        """Call as each step begins. Leaks are sought in every phase but `eval`.

        `sample` is a path, an index or a list of them, and `shape` a shape or a tensor. Left out, they come from the
        batch that a `paddle.io.DataLoader` last handed out.
        """
        if self._cure_pending:
            self._cure_pending = False
            no_grad.apply({})
        batch, self._batch = self._batch, _NO_BATCH
        samples = batch.samples if sample is None else _sample_list(sample)
        self.sample = samples[0] if samples else None
        if self.recorder:
            self.recorder.step(str(phase), epoch, samples, batch.shape if shape is None else _shape_of(shape))

    def begin(
        self,
        save_dir: str | None = None,
        roots: Mapping[str, Any] | None = None,
        where: Callable[[], tuple[str, int | None]] | None = None,
    ) -> None:
        """Start watching. Given `where`, which returns the phase and epoch, each batch from a loader is a step."""
        if roots:
            no_grad.apply(roots)
        self._depth += 1
        if self._depth > 1:
            return
        self._cure_pending, self._where = not roots, where
        if not state.active("monitor")():
            self.recorder = None
        elif _open and _open[-1].recorder:
            self.recorder = _open[-1].recorder
        else:
            self.recorder = self.recorder or Recorder(log_dir_for(save_dir), self._source, loaders.worker_pids)
            self.recorder.start()
            self._while_recording.enter_context(recording_sudden_exits(self.recorder))
            while _unrecorded:
                self.recorder.report(_unrecorded.pop(0), quietly=True)
        if self.recorder:
            self.recorder.roots.update(roots or {})
        _open.append(self)
        loaders.listeners.append(self._hear)

    def end(self, error: BaseException | None = None) -> None:
        """Stop watching. An `error` gets its post-mortem."""
        if not self._depth:
            return
        self._depth -= 1
        if self.recorder and error:
            loaders.note_deaths()
            self.recorder.explain(error)
        if self._depth:
            return
        _open.remove(self)
        loaders.listeners.remove(self._hear)
        self._while_recording.close()
        if self.recorder and any(outer.recorder is self.recorder for outer in _open):
            self.recorder.pause()
        elif self.recorder:
            self.recorder.stop(error)
            self.recorder.roots.clear()

    def abandon(self, error: BaseException | None) -> None:
        """End at every depth, where an exception will skip the calls of `end`."""
        self._depth = min(self._depth, 1)
        self.end(error)

    @contextmanager
    def running(self, *args: Any, **kwargs: Any) -> Iterator[Watch]:
        """`begin` and `end` around a block."""
        self.begin(*args, **kwargs)
        try:
            yield self
        except BaseException as error:
            self.end(error)
            raise
        self.end()

    def _hear(self, event: Batch | BaseException) -> None:
        if isinstance(event, Batch):
            self._batch = event
            if self._where:
                phase, epoch = self._where()
                self.step(phase, epoch=epoch)
        elif self.recorder and isinstance(event, StopIteration):
            self.recorder.pause()
        elif self.recorder:
            self.recorder.explain(event)


def sweep() -> None:
    """End the watches whose loops have gone, so that the next one does not join them."""
    for opened in reversed(list(_open)):
        opened.check_alive()


def stop_all(error: BaseException | None = None) -> None:
    """End every watch."""
    sweep()
    for opened in reversed(list(_open)):
        opened.abandon(error)


def _explain_in_open_loop(error: BaseException) -> None:
    if _open and _open[-1].recorder:
        _open[-1].recorder.explain(error)


state.on_reset += [stop_all, _unrecorded.clear]
state.on_uncaught_error.append(_explain_in_open_loop)


def _sample_list(sample: Any) -> list[str | int]:
    sample = sample.tolist() if hasattr(sample, "tolist") else sample
    samples = sample[:16] if isinstance(sample, (list, tuple, range)) else [sample]
    return [item if isinstance(item, int) else str(item) for item in samples]


def _shape_of(value: Any) -> Sequence[int] | None:
    """From a shape, a tensor or a batch."""
    try:
        is_shape = isinstance(value, (tuple, list)) and isinstance(value[0], (int, np.integer))
        return list(map(int, value)) if is_shape else input_shape(value)
    except (TypeError, ValueError, IndexError):
        return None


@contextmanager
def watch(**settings: Any) -> Iterator[Watch]:
    """Record and diagnose a hand-written loop. Keywords are settings, and hold inside the block.

    >>> with watch(log_dir="output/memsafe") as run:
    ...     for batch in loader:
    ...         run.step("train")
    ...         train_on(batch)
    """
    from . import install_framework

    install_framework()
    sweep()
    with state.overridden(settings), Watch("watch").running() as running:
        yield running
