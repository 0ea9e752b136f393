"""Watches PaddleSeg's `train`, which counts iterations and has no callbacks."""

from __future__ import annotations

import inspect
import os
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from ...runtime import Patch, current, is_on, report_unprotected, when_on
from ...runtime.layers import ConfigBlock
from ...runtime.rewiring import global_of, temporary_attr
from ...terms import Phase
from ...trainers.paddleseg import TRAINER
from ...trainers.paddleseg.programs import noted_config
from ..frameworks.paddle.recompute import recompute_in
from ..shared.preflight import preflight
from ..shared.rescue import running_rescue, upcoming_resume_point
from .rescue import SegRescue
from .run import arguments_of, last_config, seg_run, watching

__all__ = ["PATCHES"]


def _train(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    import paddle

    call, arguments = inspect.signature(stock).bind(*args, **kwargs), arguments_of(stock, args, kwargs)
    model, config, run = arguments["model"], last_config(), seg_run()
    if point := upcoming_resume_point(arguments["save_dir"]):
        call.arguments["resume_model"] = arguments["resume_model"] = point.path
    keys_for_fixes = {
        "batch_size": arguments["batch_size"],
        "workers": arguments["num_workers"],
        "use_amp": arguments.get("precision") == "fp16",
        **noted_config(arguments),
    }
    # An export in mid-training reads the config's file again, without the command's options.
    own_config = current().layers.scope({}, ConfigBlock(config.get("memsafe")))
    with own_config, watching(Phase.TRAIN, model, arguments["save_dir"], keys_for_fixes) as loop:
        _scan_data(config, arguments)
        if is_on("recompute"):
            recompute_in(model)
        rescue = SegRescue(arguments, loop, point)
        run.iterations, run.iterations_per_epoch = rescue.finished(), _iterations_per_epoch(arguments)
        try:
            with rescue.guarding(), temporary_attr(paddle, "flops", _unguarded(paddle.flops)):
                if point and point.finished >= arguments["iters"]:  # stock fails if it has no iteration left
                    global_of(stock, "resume")(model, arguments["optimizer"], point.path)
                    return None
                return stock(*call.args, **call.kwargs)
        finally:
            run.iterations_per_epoch = 0


def _iterations_per_epoch(arguments: Mapping[str, Any]) -> int:
    import paddle

    return len(paddle.io.DistributedBatchSampler(arguments["train_dataset"], arguments["batch_size"], drop_last=True))


def _scan_data(config: dict[str, Any], arguments: Mapping[str, Any]) -> None:
    """A script may build its data sets itself. The config then says nothing about them."""
    splits = [
        phase
        for phase, key in ((Phase.TRAIN, "train_dataset"), (Phase.EVAL, "val_dataset"))
        if _describes(config.get(key) or {}, arguments[key])
    ]
    if splits:
        preflight(TRAINER, config, splits)


def _describes(block: Mapping[str, Any], dataset: object) -> bool:
    roots = block.get("dataset_root"), getattr(dataset, "dataset_root", None)
    return block.get("type") == type(dataset).__name__ and len({os.path.abspath(root or "") for root in roots}) == 1


def _unguarded(flops: Callable[..., Any]) -> Callable[..., Any]:
    """`train` ends by counting the model's operations, and would count the guard's small trials too."""

    def count(*args: Any, **kwargs: Any) -> Any:
        with current().layers.scope({"oversize": "off"}):
            return flops(*args, **kwargs)

    return count


def _after_update(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`train` calls its profiler in every iteration, just after it has updated the weights and the learning rate."""
    if isinstance(rescue := running_rescue(), SegRescue):
        seg_run().iterations += 1
        rescue.note_update()
    elif seg_run().phase is None and _is_stock_train_unwatched():
        report_unprotected(
            "PaddleSeg's train was taken before enable(), so this training is not recorded, scanned or rescued.",
            "Call paddle_memsafe.enable() before importing PaddleSeg, or start the script with paddle-memsafe run.",
        )
    return stock(*args, **kwargs)


def _is_stock_train_unwatched() -> bool:
    """As when a variable or a table held `train` before it was patched. A script's own loop may call the profiler too."""
    names = ((frame.f_globals.get("__name__"), frame.f_code.co_name) for frame, _ in traceback.walk_stack(None))
    return _TRAIN in current().patcher.applied() and (_TRAIN.module, _TRAIN.target) in names


_PARAMETERS, _IS_ON = "model train_dataset val_dataset optimizer save_dir iters batch_size ...", when_on("enable")
_TRAIN = Patch(
    "paddleseg.core.train", "train", _PARAMETERS, _train, "PaddleSeg's training loop", _IS_ON, is_entry_point=True
)
PATCHES = [
    _TRAIN,
    Patch("paddleseg.utils.train_profiler", "add_profiler_step", "...", _after_update, "the rescue checkpoint", _IS_ON),
]
