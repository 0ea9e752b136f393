"""When and how a training is saved before it is lost. Each trainer's adapter says what to write."""

from __future__ import annotations

import glob
import itertools
import logging
import os
import re
import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from numbers import Real

from ...log import log
from ...monitor.channel import Channel
from ...monitor.messages import (
    AskedToStop,
    BestModelSaved,
    CheckpointBegun,
    CheckpointSaved,
    TrainingBegun,
    TrainingEnded,
)
from ...monitor.resuming import ResumePoint, resume_point
from ...runtime import current
from ...runtime.loop import Loop
from ...runtime.sigterm import HeldSigterm
from ...shortages import shortage_behind
from .dry_run import SCRATCH_VARIABLE
from .staging import move_files, scratch_in

__all__ = ["SILENT", "Rescue", "is_rescue_in", "running_rescue", "upcoming_resume_point"]

SILENT = logging.Logger("silent", logging.CRITICAL)
"""For a trainer's function that writes a rescue, which has a log line of its own."""
_PREFIX = "memsafe_rescue"
_CHANGES_WEIGHTS = re.compile(r"paddle\.(.*optimizer|amp\.grad_scaler)|ppdet\.optimizer|ppocr\..*ema$|paddleslim.*prun")
"""Modules that, if they fail, may have updated only some of the weights, or of their averages."""


class _Trainings(threading.local):
    def __init__(self) -> None:
        self.begun = 0
        self.running: Rescue | None = None


def running_rescue() -> Rescue | None:
    """That of the training which the calling thread runs."""
    return current().state(_Trainings).running


def _next_training(folder: str) -> str:
    """A name that is the same in every rank and attempt, and differs between the trainings of one script."""
    return f"{current().state(_Trainings).begun} {os.path.abspath(folder)}"


def upcoming_resume_point(folder: str) -> ResumePoint | None:
    """Where `run --restarts` wants the training that is about to begin, and saves in `folder`, to go on from."""
    return resume_point(_next_training(folder))


def is_rescue_in(folder: str, path: str) -> bool:
    """Whether `path` is a rescue of a training that saved in `folder`, and whose best model is therefore there."""
    parent, name = os.path.split(os.path.abspath(path))
    return name.startswith(_PREFIX) and parent == os.path.abspath(folder)


