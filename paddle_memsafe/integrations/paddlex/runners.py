"""Every model of PaddleX that runs on Paddle Inference goes through one runner class. The guard is put there."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...runtime import Patch, when_on
from ...runtime.service import service
from ...terms import Protection
from ..shared.deployed.exported import Engine
from ..shared.deployed.models import run_guarded
from ..shared.deployed.predictors import Predictor, RunModel, predictor_for
from .coverage import is_covered, options_of

__all__ = ["PATCHES", "past_the_guard", "predictor_of"]

_PLUG_INS = ("npu", "mlu")  # those for which PaddleX sets no further options


class _Admitted(list[np.ndarray]):
    """Inputs that come from the guard itself."""


def past_the_guard(runner: Any) -> RunModel:
    """For a caller that knows more about its model, and so calls the guard itself."""
    return lambda *inputs: list(runner(x=_Admitted(inputs)))


def predictor_of(runner: Any) -> Predictor | None:
    """None, with a warning, if the back end is not covered."""
    if not is_covered(runner):
        return None
    options = options_of(runner)
    kind = options.get("device_type") or "cpu"
    device = f"{'gpu' if kind == 'dcu' else kind}:{options.get('device_id') or 0}"  # to Paddle, a DCU is a GPU
    return predictor_for(runner.predictor, device, lambda: _engine(runner, options))


def _engine(runner: Any, options: Mapping[str, Any]) -> Engine | None:
    device = options.get("device_type") or "cpu"
    if device not in ("cpu", "gpu", *_PLUG_INS):
        return None
    stem = Path(runner.model_dir, runner.model_file_prefix).absolute()
    program = Path(f"{stem}.json") if Path(f"{stem}.json").exists() else Path(f"{stem}.pdmodel")
    copied = dict(options)
    if device == "gpu" and getattr(runner, "_model_name", None) == "PP-DocLayoutV3":
        copied["delete_pass"] = [*(options.get("delete_pass") or ()), "matmul_add_act_fuse_pass"]
    return Engine(program, Path(f"{stem}.pdiparams"), device == "cpu", functools.partial(_new_config, copied))


def _new_config(options: Mapping[str, Any], program: str, weights: str) -> Any:
    """A runner does not keep its `Config`, so one is made again from its options."""
    from paddle import inference

    config, mode = inference.Config(program, weights), str(options.get("run_mode"))
    if options.get("device_type") == "gpu":
        precision = inference.PrecisionType.Half if mode == "paddle_fp16" else inference.PrecisionType.Float32
        config.exp_disable_mixed_precision_ops({"feed", "fetch"})
        config.enable_use_gpu(100, options.get("device_id") or 0, precision)
    elif options.get("device_type") in _PLUG_INS:
        config.enable_custom_device(options["device_type"], options.get("device_id") or 0)
    else:
        config.set_cpu_math_library_num_threads(options.get("cpu_threads", 10))
    if "mkldnn" in mode:
        config.enable_mkldnn()
        config.set_mkldnn_cache_capacity(1)
        if "bf16" in mode:
            config.enable_mkldnn_bfloat16()
    else:
        config.disable_mkldnn()
    config.enable_new_ir(options.get("enable_new_ir", True))
    config.enable_new_executor()
    config.set_optimization_level(3)
    config.enable_memory_optim()
    for name in options.get("delete_pass") or ():
        config.delete_pass(name)
    return config


def _call(stock: Callable[..., Any], self: Any, x: Sequence[np.ndarray]) -> Any:
    """`x` is in the order of the inputs' names. Stock refuses another number of inputs."""
    predictor = None if isinstance(x, _Admitted) else predictor_of(self)
    if predictor is None or len(x) != len(self.predictor.get_input_names()):
        return stock(self, x)
    with service().call():
        return run_guarded(predictor, lambda *inputs: stock(self, inputs), [np.asarray(each) for each in x]).output


PATCHES = [
    Patch(
        f"paddlex.inference.models.{module}",
        f"{name}.__call__",
        "self x",
        _call,
        "large inputs of every model",
        when_on("enable"),
        one_of="the runner",
        guard=Protection.LARGE_INPUTS,
    )
    for module, name in {
        "runners.paddle_static.runner": "PaddleStaticRunner",
        "common.static_infer": "PaddleInfer",
    }.items()
]
