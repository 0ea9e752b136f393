"""Runs the trainer's own loop on batches that the dry run chooses, and measures each step."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np

from ....diagnose.measurements import Measurements, Stage
from ....errors import MemSafeError
from ....guards.arguments import leaves, with_leaves
from ....log import log
from ....sizes import format_bytes
from ...frameworks.paddle.polling import Peak
from ...frameworks.paddle.protocols import Layer, Optimizer
from . import save
from .peaks import Device

__all__ = ["Steps", "as_tensors", "bytes_in"]

_Result = TypeVar("_Result")
_OPTIMIZER_STATE = ("_accumulators", "_already_create_accumulat")  # how its attributes' names start, in every release


def as_tensors(batch: Any) -> Any:
    """What a loader would hand out for this collated batch."""
    import paddle

    def is_numeric(value: Any) -> bool:
        return isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biuf"

    batch = list(batch) if isinstance(batch, tuple) else batch  # a loader does so, and some models rely on it
    return with_leaves(batch, [paddle.to_tensor(value) if is_numeric(value) else value for value in leaves(batch)])


def bytes_in(batch: Any) -> int:
    return sum(value.nbytes for value in leaves(batch) if isinstance(value, np.ndarray))


class _NoMoreBatches(BaseException):
    """Leaves the trainer's loop before the end of its epoch, where it would evaluate and save. It holds a result."""


class Steps:
    """Stands in for the training loader. The trainer's own loop takes each batch, and so runs its real step on it."""

    def __init__(
        self, found: Measurements, model: Layer, optimizer: Optimizer, train: Callable[[Steps], object]
    ) -> None:
        """`train` starts the trainer's loop over this object. It is called once for each `run`."""
        self.dataset = SimpleNamespace(need_reset=False, set_epoch=lambda epoch: None)
        self.batch_size = 0
        """That of the step that is running."""
        self.seconds = 0.0
        """The time of the last step that was measured."""
        self.found = found
        self.model = model
        self.device = Device()
        self._optimizer = optimizer
        self._train = train
        self._batches: Generator[Any, None, Any] | None = None

    def __len__(self) -> int:
        return 1_000_000

    def __iter__(self) -> Iterator[Any]:
        assert self._batches
        raise _NoMoreBatches((yield from self._batches))

    def run(self, batches: Generator[Any, None, _Result]) -> _Result:
        """Train on each batch, and give what the generator returns. A step's error passes through."""
        self._batches = batches
        try:
            self._train(self)
        except _NoMoreBatches as end:
            result: _Result = end.args[0]
            return result
        finally:
            batches.close()
        raise MemSafeError("the trainer ran no training step. Has the run that it resumes already finished?")

    def step(self, batch: Any, size: int) -> Generator[Any, None, int]:
        """Hands out one batch, and returns the peak of the step that follows."""
        self.batch_size = size
        with self.measuring() as peak:
            yield as_tensors(batch)
        return peak.bytes

    def begin(self, stage: Stage, activity: str) -> None:
        """Say what comes next, and save what is known, in case the process does not survive it."""
        self.found.stage, self.found.activity = stage, activity
        save(self.found)
        log.info(f"dry-run: {activity}")

    @contextmanager
    def measuring(self) -> Iterator[Peak]:
        start = time.monotonic()
        with self.device.measuring() as peak:
            yield peak
        self.seconds = time.monotonic() - start
        log.info(f"dry-run:   {format_bytes(peak.bytes)}, in {self.seconds:.1f} s")

    def start_afresh(self) -> None:
        """Free the gradients, the optimizer's state and the allocator's cache, as before a training's first step.

        That step makes them in the gaps between its activations. They stay there, and keep those chunks from being freed.
        """
        for parameter in self.model.parameters():
            parameter.clear_gradient(False)
        for name, state in vars(self._optimizer).items():
            if name.startswith(_OPTIMIZER_STATE):
                state.clear()
        gc.collect()
        self.device.allocator.release_cache()