class Rescue(ABC):
    """Saves one training: when memory runs out, on SIGTERM, and when a leak has nearly filled the memory."""

    unit = "epoch"
    """What `finished` counts."""

    def __init__(self, loop: Loop, folder: str) -> None:
        """`folder` is where the trainer keeps its own checkpoints."""
        self._loop = loop
        self._folder = folder
        self._training = _next_training(folder)
        self._rank = int(os.environ.get("PADDLE_TRAINER_ID") or 0)
        self._channel = Channel.shared()
        self._sigterm = HeldSigterm(lambda: self._channel.send(AskedToStop()), self._announce_end)
        self._last_leak_save: tuple[int, int] | None = None
        """What was finished, and the room that was left then."""

    @abstractmethod
    def finished(self) -> int:
        """How many of `unit` are finished. A trainer resumes with the next, so it repeats an unfinished one."""

    @abstractmethod
    def has_unsaved_steps(self, error: BaseException | None) -> bool:
        """`error` is the one that has ended the trainer's loop, or None between two steps."""

    @abstractmethod
    def write(self, path: str, error: BaseException | None) -> None:
        """Write the checkpoint's files, in the trainer's format. `path` is their folder, or their name with no suffix."""

    @abstractmethod
    def resume_command(self, path: str) -> str: ...

    def name_ending(self) -> str:
        """For a trainer that reads from a checkpoint's name how far it had come."""
        return ""

    def refusal(self) -> str | None:
        """Why this trainer cannot be saved at all, if so."""
        return None

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Around the trainer's loop. An exception passes through."""
        trainings = current().state(_Trainings)
        trainings.begun += 1
        trainings.running, self._loop.before_step = self, self._between_steps
        self._channel.send(TrainingBegun(os.getpid()))
        try:
            is_dry_run = SCRATCH_VARIABLE in os.environ  # which has nothing to save
            with nullcontext() if is_dry_run else self._sigterm.holding():
                try:
                    yield
                except Exception as error:
                    self._after_error(error)
                    raise
        finally:
            trainings.running, self._loop.before_step = None, lambda: None
            self._announce_end()

    @contextmanager
    def saving(self, path: str, finished: int) -> Iterator[None]:
        """Around the writing of any checkpoint that can be resumed. Tells `run` from when on it is whole."""
        path = os.path.abspath(path)
        self._channel.send(CheckpointBegun(path))
        yield
        self._channel.send(CheckpointSaved(self._training, path, finished, self.unit))

    def note_best(self, metrics: Mapping[str, object]) -> None:
        """The metrics of the best model so far. Call it before that model's files take their names."""
        numbers = {key: float(value) for key, value in metrics.items() if isinstance(value, Real)}
        self._channel.send(BestModelSaved(self._training, numbers))

    def _announce_end(self) -> None:
        self._channel.send(TrainingEnded(os.getpid()))

    def _between_steps(self) -> None:
        if threading.get_ident() != self._loop.thread:
            return
        if self._sigterm.is_pending:
            self._save_for_sigterm(None)
            self._sigterm.release()
        elif self._loop.recorder and (room := self._loop.recorder.room_near_end) is not None:
            self._save_for_leak(room)

    def _after_error(self, error: Exception) -> None:
        if shortage_behind(error):
            self._loop.explain(error)  # while the failed step's variables still exist
            self._save("memory ran out, but the training was saved as it was before this step", error)
        elif self._sigterm.is_pending:  # the same signal has ended the loader's workers, or another rank
            self._save_for_sigterm(error)

    def _save_for_sigterm(self, error: Exception | None) -> None:
        self._sigterm.is_saving = True
        self._save("SIGTERM came, so the training was saved", error, shared_as="SIGTERM")

    def _save_for_leak(self, room: int) -> None:
        """Again only after more is finished and with half of the room, so that a slow leak does not fill the disk."""
        finished, last = self.finished(), self._last_leak_save
        if (last is None or (finished > last[0] and room < last[1] / 2)) and self.has_unsaved_steps(None):
            self._last_leak_save = finished, room
            self._save("a leak has nearly filled the memory, so the training was saved", None, f"leak {finished}")

    def _save(self, headline: str, error: Exception | None, shared_as: str = "") -> None:
        """Of the ranks that give the same `shared_as`, only the first saves."""
        if not self.has_unsaved_steps(error):
            return
        if reason := self.refusal() or (error and _interrupted_update(error)):
            log.warning(f"the training was not saved, because {reason}")
            return
        if shared_as and not self._channel.is_new(f"rescue {self._training} {shared_as}"):
            return
        if error:
            traceback.clear_frames(error.__traceback__)  # frees the failed step's tensors
        path = self._unused_path()
        try:
            with self.saving(path, self.finished()):
                self._write_whole(path, error)
        except Exception as failure:
            log.warning(f"the training state could not be saved: {failure}")
        else:
            advice = "To resume it" if shared_as else "With the cause mended, resume it"
            log.warning(f"{headline}. {advice}: {self.resume_command(path)}")

    def _unused_path(self) -> str:
        """An earlier rescue may be what this run resumed from, so it stays."""
        stem = os.path.join(self._folder, f"{_PREFIX}_rank{self._rank}" if self._rank else _PREFIX)
        stems = (f"{stem}_{number}" if number > 1 else stem for number in itertools.count(1))
        paths = (numbered + self.name_ending() for numbered in stems)
        return next(path for path in paths if not os.path.lexists(path) and not glob.glob(f"{glob.escape(path)}.*"))

    def _write_whole(self, path: str, error: Exception | None) -> None:
        with scratch_in(self._folder, SILENT) as scratch:
            self.write(os.path.join(scratch, os.path.basename(path)), error)
            move_files(scratch, self._folder)


def _interrupted_update(error: Exception) -> str | None:
    for frame, _ in traceback.walk_tb(error.__traceback__):
        is_scaling_the_loss = frame.f_code.co_name == "scale"
        is_update = _CHANGES_WEIGHTS.match(frame.f_globals.get("__name__", "")) and not is_scaling_the_loss
        if is_update or frame.f_code.co_name == "set_state_dict":
            return "it failed in the middle of an update of the weights"
    return None
