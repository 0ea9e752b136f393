"""PaddleX's text detector and recogniser, in whichever pipeline they are.

Each has a method `process`, which prepares a batch, calls a runner with `x=[array]`, and post-processes the arrays that
come back. Here `process` runs on a copy of the object whose runner goes through the guard.

Threads take turns on every model, guarded or not.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from ...guards.text_lines import NARROWEST
from ...runtime import Patch, is_on, report_unprotected, when_on
from ...runtime.service import service
from ...terms import Protection
from ...trainers.ppocr.frontend.transforms import det_resize_for_test
from ..shared.deployed.detection import detect, limited_resize, scaled_down
from ..shared.deployed.exported import Engine
from ..shared.deployed.predictors import Predictor, RunModel, predictor_for
from ..shared.deployed.recognition import recognise
from ..shared.deployed.turns import turn_on

__all__ = ["PATCHES"]

_PADDLE_RUNNERS = ("PaddleStaticRunner", "PaddleInfer")  # the second is its name up to 3.3
_PLUG_INS = ("npu", "mlu")  # those for which PaddleX sets no further options
_DONE = object()


def _predictor_of(runner: Any) -> Predictor | None:
    """None, with a warning, if the back end is not covered."""
    options = getattr(runner, "_config", None) or vars(getattr(runner, "_option", runner)).get("_cfg", {})
    if type(runner).__name__ not in _PADDLE_RUNNERS:
        _report_back_end(type(runner).__name__)
    elif str(options.get("run_mode")).startswith("trt"):
        _report_back_end("TensorRT")
    else:
        kind = options.get("device_type") or "cpu"
        device = f"{'gpu' if kind == 'dcu' else kind}:{options.get('device_id') or 0}"  # to Paddle, a DCU is a GPU
        return predictor_for(runner.predictor, device, lambda: _engine(runner, options))
    return None


def _engine(runner: Any, options: Mapping[str, Any]) -> Engine | None:
    device = options.get("device_type") or "cpu"
    if device not in ("cpu", "gpu", *_PLUG_INS):
        return None
    stem = Path(runner.model_dir, runner.model_file_prefix).absolute()
    program = Path(f"{stem}.json") if Path(f"{stem}.json").exists() else Path(f"{stem}.pdmodel")
    return Engine(program, Path(f"{stem}.pdiparams"), device == "cpu", functools.partial(_new_config, dict(options)))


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


def _report_back_end(name: str) -> None:
    report_unprotected(
        f"PaddleX runs its text models with {name}, which no guard covers.",
        "If memory runs out, lower text_det_limit_side_len, with text_det_limit_type='max'.",
    )


def _process(
    guarded: Callable[[Predictor, RunModel, np.ndarray], list[np.ndarray]],
    stock: Callable[..., Any],
    self: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    name = "runner" if hasattr(self, "runner") else "infer"
    runner = getattr(self, name)
    predictor = _predictor_of(runner)
    if predictor is None:
        return stock(self, *args, **kwargs)

    def run_model(x: np.ndarray) -> list[np.ndarray]:
        return list(runner(x=[x]))

    model = copy.copy(self)
    setattr(model, name, lambda x: guarded(predictor, run_model, x[0]))
    if resize := self.pre_tfs.get("Resize"):
        model.pre_tfs = {**self.pre_tfs, "Resize": functools.partial(_resize, predictor, run_model, resize)}
    with service().call():
        return stock(model, *args, **kwargs)


def _resize(predictor: Predictor, run_model: RunModel, stock: Any, imgs: list[np.ndarray], **options: Any) -> Any:
    """Images of one batch have one size, or stock could not stack them."""
    if stock.resize_type == 0:
        rule = {**vars(stock), **{key: value for key, value in options.items() if value}}
        source = imgs[0].shape[0], imgs[0].shape[1]
        if size := limited_resize(predictor, run_model, source, det_resize_for_test(source, rule)):
            stock = copy.copy(stock)
            stock.resize_type, stock.keep_ratio, stock.image_shape = 1, False, size
    return stock(imgs=imgs, **options)


def _detect(predictor: Predictor, run_model: RunModel, x: np.ndarray) -> list[np.ndarray]:
    """PaddleX has only DB detectors, whose post-processing fits a map of any size to the image."""
    return detect(predictor, run_model, x, is_stitchable=True).output


def _recognise(predictor: Predictor, run_model: RunModel, x: np.ndarray) -> list[np.ndarray]:
    """PaddleX limits a line's width itself. A batch that does not fit runs in parts, which gives the same output."""
    service().begin_step(x.shape)
    _, channels, height, width = x.shape
    if not is_on("oversize"):
        return predictor.run(run_model, x)

    # Padding is zeros, a value that no normalised pixel has.
    padding = np.argmax(x[:, 0, 0, ::-1] != 0, axis=1)
    widths = [max(min(NARROWEST, width), width - columns) for columns in padding.tolist()]
    widths[int(np.argmax(widths))] = width

    def run(chosen: range, new_width: int) -> list[list[np.ndarray]]:
        part = x[chosen.start : chosen.stop]
        if new_width < width:  # a single line
            part = scaled_down(part[..., : widths[chosen.start]], (height, new_width))
        return [predictor.run(run_model, part)]

    parts = recognise(predictor, run_model, (channels, height), widths, run)
    return parts[0] if len(parts) == 1 else [_joined(outputs) for outputs in zip(*parts)]


