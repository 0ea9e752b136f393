"""`run --restarts`: follows each attempt's messages, and decides whether and from where the script starts again."""

from __future__ import annotations

import os
import signal
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from ..log import log
from ..monitor import messages
from ..monitor.channel import Channel
from ..monitor.resuming import ResumePoint, resume_environment
from ..records.lines import ATTEMPT_VARIABLE
from ..sizes import counted
from ..terms import Term

__all__ = ["Attempt", "Restarts"]

_SIGKILL = 9
_CRASHES = {
    getattr(signal, name) for name in ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGFPE", "SIGILL") if hasattr(signal, name)
}
_SECONDS_TO_SPREAD = 60  # a training that outlives a thread's lack of memory by this long has not ended of it


def _passed_on(*numbers: int) -> set[int]:
    """The statuses by which a shell or a script passes on that one of these signals ended its child."""
    return {status for number in numbers for status in (128 + number, 256 - number)}


class Cause(Term):
    MEMORY = "ran out of memory"
    KILL = "was killed"
    OTHER = "ended for another reason"


class Attempt:
    """One start of the script. The first failure counts, since one rank's failure makes the others fail too."""

    def __init__(self, pid: int, channel: Channel) -> None:
        self.checkpoint_news: list[messages.CheckpointMessage] = []
        self._pid = pid
        self._channel = Channel(channel.folder)
        self._first_cause: Cause | None = None
        self._was_stopped = False
        self._shortage_time: float | None = None
        """When a thread last ran out of memory. The main thread then fails with another error, or goes on."""
        self._failed_ranks: Sequence[int] = ()
        """Their exit statuses. What the other ranks say afterwards is the launcher's doing."""
        self._has_trained = {pid}
        self._in_training: set[int] = set()

    def tick(self) -> None:
        for message in self._channel.receive():
            self._follow(message)
            if not self._failed_ranks:
                self._note_failure(message)

    def cause(self, status: int, killed_by: int, asked_to_stop: bool) -> Cause:
        """Why it ended. A process that ended without a word may have crashed, so only a status shows a kill."""
        self.tick()
        if not status or asked_to_stop or self._was_stopped:
            return Cause.OTHER
        if self._failed_ranks:
            signals = {-code for code in self._failed_ranks}
            if signals & (_CRASHES - {signal.SIGABRT}):  # a rank aborts when another has gone
                return Cause.OTHER
            return Cause.KILL if _SIGKILL in signals else self._first_cause or Cause.OTHER
        has_lost_a_child = bool(self._in_training - {self._pid})
        if killed_by == _SIGKILL or (has_lost_a_child and status in _passed_on(_SIGKILL)):
            return self._first_cause or Cause.KILL
        if killed_by or status in _passed_on(*_CRASHES):
            return Cause.OTHER
        return self._first_cause or (Cause.MEMORY if self._has_just_run_short() else Cause.OTHER)

    def survivors(self) -> list[int]:
        """The processes that still train, as when only their launcher was killed."""
        return sorted(filter(_is_running, self._in_training - {self._pid}))

    def _follow(self, message: messages.Message) -> None:
        if isinstance(message, (messages.CheckpointBegun, messages.CheckpointSaved, messages.BestModelSaved)):
            self.checkpoint_news.append(message)
        elif isinstance(message, messages.TrainingBegun):
            self._has_trained.add(message.pid)
            self._in_training.add(message.pid)
        elif isinstance(message, (messages.TrainingEnded, messages.RecordEnded)):
            self._in_training.discard(message.pid)

    def _note_failure(self, message: messages.Message) -> None:
        if isinstance(message, messages.RanksFailed):
            self._failed_ranks = message.statuses
        elif isinstance(message, messages.AskedToStop):
            self._was_stopped = True
        elif isinstance(message, messages.WorkerDied) and message.signal == _SIGKILL:
            self._first_cause = self._first_cause or Cause.KILL
        elif isinstance(message, messages.UncaughtShortage) and message.pid in self._has_trained:
            self._shortage_time = time.monotonic()
        elif isinstance(message, messages.UncaughtError) and message.pid in self._has_trained:
            is_memory = message.is_shortage or self._has_just_run_short()
            self._first_cause = self._first_cause or (Cause.MEMORY if is_memory else Cause.OTHER)

    def _has_just_run_short(self) -> bool:
        return self._shortage_time is not None and time.monotonic() - self._shortage_time < _SECONDS_TO_SPREAD


class Restarts:
    """Knows only the checkpoints that this run's own processes have said were whole. No folder is searched."""

    def __init__(self, allowed: int) -> None:
        self._allowed = allowed
        self._done = 0
        self._run_id = uuid.uuid4().hex
        self._whole: dict[str, messages.CheckpointSaved] = {}
        """By path. The newest comes last."""
        self._best: dict[str, messages.BestModelSaved] = {}
        self._points: dict[str, ResumePoint] = {}
        """By training, what the current attempt resumed from."""

    def environment(self) -> dict[str, str]:
        """For the next attempt."""
        if not self._allowed:
            return {}
        return {ATTEMPT_VARIABLE: f"{self._run_id}:{self._done + 1}", **resume_environment(self._points)}

    def should_follow(self, attempt: Attempt, cause: Cause) -> bool:
        """Whether to start another attempt after this one. Logs the reason."""
        if not self._allowed or cause is Cause.OTHER:
            return False
        points = self._newest_points(attempt)
        if reason := self._reason_to_stop(attempt, points):
            log.warning(f"the training {cause}, and is not restarted: {reason}")
            return False
        self._done, self._points = self._done + 1, points
        point = list(points.values())[-1]
        log.warning(
            f"the training {cause}. Restart {self._done} of {self._allowed} resumes from {point.path}, "
            f"after {counted(point.finished, f'finished {self._whole[point.path].unit}')}"
        )
        return True

    def _newest_points(self, attempt: Attempt) -> dict[str, ResumePoint]:
        for message in attempt.checkpoint_news:
            if isinstance(message, messages.BestModelSaved):
                self._best[message.training] = message
                continue
            self._whole.pop(message.path, None)
            if isinstance(message, messages.CheckpointSaved):
                self._whole[message.path] = message
        points = {}
        for saved in self._whole.values():
            if os.path.isfile(f"{saved.path}.pdparams") or any(Path(saved.path).glob("*.pdparams")):
                best = self._best.get(saved.training)
                points[saved.training] = ResumePoint(saved.path, saved.finished, best.metrics if best else {})
        return points

    def _reason_to_stop(self, attempt: Attempt, points: dict[str, ResumePoint]) -> str | None:
        if survivors := attempt.survivors():
            return f"process {', '.join(map(str, survivors))} of it is still running."
        if not points:
            return "this run has no whole checkpoint that its trainer can be resumed from."
        has_advanced = any(
            name in points and points[name].finished > old.finished for name, old in self._points.items()
        )
        if self._done and not has_advanced:
            unit = self._whole[list(points.values())[-1].path].unit
            shorter = ", or make the epochs shorter" if unit == "epoch" else ""
            return (
                f"the last restart made no progress. A trainer resumes at the start of an {unit}, and no further {unit} "
                f"was finished and saved. Mend the cause{shorter}."
            )
        if self._done == self._allowed:
            return f"--restarts {self._allowed} is used up. The newest checkpoint is {list(points.values())[-1].path}"
        return None


def _is_running(pid: int) -> bool:
    with suppress(psutil.Error):
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return False
