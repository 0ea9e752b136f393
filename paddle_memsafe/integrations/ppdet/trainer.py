"""Reads the `memsafe` block when a `Trainer` is built or starts work."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...errors import warn_once
from .. import state
from ..patching import Patch

__all__ = ["PATCHES"]


def _configure(cfg: Any) -> None:
    settings = state.set_config(cfg.get("memsafe"))
    state.announce("PaddleDetection", "paste")
    if settings.enable and cfg.get("to_static"):
        warn_once("with to_static the model runs as a static graph of stock code. Unprotected: mask pasting.")


def _init(stock: Callable[..., None], trainer: Any, cfg: Any, *args: Any, **kwargs: Any) -> None:
    _configure(cfg)
    stock(trainer, cfg, *args, **kwargs)


def _work(stock: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    _configure(trainer.cfg)
    return stock(trainer, *args, **kwargs)


_MODULE, _PROTECTS = "ppdet.engine.trainer", "the memsafe block of the config, which is ignored"
PATCHES = [
    Patch(_MODULE, "Trainer.__init__", "self cfg ...", _init, _PROTECTS),
    *(Patch(_MODULE, f"Trainer.{name}", "self ...", _work, _PROTECTS) for name in ("train", "evaluate", "predict")),
]
