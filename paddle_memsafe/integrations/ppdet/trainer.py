"""Reads the `memsafe` block of a `Trainer`'s config, and watches its loops."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

from ...runtime import Patch, current, is_on, report_unprotected, settings
from ...runtime.layers import ConfigBlock
from ...runtime.loop import Loop, Position, announce_trainer
from ...scan.config import Tagged
from ...terms import Phase, Series
from ...trainers.ppdet import TRAINER
from ..frameworks.paddle.recompute import recompute_in
from ..shared.preflight import preflight
from . import rescue
from .oversize import guard_model, log_tally
from .protocols import DetectionTrainer

__all__ = ["PATCHES", "attach"]

_LOOP_METHODS = ("train", "evaluate", "evaluate_slice", "predict", "slice_predict")


class _Attachment(NamedTuple):
    loop: Loop
    keywords: Mapping[str, Any]


class _Attachments:
    """The trainers that are watched. Their methods are restored when the runtime is dropped."""

    def __init__(self) -> None:
        self.by_trainer: weakref.WeakKeyDictionary[Any, _Attachment] = weakref.WeakKeyDictionary()
        current().cleanup.callback(self._detach_all)

    def _detach_all(self) -> None:
        for trainer in list(self.by_trainer):
            for name, method in list(vars(trainer).items()):
                if isinstance(method, functools.partial) and method.func is _run_watched:
                    delattr(trainer, name)


def attach(trainer: DetectionTrainer, loop: Loop, keywords: Mapping[str, Any]) -> None:
    """Have `loop` watch this trainer's loops, with these settings in force inside them."""
    current().state(_Attachments).by_trainer[trainer] = _Attachment(loop, keywords)
    for name in _LOOP_METHODS:
        # Set on the object, because the semi-supervised trainers override these methods.
        if hasattr(type(trainer), name) and name not in vars(trainer):
            method = getattr(trainer, name)
            setattr(trainer, name, functools.wraps(method)(functools.partial(_run_watched, name, method, trainer)))


def _attach_if_new(trainer: DetectionTrainer) -> bool:
    is_new = trainer not in current().state(_Attachments).by_trainer
    if is_new:
        attach(trainer, Loop(TRAINER.name), {})
    return is_new


def _announce(cfg: Any) -> None:
    batch_size = (cfg.get("TrainReader") or {}).get("batch_size")
    config = {"batch_size": batch_size, "workers": cfg.get("worker_num"), "use_amp": cfg.get("amp")}
    announce_trainer(
        TRAINER.name, ("paste", "oversize", "targets", "preflight", "monitor"), cfg.get("save_dir"), config
    )


def _init(stock: Callable[..., None], trainer: DetectionTrainer, cfg: Any, *args: Any, **kwargs: Any) -> None:
    current().layers.set_config(ConfigBlock(cfg.get("memsafe")))
    _announce(cfg)
    stock(trainer, cfg, *args, **kwargs)


def _init_callbacks(stock: Callable[..., None], trainer: DetectionTrainer) -> None:
    """Every kind of trainer calls this as it is built; not all call `Trainer.__init__`."""
    stock(trainer)
    _attach_if_new(trainer)


def _loop_method(stock: Callable[..., Any], trainer: DetectionTrainer, *args: Any, **kwargs: Any) -> Any:
    """Catches a trainer that was built before `enable` was called."""
    if not _attach_if_new(trainer):
        return stock(trainer, *args, **kwargs)
    return _run_watched(stock.__name__, functools.partial(stock, trainer), trainer, *args, **kwargs)


def _run_watched(name: str, method: Callable[..., Any], trainer: DetectionTrainer, /, *args: Any, **kwargs: Any) -> Any:
    import paddle

    attachment = current().state(_Attachments).by_trainer.get(trainer)
    if attachment is None:  # the caller kept this method from before `disable`
        return method(*args, **kwargs)
    cfg, roots = trainer.cfg, {"model": trainer.model, "trainer": trainer}
    with current().layers.scope(attachment.keywords, ConfigBlock(cfg.get("memsafe"))):
        _announce(cfg)
        with attachment.loop.running(cfg.get("save_dir"), roots, functools.partial(_position, trainer)) as loop:
            guard_model(trainer.model)
            _report_static_graph(cfg)
            _connect_visualdl(trainer, loop)
            if name == "train":
                if is_on("recompute"):
                    recompute_in(trainer.model)
                validates = args[0] if args else kwargs.get("validate")
                preflight(TRAINER, _plain(cfg), [Phase.TRAIN, Phase.EVAL] if validates else [Phase.TRAIN])
            with ExitStack() as stack:
                if name == "train" and settings().enable:
                    stack.enter_context(rescue.rescuing(trainer, loop))
                elif name == "predict" and is_on("paste"):  # stock has gradients on, and so holds every activation
                    stack.enter_context(paddle.no_grad())
                result = method(*args, **kwargs)
            log_tally()
            return result


def _position(trainer: DetectionTrainer) -> Position:
    mode = trainer.status.get("mode", Phase.TRAIN)
    return Position(Phase.PREDICT if mode == "test" else mode, trainer.status.get("epoch_id"))


def _report_static_graph(cfg: Any) -> None:
    if settings().enable and cfg.get("to_static"):
        report_unprotected("With to_static the model runs as a static graph of stock code. Unprotected: mask pasting.")


def _connect_visualdl(trainer: DetectionTrainer, loop: Loop) -> None:
    for callback in getattr(trainer, "_callbacks", ()):
        if hasattr(callback, "vdl_writer") and loop.recorder and not trainer._local_rank:
            loop.recorder.scalar_writer = functools.partial(_write_scalars, callback.vdl_writer)


def _plain(cfg: Any) -> dict[str, Any]:
    """The live config as the scanner reads it. In it, a data set may already be an object."""
    values = {key: value for key, value in cfg.items() if not isinstance(value, dict) or value}
    for key in ("TrainDataset", "EvalDataset"):
        if not isinstance(dataset := values.get(key, {}), dict):
            arguments = inspect.signature(type(dataset).__init__).parameters.keys() & vars(dataset).keys()
            values[key] = Tagged({name: vars(dataset)[name] for name in sorted(arguments)}, name=type(dataset).__name__)
    return values


def _write_scalars(writer: Any, sizes: Mapping[Series, float], step: int) -> None:
    for name, size in sizes.items():
        writer.add_scalar(f"memsafe/{name}_mib", size, step)


_MODULE = "ppdet.engine.trainer"
_PROTECTS = "the memsafe block of the config, and the record of the run"
PATCHES = [
    *rescue.PATCHES,
    Patch(_MODULE, "Trainer.__init__", "self cfg ...", _init, _PROTECTS),
    Patch(_MODULE, "Trainer._init_callbacks", "self", _init_callbacks, _PROTECTS),
    *(
        Patch(_MODULE, f"Trainer.{name}", "self ...", _loop_method, _PROTECTS)
        for name in ("train", "evaluate", "predict")
    ),
]
