"""What PaddleSeg is doing: its config, which belongs to the process, and its loops, which belong to a thread."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ...runtime import Patch, current
from ...runtime.layers import ConfigBlock
from ...runtime.loop import Loop, Position, announce_trainer
from ...terms import Phase
from ...trainers.paddleseg import TRAINER
from ..shared.tally import Tally
from ..shared.trainer_loops import loop_for

__all__ = ["PATCHES", "SegRun", "arguments_of", "last_config", "seg_run", "watching"]

_GUARD_KEYS = ("oversize", "preflight", "monitor")


class _Process:
    def __init__(self) -> None:
        self.config: dict[str, Any] = {}


class SegRun(threading.local):
    """Each thread sees its own attributes."""

    def __init__(self) -> None:
        self.phase: Phase | None = None
        """Of the innermost loop that is running."""
        self.iterations = 0
        """Those that have updated the weights."""
        self.iterations_per_epoch = 0
        """0 outside a training."""
        self.tally = Tally()

    def position(self) -> Position:
        """The epoch is that of PaddleSeg's log. A validation belongs to the iteration before it."""
        before = self.iterations - (self.phase is Phase.EVAL)
        epoch = before // self.iterations_per_epoch + 1 if self.iterations_per_epoch else None
        return Position(self.phase or Phase.TRAIN, epoch)


def seg_run() -> SegRun:
    return current().state(SegRun)


def last_config() -> dict[str, Any]:
    """The last config that PaddleSeg has read. Empty in a script that builds its model and data sets itself."""
    return current().state(_Process).config


def arguments_of(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call by name, with the defaults."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


@contextmanager
def watching(
    phase: Phase, model: object, save_dir: str | None, keys_for_fixes: Mapping[str, object] | None = None
) -> Iterator[Loop]:
    """Around one of PaddleSeg's loops, which nest. `keys_for_fixes` are as in `announce_trainer`."""
    run, loop = seg_run(), loop_for(TRAINER)
    outer_phase = run.phase
    if outer_phase is None:
        current().loops.end_abandoned()
        announce_trainer(TRAINER.name, _GUARD_KEYS, save_dir, keys_for_fixes)
    run.phase = phase
    try:
        with loop.running(save_dir, {"model": model}, run.position):
            yield loop
    finally:
        run.phase = outer_phase


def _read_config(stock: Callable[..., None], config: Any, /, *args: Any, **kwargs: Any) -> None:
    stock(config, *args, **kwargs)
    current().state(_Process).config = config.dic
    current().layers.set_config(ConfigBlock(config.dic.get("memsafe")))


PATCHES = [
    Patch("paddleseg.cvlibs.config", "Config.__init__", "self path ...", _read_config, "the config's memsafe block")
]
