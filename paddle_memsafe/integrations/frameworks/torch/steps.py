"""Makes steps of a loader's batches in a script that has no trainer to say what it is doing."""

from __future__ import annotations

import sys
import threading
from collections import Counter

from ....runtime import current, is_on
from ....runtime.loop import Loop, Position
from ....terms import Phase

__all__ = ["Passes"]

_NAMED_DATASETS = 8  # a script that keeps making new ones would otherwise get a phase for each


class Passes:
    """Follows the passes over each data set. Get it with `Runtime.state`."""

    def __init__(self) -> None:
        self._phases: dict[tuple[type, int], str] = {}
        self._finished: Counter[str] = Counter()
        self._loop: Loop | None = None
        self.position = Position(Phase.TRAIN, 0)
        """Of the batch that was last handed out."""

    def note_batch(self, dataset: object) -> None:
        """A batch that is drawn under `no_grad` is evaluated. Else the first data set is taken to be the training set."""
        phase = self._phase_of(dataset)
        self.position = Position(phase, self._finished[Phase.TRAIN])

    def note_end(self, dataset: object) -> None:
        self._finished[self._phase_of(dataset)] += 1

    def open_loop_if_none(self) -> None:
        """Under `run` or `enable`, record the main thread until the script ends, or opens a loop of its own."""
        runtime = current()
        if runtime.loops.innermost():
            return
        is_main = threading.current_thread() is threading.main_thread() and not runtime.loader_owner.get()
        if is_main and runtime.is_protecting and is_on("monitor"):
            loop = self._loop = self._loop or Loop("PyTorch")
            loop.begin(position=lambda: self.position)
            loop.end_if_abandoned = loop.end

    def _phase_of(self, dataset: object) -> str:
        if not sys.modules["torch"].is_grad_enabled():
            return Phase.EVAL
        key = type(dataset), len(dataset) if hasattr(dataset, "__len__") else 0  # the same if it is built anew
        if key not in self._phases and len(self._phases) < _NAMED_DATASETS:
            self._phases[key] = f"loader-{len(self._phases) + 1}" if self._phases else Phase.TRAIN
        return self._phases.get(key, Phase.TRAIN)
