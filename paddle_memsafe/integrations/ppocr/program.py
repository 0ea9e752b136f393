"""PaddleOCR's `tools/program.py`: its config, and its train and eval loops, which have no callbacks."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from .. import state
from ..patching import Patch
from ..preflight import preflight
from ..watching import Watch, stop_all, tell_supervisor

__all__ = ["PATCHES", "Job", "job"]


@dataclass
class Job:
    """What PaddleOCR is doing in this process."""

    watch: Watch = field(default_factory=lambda: Watch("PaddleOCR"))
    config: Mapping[str, Any] = field(default_factory=dict)
    training: dict[str, Any] | None = None
    """The arguments of `train`, while it runs."""
    evaluating: bool = False
    epoch: int | None = None

    @property
    def save_dir(self) -> str | None:
        save_dir: str | None = self.config.get("Global", {}).get("save_model_dir")
        return save_dir

    def where(self) -> tuple[str, int | None]:
        return "eval" if self.evaluating else "train", self.epoch


job = Job()
state.on_reset.append(job.__init__)  # type: ignore[misc]


def _configure(config: Mapping[str, Any]) -> None:
    job.config = config
    state.set_config(config.get("memsafe"))
    state.announce("PaddleOCR", "monitor")
    tell_supervisor(job.save_dir)


def _merge_config(stock: Callable[..., Any], config: Any, opts: Any) -> Any:
    """Stock refuses `-o memsafe.KEY=VALUE` unless the file has such a block."""
    if any(key.startswith("memsafe.") for key in opts) and not isinstance(config.get("memsafe"), dict):
        config["memsafe"] = {"enable": False} if config.get("memsafe") is False else {}
    config = stock(config, opts)
    _configure(config)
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
        _configure(config)
    loader = stock(config, mode, *args, **kwargs)
    return _Epochs(loader) if job.training and mode == "Train" else loader


def _train(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = _arguments(stock, args, kwargs)
    _configure(given["config"])
    given["train_dataloader"] = _Epochs(given["train_dataloader"])
    job.training, job.epoch = given, given["pre_best_model_dict"].get("start_epoch", 1) - 1
    try:
        with job.watch.running(job.save_dir, {"model": _unwrapped(given["model"])}, job.where):
            if job.watch.recorder and given.get("log_writer"):
                job.watch.recorder.scalars = functools.partial(_write_scalars, given["log_writer"])
            preflight(dict(job.config), "ppocr", ["train", "eval"])
            return stock(**given)
    finally:
        job.training = job.epoch = None


def _eval(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = _arguments(stock, args, kwargs)
    job.evaluating = True
    try:
        with job.watch.running(job.save_dir, {"model": _unwrapped(given["model"])}, job.where):
            return stock(**given)
    finally:
        job.evaluating = False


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
    Patch("ppocr.data", "term_mp", "sig_num frame", _term_mp, "telling Ctrl-C from a kill", optional=True),
]
