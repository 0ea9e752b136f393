"""PaddleOCR's `tools/program.py`: its config, and its train and eval loops, which have no callbacks."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

from ...monitor.channel import Channel
from ...monitor.messages import AskedToStop
from ...runtime import Patch, current, is_on, settings
from ...runtime.layers import ConfigBlock
from ...terms import Phase, Series
from ...trainers.ppocr import TRAINER
from ..frameworks.paddle.protocols import DataLoader, Layer
from ..frameworks.paddle.recompute import recompute_in
from ..shared.preflight import preflight
from ..shared.rescue import running_rescue
from . import loading, oversize, rescue
from .run import configure, ocr_run

__all__ = ["PATCHES"]


def _merge_config(stock: Callable[..., Any], config: Any, opts: Any) -> Any:
    """Stock refuses `-o memsafe.KEY=VALUE` unless the file has such a block."""
    if any(key.startswith("memsafe.") for key in opts) and not isinstance(config.get("memsafe"), dict):
        config["memsafe"] = {"enable": False} if config.get("memsafe") is False else {}
    config = stock(config, opts)
    configure(config)
    return config


def _arguments(stock: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(inspect.signature(stock).bind(*args, **kwargs).arguments)


class _EpochCounter:
    """The training loader, counting how often it is started. Stock builds a new one each epoch if `ratio_list` < 1."""

    def __init__(self, loader: DataLoader) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        run = ocr_run()
        run.epoch = (run.epoch or 0) + 1
        return iter(self._loader)


def _build_dataloader(stock: Callable[..., Any], config: Any, mode: str, *args: Any, **kwargs: Any) -> Any:
    is_training = ocr_run().training_config is not None
    if not is_training:
        configure(config)
    loader = stock(config, mode, *args, **kwargs)
    return _EpochCounter(loader) if is_training and mode == "Train" else loader


def _train(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    arguments, run = _arguments(stock, args, kwargs), ocr_run()
    config, roots = arguments["config"], {"model": _unwrapped(arguments["model"])}
    configure(config)
    arguments["train_dataloader"] = _EpochCounter(arguments["train_dataloader"])
    datasets = [getattr(arguments[f"{name}_dataloader"], "dataset", None) for name in ("train", "valid")]
    run.phase, run.training_config = Phase.TRAIN, config
    run.epoch = arguments["pre_best_model_dict"].get("start_epoch", 1) - 1
    try:
        own_config = current().layers.scope({}, ConfigBlock(config.get("memsafe")))
        with own_config, run.loop.running(run.save_dir, roots, run.position) as loop:
            if loop.recorder and arguments.get("log_writer"):
                loop.recorder.scalar_writer = functools.partial(_write_scalars, arguments["log_writer"])
            preflight(TRAINER, dict(config), [Phase.TRAIN, Phase.EVAL], datasets)
            if is_on("recompute"):
                recompute_in(roots["model"])
            with rescue.OcrRescue(stock, arguments, loop).guarding() if settings().enable else nullcontext():
                return stock(**arguments)
    finally:
        run.phase = run.training_config = run.epoch = None


def _eval(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    arguments, run = _arguments(stock, args, kwargs), ocr_run()
    if not settings().enable:
        return stock(**arguments)
    model, post_process = _unwrapped(arguments["model"]), arguments["post_process_class"]
    if oversize.is_detection(post_process, arguments.get("model_type")):
        oversize.guard_model(model, post_process)
        loading.set_limits(arguments["valid_dataloader"])
    current().loops.end_abandoned()
    run.start_tally()
    outer_phase, run.phase = run.phase, Phase.EVAL
    try:
        with run.loop.running(run.save_dir, {"model": model}, run.position):
            metric = stock(**arguments)
    except Exception:
        if isinstance(training := running_rescue(), rescue.OcrRescue):
            training.has_failed_in_evaluation = True
        raise
    finally:
        run.phase = outer_phase
    run.read_loader_messages()
    run.tally.log("ppocr")
    return metric


class _WatchedFiles(list[str]):
    """The files of an inference script, which has neither a loader nor a loop that could be patched."""

    def __iter__(self) -> Iterator[str]:
        run = ocr_run()
        current().loops.end_abandoned()
        run.start_tally()
        run.phase, loop = Phase.PREDICT, run.loop
        # Not a `with`: an exception in the script's loop does not pass through here. The recorder sees it at exit.
        loop.begin(os.path.dirname(run.config["Global"].get("save_res_path") or "") or run.save_dir)
        try:
            for file in super().__iter__():
                loop.step(Phase.PREDICT, file)
                yield file
        except GeneratorExit:  # a `break`, or an exception whose post-mortem is still to come
            loop.end_if_abandoned = loop.end
            raise
        finally:
            run.phase = None
        loop.end()
        run.tally.log("ppocr")


def _image_files(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    files = stock(*args, **kwargs)
    return _WatchedFiles(files) if "Global" in ocr_run().config and settings().enable else files


def _unwrapped(model: Layer) -> Any:
    return getattr(model, "_layers", model) if type(model).__name__ == "DataParallel" else model


def _write_scalars(writer: Any, sizes: Mapping[Series, float], step: int) -> None:
    writer.log_metrics(metrics={f"{name}_mib": size for name, size in sizes.items()}, prefix="memsafe", step=step)


def _term_mp(stock: Callable[..., None], *args: Any) -> None:
    """Stock answers Ctrl-C with SIGKILL to its whole group, which would look like the kernel's doing."""
    Channel.shared().send(AskedToStop())
    current().loops.end_all(KeyboardInterrupt())
    stock(*args)


_TRAIN = "config train_dataloader valid_dataloader device model loss_class optimizer lr_scheduler post_process_class"
PATCHES = [
    Patch(module, target, parameters, wrapper, protects, is_entry_point=True)
    for module in ("tools.program", "paddleocr.tools.program")
    for target, parameters, wrapper, protects in (
        ("merge_config", "config opts", _merge_config, "the memsafe block of the config"),
        ("train", f"{_TRAIN} eval_class pre_best_model_dict logger ...", _train, "PaddleOCR's training loop"),
        ("eval", "model valid_dataloader post_process_class eval_class ...", _eval, "PaddleOCR's evaluation"),
    )
] + [
    *rescue.PATCHES,
    Patch("ppocr.data", "build_dataloader", "config mode ...", _build_dataloader, "epoch numbers in the record"),
    Patch("ppocr.utils.utility", "get_image_file_list", "img_file ...", _image_files, "file names in inference"),
    Patch("ppocr.data", "term_mp", "sig_num frame", _term_mp, "telling Ctrl-C from a kill", optional=True),
]
