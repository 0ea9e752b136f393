"""A watched loop: connects the steps of a training or an evaluation to a `Recorder`."""

from __future__ import annotations

import functools
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..findings import Finding
from ..log import warn_once
from ..monitor.channel import Channel
from ..monitor.messages import Origin, SettingsChosen
from ..monitor.recorder import Recorder
from ..records.lines import Setup
from ..settings import Settings
from ..terms import Phase, SampleName
from .batches import Batch, Position, sample_list, shape_of
from .core import current
from .exits import SuddenExits
from .layers import SET_VARIABLE
from .no_grad import apply_no_grad
from .setup import TrainerConfig, setup_of
from .workers import Workers

__all__ = ["Loop", "Position", "announce_trainer"]

_NO_BATCH = Batch()


def announce_trainer(
    trainer: str, keys: tuple[str, ...], save_dir: str | None, config: Mapping[str, object] | None = None
) -> None:
    """Call when a trainer's config has been read. Logs the settings `keys`, and tells `run` where records go.

    `config` holds its values of `batch_size`, `first_bs`, `workers` and `use_amp`, so that no fix offers what is set.
    """
    current().state(TrainerConfig).values = {
        key: str(value) for key, value in (config or {}).items() if value is not None
    }
    settings = current().layers.settings()
    keys += ("recompute",) if settings.recompute else ()
    values = ", ".join(f"{key}={str(getattr(settings, key)).lower()}" for key in keys)
    line = f"active for {trainer}: {values}" if settings.enable else f"enable=false, so {trainer} runs as stock"
    current().reporter.status(line)
    if SET_VARIABLE in os.environ:
        Channel.shared().send(SettingsChosen(settings.is_on("monitor"), os.path.abspath(_log_dir(settings, save_dir))))


def _log_dir(settings: Settings, save_dir: str | None) -> str:
    return settings.log_dir or os.path.join(save_dir or "", "memsafe")


