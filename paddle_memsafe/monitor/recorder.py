"""The one recorder behind the callback, `watch` and the trainer integrations."""

from __future__ import annotations

import atexit
import functools
import math
import os
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import psutil

from ..diagnose.causes import Evidence, explain_shortage
from ..diagnose.deaths import worker_killed
from ..diagnose.messages import first_sighting, shortage_behind
from ..diagnose.trends import PLACES, Growth, LeakDetector, SpikeDetector, leak_finding, spike_finding
from ..errors import log, warn_once
from ..findings import Finding
from ..probes.nvml import Card
from ..records import Line, RecordWriter
from .board import Board
from .census import Census, graph_holders, grown, named_roots, take_census
from .command import run_command
from .gauges import Gauges
from .meter import StepMeter

__all__ = ["Recorder", "announce", "finding_for_note"]

_POLL_SECONDS, _QUICK_SECONDS = 0.1, 0.06
_POLLS_PER_WORKER_READ = 3
_POLLS_PER_HOST_READ = 7 * _POLLS_PER_WORKER_READ  # a multiple, since quick steps skip the polls in between
_LAPS_AT_ONCE = 10
_CENSUS_GAP = 5  # steps between the two counts that show which holder grows
_MOST_SAMPLES, _MOST_SPIKES = 16, 20


def announce(finding: Finding) -> None:
    log.log({"error": 40, "warning": 30}.get(finding.severity, 20), "%s", finding)


def finding_for_note(note: Mapping[str, Any], gauges: Gauges, board: Board) -> Finding | None:
    """What a loader's note on the board amounts to."""
    if note["type"] == "spike":
        return spike_finding("loader", note["bytes"], note["sample"], "while this sample was loaded")
    if note["type"] == "death":
        pid = note["pid"]
        sample = next(iter(board.in_hand(pid)), None)
        return worker_killed(pid, note["signal"], sample, list(gauges.worker_sizes.get(pid, ())), gauges.oom_kills())
    return None


