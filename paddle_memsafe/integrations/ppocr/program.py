"""PaddleOCR's `tools/program.py`: its config, and its train and eval loops, which have no callbacks."""

from __future__ import annotations

import functools
import inspect
import os
import shlex
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ...diagnose.messages import shortage_of
from ...errors import log
from ...monitor.board import Board
from ...monitor.census import named_roots
from ...scan import frontends
from .. import state
from ..patching import Patch
from ..preflight import preflight
from ..watching import stop_all
from . import loading, oversize
from .job import Tally, job

__all__ = ["PATCHES"]

_RESCUE = "memsafe_rescue"


def _merge_config(stock: Callable[..., Any], config: Any, opts: Any) -> Any:
    """Stock refuses `-o memsafe.KEY=VALUE` unless the file has such a block."""
    if any(key.startswith("memsafe.") for key in opts) and not isinstance(config.get("memsafe"), dict):
        config["memsafe"] = {"enable": False} if config.get("memsafe") is False else {}
    config = stock(config, opts)
    job.configure(config)
    return config


def _arguments(stock: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(inspect.signature(stock).bind(*args, **kwargs).arguments)


class _Epochs:
    """The training loader, counting how often it is started. Stock builds a new one each epoch if `ratio_list` < 1."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        job.epoch = (job.epoch or 0) + 1
        return iter(self._loader)


def _build_dataloader(stock: Callable[..., Any], config: Any, mode: str, *args: Any, **kwargs: Any) -> Any:
    if not job.training:
        job.configure(config)
    loader = stock(config, mode, *args, **kwargs)
    return _Epochs(loader) if job.training and mode == "Train" else loader


def _train(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = _arguments(stock, args, kwargs)
    job.configure(given["config"])
    given["train_dataloader"] = _Epochs(given["train_dataloader"])
    job.training, job.epoch = given, given["pre_best_model_dict"].get("start_epoch", 1) - 1
    try:
        with job.watch.running(job.save_dir, {"model": _unwrapped(given["model"])}, job.where):
            if job.watch.recorder and given.get("log_writer"):
                job.watch.recorder.scalars = functools.partial(_write_scalars, given["log_writer"])
            datasets = [getattr(given[f"{name}_dataloader"], "dataset", None) for name in ("train", "valid")]
            preflight(frontends.ppocr, dict(job.config), "ppocr", ["train", "eval"], datasets)
            return stock(**given)
    finally:
        job.training = job.epoch = None


def _eval(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = _arguments(stock, args, kwargs)
    if not state.settings().enable:
        return stock(**given)
    model = _unwrapped(given["model"])
    if oversize.is_detection(given["post_process_class"], given.get("model_type")):
        oversize.guard_model(model)
        oversize.guard_post_process(given["post_process_class"])
        loading.set_limits(given["valid_dataloader"])
    board = Board.shared()
    board.news()  # what earlier evaluations posted
    job.evaluating, job.tally = True, Tally(board=board)
    try:
        with job.watch.running(job.save_dir, {"model": model}, job.where):
            metric = stock(**given)
    except Exception as error:
        if job.training and shortage_of(error):
            traceback.clear_frames(error.__traceback__)  # frees the failed step's tensors
            _rescue(stock.__globals__["save_model"], job.training)
        raise
    finally:
        job.evaluating = False
    job.tally.say()
    return metric


def _rescue(save_model: Callable[..., None], given: Mapping[str, Any]) -> None:
    """Stock evaluates before it saves, so a failed evaluation would lose the training since the last checkpoint."""
    variables = named_roots({})  # those of the trainer's `train`
    progress: dict[str, Any] = {key: variables[key] for key in ("best_model_dict", "global_step") if key in variables}
    if given.get("ema"):  # the model holds the averaged weights while it is evaluated
        progress.update(ema=given["ema"], train_state=variables.get("_ema_train_state"))
    try:
        # The trainer resumes at the epoch after the saved one, and this one is not finished.
        arguments = given["model"], given["optimizer"], job.save_dir, given["logger"], given["config"]
        save_model(*arguments, prefix=_RESCUE, epoch=(job.epoch or 1) - 1, **progress)
    except Exception as error:
        log.warning(f"the training state could not be saved: {error}")
    else:
        option = shlex.quote(f"Global.checkpoints={os.path.join(job.save_dir or '', _RESCUE)}")
        log.warning(f"evaluation cannot go on, but training was saved. Resume it with -o {option}")


class _Images(list):
    """The files of an inference script, which has neither a loader nor a loop that could be patched."""

    def __iter__(self) -> Iterator[str]:
        job.tally, job.inferring = Tally(), True
        # Not a `with`: an exception in the script's loop does not pass through here. The recorder sees it at exit.
        job.watch.begin(os.path.dirname(job.config["Global"].get("save_res_path") or "") or job.save_dir)
        for file in super().__iter__():
            job.watch.step("predict", file)
            yield file
        job.inferring = False
        job.watch.end()
        job.tally.say()


def _image_files(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    files = stock(*args, **kwargs)
    return _Images(files) if "Global" in job.config and state.settings().enable else files


def _unwrapped(model: Any) -> Any:
    return getattr(model, "_layers", model) if type(model).__name__ == "DataParallel" else model


def _write_scalars(writer: Any, sizes: Mapping[str, float], step: int) -> None:
    writer.log_metrics(metrics={f"{name}_mib": size for name, size in sizes.items()}, prefix="memsafe", step=step)


def _term_mp(stock: Callable[..., None], *args: Any) -> None:
    """Stock answers Ctrl-C with SIGKILL to its whole group, which would look like the kernel's doing."""
    stop_all(KeyboardInterrupt())
    stock(*args)


_TRAIN = "config train_dataloader valid_dataloader device model loss_class optimizer lr_scheduler post_process_class"
PATCHES = [
    Patch(module, target, parameters, wrapper, protects, optional=True)
    for module in ("tools.program", "paddleocr.tools.program")
    for target, parameters, wrapper, protects in (
        ("merge_config", "config opts", _merge_config, "the memsafe block of the config"),
        ("train", f"{_TRAIN} eval_class pre_best_model_dict logger ...", _train, "PaddleOCR's training loop"),
        ("eval", "model valid_dataloader post_process_class eval_class ...", _eval, "PaddleOCR's evaluation"),
    )
] + [
    Patch("ppocr.data", "build_dataloader", "config mode ...", _build_dataloader, "epoch numbers in the record"),
    Patch("ppocr.utils.utility", "get_image_file_list", "img_file ...", _image_files, "file names in inference"),
    Patch("ppocr.data", "term_mp", "sig_num frame", _term_mp, "telling Ctrl-C from a kill", optional=True),
]