def _joined(parts: tuple[np.ndarray, ...]) -> np.ndarray:
    """`[lines, positions, characters]` scores. A squeezed line has fewer positions; zeros there decode as blanks."""
    positions = max(part.shape[1] for part in parts)
    return np.concatenate([np.pad(part, [(0, 0), (0, positions - part.shape[1]), (0, 0)]) for part in parts])


def _predict(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    """A pipeline is a generator. The work for each of its results is one call."""
    yield from service().each_result(stock(*args, **kwargs))


def _apply(stock: Callable[..., Any], self: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    """Every model gives its results through this generator, whatever its back end. Used alone, it makes one call."""
    yield from service().each_result(_in_turns(self, iter(stock(self, *args, **kwargs))))


def _in_turns(model: Any, results: Iterator[Any]) -> Iterator[Any]:
    """A remote model needs no turns."""
    is_remote = getattr(model, "_genai_client", None) is not None
    while True:
        with nullcontext() if is_remote else turn_on(model):
            result = next(results, _DONE)
        if result is _DONE:
            return
        yield result


def _append(stock: Callable[..., None], batch: Any, instance: Any, input_path: Any, *args: Any, **kwargs: Any) -> None:
    service().note_file(None if input_path is None else str(input_path))
    stock(batch, instance, input_path, *args, **kwargs)


def _process_elsewhere(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _report_back_end("Transformers")
    return stock(*args, **kwargs)


def _model_patches(module: str, prefix: str, guarded: Callable[..., list[np.ndarray]], protects: str) -> list[Patch]:
    """In later releases, each back end has a class of its own."""
    patch = functools.partial(
        _patch, f"{_MODELS}.{module}.predictor", parameters="self batch_data ...", protects=protects
    )
    on_paddle = functools.partial(patch, wrapper=functools.partial(_process, guarded), guard=Protection.LARGE_INPUTS)
    return [
        on_paddle(f"{prefix}RunnerPredictor.process", one_of=module),
        on_paddle(f"{prefix}Predictor.process", one_of=module),
        patch(f"{prefix}TransformersPredictor.process", wrapper=_process_elsewhere, optional=True),
    ]


_MODELS = "paddlex.inference.models"
_patch = functools.partial(Patch, when=when_on("enable"))
_in_turn = functools.partial(_patch, parameters="self input ...", wrapper=_apply, protects="calls from several threads")
PATCHES = [
    *_model_patches("text_detection", "TextDet", _detect, "large pages"),
    *_model_patches("text_recognition", "TextRec", _recognise, "large batches of text lines"),
    _in_turn(f"{_MODELS}.predictors.base_predictor", "BasePredictor.apply", one_of="every model"),
    _in_turn(f"{_MODELS}.base.predictor.base_predictor", "BasePredictor.apply", one_of="every model"),
    _in_turn(f"{_MODELS}.m_3d_bev_detection.predictor", "BEVDet3DRunnerPredictor.apply", optional=True),
    _patch(
        "paddlex.inference.pipelines._parallel",
        "AutoParallelSimpleInferencePipeline.predict",
        "self ...",
        _predict,
        "one step for each page",
    ),
    _patch(
        "paddlex.inference.common.batch_sampler.image_batch_sampler",
        "ImgBatch.append",
        "self instance input_path ...",
        _append,
        "file names",
    ),
]