class Loop:
    """`watch` gives the user one of these, and the callback and each trainer's integration own one.

    A loop that begins inside another, in the same thread, writes to the outer one's record. A loop that begins again
    after it has ended continues its own record, if the folder is the same.
    `source` names the owner in the record's header.
    """

    def __init__(self, source: str) -> None:
        self.recorder: Recorder | None = None
        """None while the `monitor` setting is off."""
        self.sample: SampleName | None = None
        """The first sample of the current step."""
        self.thread = 0
        self.group: object = self
        """Shared by the loops that watch the same steps side by side."""
        self.end_if_abandoned: Callable[[], None] = lambda: None
        """An owner that cannot see every exception sets this. It is called before another loop begins."""
        self.before_step: Callable[[], None] = lambda: None
        """Called between two steps, when no update of the weights is under way."""
        self._source = source
        self._runtime = current()
        self._own_recorder: Recorder | None = None
        self._batch = _NO_BATCH
        self._position: Callable[[], Position] | None = None
        self._is_stepped_by_caller = False
        self._batches_are_steps = False
        self._first_guess: Position | None = None
        self._depth = 0
        self._is_no_grad_due = False

    @property
    def findings(self) -> list[Finding]:
        """What has been found so far."""
        return list(self.recorder.journal.findings) if self.recorder else []

    @property
    def is_open(self) -> bool:
        return self._depth > 0

    def step(
        self, phase: str = Phase.TRAIN.value, sample: Any = None, *, shape: Any = None, epoch: int | None = None
    ) -> None:
        """Call as each step begins. Leaks are sought in every phase but `eval`.

        `sample` is a path, an index or a list of them, and `shape` a shape or a tensor. Left out, they come from the
        batch that a data loader last handed out.
        """
        self._is_stepped_by_caller, self._first_guess = True, None
        self._begin_step(phase, epoch, sample, shape)

    def _begin_step(self, phase: str, epoch: int | None, sample: Any = None, shape: Any = None) -> None:
        self.before_step()
        if self._is_no_grad_due:
            self._is_no_grad_due = False
            apply_no_grad({})
        self._tell_frameworks()
        batch, self._batch = self._batch, _NO_BATCH
        samples = batch.samples if sample is None else sample_list(sample)
        self.sample = samples[0] if samples else None
        if self.recorder and self._depth:
            self.recorder.step(str(phase), epoch, samples, batch.shape if shape is None else shape_of(shape))

    def begin(
        self,
        save_dir: str | None = None,
        roots: Mapping[str, Any] | None = None,
        position: Callable[[], Position] | None = None,
        *,
        settings: Settings | None = None,
        group: object = None,
    ) -> None:
        """Start watching. Calls nest, as when a trainer evaluates inside its training loop.

        Records go under `save_dir`, unless `log_dir` is set. `roots` are the named objects, such as the model, from
        which `no_grad` names and a leak's holder are sought. If `position` is given, each batch from a loader begins a
        step. `settings` replace the calling thread's in deciding whether and where to record.
        """
        if roots:
            apply_no_grad(roots)
        self._depth += 1
        if self._depth > 1:
            return
        self._runtime, self.thread, self.group = current(), threading.get_ident(), group or self
        self._position = position
        self._is_no_grad_due = not roots  # the user's variables exist by the first step
        describe = functools.partial(setup_of, self._runtime, settings)
        settings = settings or self._runtime.layers.settings()
        self.recorder = None
        if settings.is_on("monitor"):
            log_dir = _log_dir(settings, save_dir)
            self.recorder = self._outer_recorder(settings) or self._start_own_recorder(log_dir, describe)
            self.recorder.roots.update(roots or {})
        self._runtime.loops.add(self)
        self._tell_frameworks()

    def _tell_frameworks(self) -> None:
        for framework in self._runtime.frameworks.values():
            framework.on_step()

    def end(self, error: BaseException | None = None) -> None:
        """Stop watching. An `error` gets its post-mortem."""
        if not self._depth:
            return
        self._step_first_batch()
        self._depth -= 1
        if error:
            self._runtime.state(Workers).report_deaths()
            self.explain(error)
        if self._depth:
            return
        self._runtime.loops.remove(self)
        self._position = None
        self.end_if_abandoned = lambda: None
        if self.recorder and not self._runtime.loops.writing_to(self.recorder):
            self._runtime.state(SuddenExits).remove(self._runtime.patcher, self.recorder)
            self.recorder.stop(error)
            self._runtime.reporter.unrecorded_since = time.time()
            self.recorder.roots.clear()
        else:
            self.pause()

    def force_end(self, error: BaseException | None) -> None:
        """For where an exception will skip the calls of `end`."""
        self._depth = min(self._depth, 1)
        self.end(error)

    @contextmanager
    def running(self, *args: Any, **kwargs: Any) -> Iterator[Loop]:
        """`begin` and `end` around a block."""
        self.begin(*args, **kwargs)
        try:
            yield self
        except BaseException as error:
            self.end(error)
            raise
        self.end()

    def take_batch(self, batch: Batch, guess: Position | None = None) -> None:
        """A loader has handed out a batch. With a `guess`, each batch is a step unless the caller calls `step`.

        That is known only at the second batch, so the first step is recorded late.
        """
        self._step_first_batch()
        self._batch = batch
        if self._position:
            self._begin_step(*self._position())
        elif guess and not self._is_stepped_by_caller:
            if self._batches_are_steps:
                self._begin_step(*guess)
            else:
                self._first_guess = guess

    def _step_first_batch(self) -> None:
        if guess := self._first_guess:
            self._first_guess, self._batches_are_steps = None, True
            self._begin_step(*guess)

    def pause(self) -> None:
        """A step has ended and no other begins yet, as when a loader is exhausted."""
        if self.recorder:
            self.recorder.pause()

    def explain(self, error: BaseException) -> None:
        """Write the post-mortem of `error`, if it is about memory. The loop stays open."""
        self._step_first_batch()
        if self.recorder:
            self.recorder.explain(error)

    def worker_pids(self) -> list[int]:
        return self._runtime.state(Workers).pids(self.is_fed_by)

    def is_fed_by(self, origin: Origin) -> bool:
        """Whether a loader feeds this loop. One that was started by a thread with no loop may feed any."""
        if origin.pid != os.getpid():
            return False
        return origin.thread == self.thread or not self._runtime.loops.in_thread(origin.thread)

    def _outer_recorder(self, settings: Settings) -> Recorder | None:
        outer = next(reversed(self._runtime.loops.innermost()), None)
        if not outer or not outer.recorder or outer.thread != self.thread or outer.group is self.group:
            return None
        if settings.log_dir not in (None, outer.recorder.log_dir):
            warn_once(
                f"log_dir={settings.log_dir} is not used, since a loop inside another writes to that one's record"
            )
        return outer.recorder

    def _start_own_recorder(self, log_dir: str, describe: Callable[[], Setup]) -> Recorder:
        recorder = self._own_recorder
        if recorder is None or recorder.log_dir != log_dir:
            recorder = self._own_recorder = Recorder(log_dir, self._source, self, describe)
            recorder.reads_messages_from = self._runtime.reporter.unrecorded_since
        recorder.describe = describe
        recorder.start()
        self._runtime.state(SuddenExits).add(self._runtime.patcher, recorder)
        for finding in self._runtime.reporter.take_unrecorded():
            recorder.report(finding, already_logged=True)
        return recorder
