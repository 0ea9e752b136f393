"""Reads the `memsafe` block of a `Runner`'s config, and watches its loops."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ....runtime import Patch, current
from ....runtime.layers import ConfigBlock
from ....runtime.loop import Loop, Position, announce_trainer
from ....terms import Phase

__all__ = ["PATCHES"]

_TRAINER = "MMEngine"


class _RunnerLoop:
    """One for the process, so that training and a test after it share a record."""

    def __init__(self) -> None:
        self.loop = Loop(_TRAINER)


def _run_watched(stock: Callable[..., Any], runner: Any) -> Any:
    runtime = current()
    if not runtime.is_protecting and not runtime.loops.innermost():
        return stock(runner)
    runtime.loops.end_abandoned()
    model = runner.model.module if "Parallel" in type(runner.model).__name__ else runner.model
    with runtime.layers.scope({}, ConfigBlock(runner.cfg.get("memsafe"))):
        if runtime.is_protecting:
            announce_trainer(_TRAINER, ("targets", "monitor"), runner.work_dir)
        position = functools.partial(_position, runner)
        with runtime.state(_RunnerLoop).loop.running(runner.work_dir, {"model": model, "runner": runner}, position):
            return stock(runner)


def _position(runner: Any) -> Position:
    """Epochs count from 1, as in MMEngine's log. It validates after it has counted the epoch."""
    finished = getattr(runner._train_loop, "epoch", 0)  # `runner.epoch` would build that loop, and its data set
    return Position(Phase.TRAIN, finished + 1) if runner.model.training else Position(Phase.EVAL, finished or None)


PATCHES = [
    Patch("mmengine.runner.runner", f"Runner.{name}", "self", _run_watched, "the record of the run")
    for name in ("train", "val", "test")
]