def _harmless(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def guarded(*args: Any, **kwargs: Any) -> None:
        try:
            method(*args, **kwargs)
        except Exception as error:
            warn_once(f"watching failed ({type(error).__name__}: {error}); the run goes on", key="watching")

    return guarded


class Recorder:
    """Writes a line as each step begins, samples memory inside steps from a thread, and reports what it finds.

    No method raises. After `stop`, `start` continues the same file.
    """

    def __init__(
        self, log_dir: str, source: str, workers: Callable[[], Collection[int]] = tuple, gauges: Gauges | None = None
    ) -> None:
        self.log_dir = log_dir
        self.findings: list[Finding] = []
        self.roots: dict[str, Any] = {}
        """Named objects from which a leak's holder is sought, before the calling code's variables."""
        self.scalars: Callable[[Mapping[str, float], int], None] | None = None
        """Gets memory in MiB and the step number, about once a second."""
        self.writer: RecordWriter | None = None
        self._source, self._worker_pids, self._given_gauges = source, workers, gauges
        self._thread: threading.Thread | None = None
        self._running = threading.Lock()  # held until `stop`; waiting on a bare lock is cheaper than on an Event
        self._lock = threading.RLock()
        self._step: dict[str, Any] = {}
        self._counts: dict[str, int] = {}
        self._steps = 0
        self._laps: list[tuple[Line, dict[str, int], Line, dict[str, int]]] = []
        """Not yet judged: the step that ended, its peaks above the floor, the step that began, and the floor."""
        self._leaks: dict[str, LeakDetector] = defaultdict(LeakDetector)
        self._spikes: dict[str, SpikeDetector] = defaultdict(SpikeDetector)
        self._suspects: list[tuple[Growth, int, Census]] = []
        self._step_seconds = self._stepped_at = self._judged_at = self._scalars_sent = 0.0

    @_harmless
    def start(self) -> None:
        if self._thread:
            return
        if self.writer:
            self.write_resume()
        else:
            self._open()
        self._running = threading.Lock()
        self._running.acquire()
        self._thread = threading.Thread(target=self._sample, name="memsafe", daemon=True)
        atexit.register(self._at_exit)
        self._thread.start()

    @_harmless
    def step(
        self, phase: str, epoch: int | None = None, samples: Sequence[Any] = (), shape: Sequence[int] | None = None
    ) -> None:
        """A step begins, and the one before it ends."""
        if not self.writer:
            return
        sizes, excess = self._meter.lap()
        now = self._stepped_at = time.monotonic()
        ended, number = self._step, self._counts.get(phase, 0)
        self._step = {
            "phase": phase,
            "step": number,
            "epoch": epoch,
            "shape": shape,
            "samples": samples[:_MOST_SAMPLES],
        }
        self._counts[phase] = number + 1
        self.writer.add_step(self._step, sizes)
        self._laps.append((ended, excess, self._step, self._meter.floor))
        if len(self._laps) >= _LAPS_AT_ONCE or now - self._judged_at > 1:
            self._judge_laps(now)

    @_harmless
    def pause(self) -> None:
        """A step ends, and no other begins yet."""
        if self.writer and self._step:
            sizes, excess = self._meter.lap()
            self.writer.add("pause", **sizes)
            self._laps.append((self._step, excess, {}, sizes))
            self._step = {}
            self._judge_laps(time.monotonic())

    @_harmless
    def report(self, finding: Finding, quietly: bool = False) -> None:
        """Record a finding and log it."""
        if finding.code == "spike" and sum(known.code == "spike" for known in self.findings) >= _MOST_SPIKES:
            return
        finding = finding.for_command(sys.argv)
        self.findings.append(finding)
        if self.writer:
            self.writer.add("finding", **finding.to_json())
        if not quietly:
            announce(finding)

    @_harmless
    def explain(self, error: BaseException) -> None:
        """Write the post-mortem, if `error` is about memory or a dead worker."""
        if not self.writer or not first_sighting(error):
            return
        self._read_notes()
        shortage = shortage_behind(error)
        if not shortage:
            return
        self.gauges.read_surroundings()
        if shortage.free is None:
            shortage = replace(shortage, free=self.gauges.free(shortage.device))
        step, on_gpu = self._step, shortage.device == "gpu"
        leaks = (f for f in self.findings if f.code == "leak" and (f.details["place"] == "GPU") == on_gpu)
        evidence = Evidence(
            shortage,
            frames="".join(traceback.format_exception(type(error), error, error.__traceback__)),
            phase=step.get("phase"),
            steps_done=step.get("step"),
            sample=next(iter(step.get("samples", ())), None),
            shape=step.get("shape"),
            leak=next(leaks, None),
            own=self._meter.read().get("gpu_reserved"),
            others=self.gauges.latest.get("card_others"),
            live=True,
            command=run_command(),
        )
        self.report(explain_shortage(evidence))

    @_harmless
    def stop(self, error: BaseException | None = None) -> None:
        thread, self._thread = self._thread, None
        if not thread or not self.writer or os.getpid() != self._pid:  # a forked worker has a copy of this object
            return
        atexit.unregister(self._at_exit)
        self._running.release()
        if thread.is_alive():
            thread.join(5)
        if error:
            self.explain(error)
        self._read_notes()
        self.pause()
        while self._suspects:
            self._name_holder()
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.write_end("finished")
        else:
            state = "stopped" if isinstance(error, KeyboardInterrupt) else "failed"
            self.write_end(state, error=f"{type(error).__name__}: {str(error).strip()[:500]}")
        self.writer.close()

    @_harmless
    def write_end(self, state: str, **values: Any) -> None:
        """Only the `end` line, with none of the waiting that `stop` does."""
        if self.writer and os.getpid() == self._pid:
            self.writer.add_end(state, **values)
            self._board.post("end", pid=self._pid, state=state)  # in case the record cannot be written

    @_harmless
    def write_resume(self) -> None:
        """Reopen the record after `write_end`."""
        if self.writer and os.getpid() == self._pid:
            self.writer.add("resume")
            self._board.post("record", pid=self._pid, path=str(self.writer.path))

    def _open(self) -> None:
        self._pid = os.getpid()
        self.gauges = self._given_gauges or Gauges()
        self._meter = StepMeter(self.gauges)
        gpu = self._meter.allocator.gpu if self._meter.allocator else None
        if gpu is not None and not self.gauges.card:
            self.gauges.card = self.gauges.ask("NVML", lambda: Card.find(gpu), None)
        self._board = Board.shared()
        self._notes_from = time.time()
        self.writer = RecordWriter.create(self.log_dir, self._source, psutil.Process(), time.time())
        self._board.post("record", pid=self._pid, path=str(self.writer.path))
        if self.writer.working:
            log.info(f"recording to {self.writer.path.parent}")

    def _at_exit(self) -> None:
        self.stop(getattr(sys, "last_value", None))

    @_harmless
    def _sample(self) -> None:
        assert self.writer
        polls = 0
        while True:
            # Among quick steps their edges are readings enough, so this thread wakes only for the other probes.
            quick = 0 < self._step_seconds < _QUICK_SECONDS and time.monotonic() - self._stepped_at < _QUICK_SECONDS
            values = self._meter.floor if quick else self._meter.poll()
            if polls % _POLLS_PER_HOST_READ == 0:
                self.gauges.read_surroundings()
                self._read_notes()
            if polls % _POLLS_PER_WORKER_READ == 0:
                self.gauges.read_workers(self._worker_pids())
                if line := self.gauges.tick(values):
                    self.writer.add("tick", **line)
            rest = _POLLS_PER_WORKER_READ - polls % _POLLS_PER_WORKER_READ if quick else 1
            polls += rest
            if self._running.acquire(timeout=rest * _POLL_SECONDS):
                return

    def _read_notes(self) -> None:
        with self._lock:
            for note in self._board.news():
                if note.get("trainer") == self._pid and note["time"] >= self._notes_from:
                    if note["type"] == "finding":  # the loader has logged it
                        self.report(Finding.from_json(note["finding"]), quietly=True)
                    elif finding := finding_for_note(note, self.gauges, self._board):
                        self.report(finding)

    def _judge_laps(self, now: float) -> None:
        """Look for spikes and leaks. Ten steps at once cost little more than one, since caches are cold either way."""
        laps, self._laps = self._laps, []
        if all(ended and begun and ended["phase"] == begun["phase"] for ended, _, begun, _ in laps):
            seconds = (now - self._judged_at) / len(laps)
            self._step_seconds += (seconds - self._step_seconds) * (0.2 if self._step_seconds else 1)
        workers = self.gauges.latest.get("workers", 0)
        for ended, excess, begun, floor in laps:
            if ended and (key := self._spikes[ended["phase"]].add(excess, math.prod(ended["shape"] or ()))):
                when = f"in {ended['phase']} step {ended['step']}"
                self.report(spike_finding(PLACES[key], excess[key], next(iter(ended["samples"]), None), when))
            self._steps += bool(begun)
            if begun and begun["phase"] != "eval":  # a metric keeps its results until the evaluation ends
                growth = self._leaks[begun["phase"]].add({**floor, "workers": workers}, math.prod(begun["shape"] or ()))
                if growth:
                    self._suspects.append((growth, sum(self._counts.values()), self._census(growth)))
        if self._suspects and self._steps >= self._suspects[0][1] + max(_CENSUS_GAP, self._suspects[0][0].steps // 32):
            self._name_holder()
        if self.scalars and now - self._scalars_sent >= 1:
            self._scalars_sent = now
            known = {**self.gauges.latest, **self._meter.floor}
            sizes = {key: size / 2**20 for key, size in known.items() if type(size) is int}
            self.gauges.ask("VisualDL", functools.partial(self.scalars, sizes, self._steps), None)
        self._judged_at = time.monotonic()

    def _census(self, growth: Growth) -> Census:
        if growth.series == "workers":
            return {}
        census: Census = self.gauges.ask("tensor census", lambda: take_census(named_roots(self.roots)), {})
        return census

    def _name_holder(self) -> None:
        growth, since, before = self._suspects.pop(0)
        after = self._census(growth)
        holder = grown(before, after, growth.per_step * max(1, self._steps - since))
        free = self.gauges.free(growth.series)
        if free is not None and growth.series == "gpu":  # what Paddle has cached is free to this process
            free += self._meter.floor["gpu_reserved"] - self._meter.floor["gpu"]
        self.report(leak_finding(growth, free, self._step_seconds, holder, graph_holders(before, after)))
