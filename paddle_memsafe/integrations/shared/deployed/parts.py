"""The exact ways to make a call of an exported model in less memory: a few samples at a time, and in bands."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ....guards.bands import BandsDoNotFit
from ....probes.host import HostMemory
from .predictors import Predictor, RunModel

__all__ = ["Parts"]


class Parts:
    """The `Bands` of a `Forward`. Each of the `batch` samples is priced as so many `pixels`."""

    def __init__(
        self, predictor: Predictor, run_model: RunModel, inputs: Sequence[np.ndarray], batch: int, pixels: int
    ) -> None:
        self._predictor, self._run_model, self._inputs = predictor, run_model, inputs
        self._batch, self._pixels = batch, pixels
        self.is_banded = False
        """False if the last try only split the batch."""

    def __call__(self, room: int) -> list[np.ndarray]:
        self._predictor.release()
        self.is_banded = False
        if self._batch == 1 or not self._predictor.outline.keeps_samples_apart:
            return self._in_bands(self._inputs, room)
        parts: list[list[np.ndarray]] = []
        done = held = 0
        while done < self._batch:
            count = min(self._samples_within(room - held), self._batch - done)
            inputs = [each[done : done + max(1, count)] for each in self._inputs]
            parts.append(self._predictor.run(self._run_model, *inputs) if count else self._alone(inputs, room, held))
            done, held = done + max(1, count), held + sum(output.nbytes for output in parts[-1])
            to_join = 2 * held * self._batch // done
            if to_join > room:
                raise BandsDoNotFit(to_join)
        self._predictor.release()
        return [np.concatenate(outputs) for outputs in zip(*parts)]

    def _samples_within(self, room: int) -> int:
        cost = self._predictor.guard.cost
        return max(0, room) // max(1, cost.of(self._pixels)) if cost else 0

    def _alone(self, sample: Sequence[np.ndarray], room: int, held: int) -> list[np.ndarray]:
        self._predictor.release()
        try:
            return self._in_bands(sample, room - held)
        except BandsDoNotFit as error:
            cost = self._predictor.guard.cost
            needs = [size + held for size in (error.needed, cost and cost.of(self._pixels)) if size]
            raise BandsDoNotFit(min(needs, default=None)) from None

    def _in_bands(self, inputs: Sequence[np.ndarray], room: int) -> list[np.ndarray]:
        model = self._predictor.exported
        if model is None:
            raise BandsDoNotFit
        limit = HostMemory().limit()
        free_in_process = limit.free if limit.kind.is_per_process else None
        outputs = self._predictor.run(lambda *arrays: model.run(arrays, room, free_in_process), *inputs)
        self.is_banded = True
        return outputs
