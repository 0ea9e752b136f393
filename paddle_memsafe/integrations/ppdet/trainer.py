"""Reads the `memsafe` block of a `Trainer`'s config, and watches its loops."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

from ...scan import frontends
from ...scan.config import Tagged
from .. import state
from ..patching import Patch
from ..preflight import preflight
from ..unprotected import report_unprotected
from ..watching import Watch, tell_supervisor

__all__ = ["PATCHES", "attach"]

_LOOPS = ("train", "evaluate", "evaluate_slice", "predict", "slice_predict")


def attach(trainer: Any, watch: Watch, keywords: dict[str, Any]) -> None:
    """Have `watch` follow this trainer's loops, under these settings."""
    trainer._memsafe = watch, keywords
    for name in _LOOPS:
        # Set on the object, because the semi-supervised trainers override these methods.
        if hasattr(type(trainer), name) and name not in vars(trainer):
            loop = getattr(trainer, name)
            setattr(trainer, name, functools.wraps(loop)(functools.partial(_watched, name, loop, trainer)))


def _configure(cfg: Any) -> None:
    state.set_config(cfg.get("memsafe"))
    state.announce("PaddleDetection", "paste", "targets", "preflight", "monitor")
    tell_supervisor(cfg.get("save_dir"))


def _report_static_graph(cfg: Any) -> None:
    """Called inside a watched loop, so that the finding is recorded."""
    if state.settings().enable and cfg.get("to_static"):
        report_unprotected("With to_static the model runs as a static graph of stock code. Unprotected: mask pasting.")


def _init(stock: Callable[..., None], trainer: Any, cfg: Any, *args: Any, **kwargs: Any) -> None:
    _configure(cfg)
    stock(trainer, cfg, *args, **kwargs)


def _init_callbacks(stock: Callable[..., None], trainer: Any) -> None:
    """Every kind of trainer calls this as it is built; not all call `Trainer.__init__`."""
    stock(trainer)
    attach(trainer, *vars(trainer).get("_memsafe", (Watch("PaddleDetection"), {})))


def _loop(stock: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Catches a trainer that was built before `enable` was called."""
    if "_memsafe" in vars(trainer):
        return stock(trainer, *args, **kwargs)
    attach(trainer, Watch("PaddleDetection"), {})
    return _watched(stock.__name__, functools.partial(stock, trainer), trainer, *args, **kwargs)


def _watched(name: str, loop: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    import paddle

    watch, keywords = trainer._memsafe
    if not state.protecting:
        return loop(*args, **kwargs)

    def where() -> tuple[str, int | None]:
        mode = trainer.status.get("mode", "train")
        return "predict" if mode == "test" else mode, trainer.status.get("epoch_id")

    with state.overridden(keywords):
        _configure(trainer.cfg)
        with watch.running(trainer.cfg.get("save_dir"), {"model": trainer.model, "trainer": trainer}, where):
            _report_static_graph(trainer.cfg)
            writer = next((c.vdl_writer for c in getattr(trainer, "_callbacks", ()) if hasattr(c, "vdl_writer")), None)
            if watch.recorder and writer and not trainer._local_rank:
                watch.recorder.scalars = functools.partial(_write_scalars, writer)
            if name == "train":
                validates = args[0] if args else kwargs.get("validate")
                preflight(frontends.ppdet, _plain(trainer.cfg), "ppdet", ["train", "eval"] if validates else ["train"])
            # Stock predicts with gradients on, and so holds every activation of a step.
            with paddle.no_grad() if name == "predict" and state.active("paste")() else nullcontext():
                return loop(*args, **kwargs)


def _plain(cfg: Any) -> dict[str, Any]:
    """The live config as the scanner reads it. In it, a data set may already be an object."""
    values = {key: value for key, value in cfg.items() if not isinstance(value, dict) or value}
    for key in ("TrainDataset", "EvalDataset"):
        if not isinstance(dataset := values.get(key, {}), dict):
            arguments = inspect.signature(type(dataset).__init__).parameters.keys() & vars(dataset).keys()
            values[key] = Tagged({name: vars(dataset)[name] for name in sorted(arguments)}, name=type(dataset).__name__)
    return values


def _write_scalars(writer: Any, sizes: Mapping[str, float], step: int) -> None:
    for name, size in sizes.items():
        writer.add_scalar(f"memsafe/{name}_mib", size, step)


_MODULE, _PROTECTS = "ppdet.engine.trainer", "the memsafe block of the config, and the record of the run"
PATCHES = [
    Patch(_MODULE, "Trainer.__init__", "self cfg ...", _init, _PROTECTS),
    Patch(_MODULE, "Trainer._init_callbacks", "self", _init_callbacks, _PROTECTS),
    *(Patch(_MODULE, f"Trainer.{name}", "self ...", _loop, _PROTECTS) for name in ("train", "evaluate", "predict")),
]
