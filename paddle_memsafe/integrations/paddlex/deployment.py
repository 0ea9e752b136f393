"""PaddleX's text detector and recogniser, in whichever pipeline they are.

Each has a method `process`, which prepares a batch, calls a runner with `x=[array]`, and post-processes the arrays that
come back. Here `process` runs on a copy of the object whose runner tells the guard what kind of model it is: a
detector's output can be stitched, and a recogniser's lines are padded.

Threads take turns on every model, guarded or not.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np

from ...guards.text_lines import NARROWEST
from ...input_costs import PADDLEX
from ...runtime import Patch, is_on, when_on
from ...runtime.service import service
from ...terms import Protection
from ...trainers.ppocr.frontend.transforms import det_resize_for_test
from ..shared.deployed.detection import detect, limited_resize, scaled_down
from ..shared.deployed.predictors import Predictor, RunModel
from ..shared.deployed.recognition import recognise
from ..shared.deployed.turns import turn_on
from .coverage import check_model
from .runners import past_the_guard, predictor_of

__all__ = ["PATCHES"]

_DONE = object()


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
    predictor = predictor_of(runner)
    if predictor is None:
        return stock(self, *args, **kwargs)
    run_model, model = past_the_guard(runner), copy.copy(self)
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
        preparing = len(imgs) * PADDLEX.normalising
        if size := limited_resize(predictor, run_model, source, det_resize_for_test(source, rule), preparing):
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
    check_model(self)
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


def _model_patches(module: str, prefix: str, guarded: Callable[..., list[np.ndarray]], protects: str) -> list[Patch]:
    """In later releases, each back end has a class of its own."""
    patch = functools.partial(
        _patch, f"{_MODELS}.{module}.predictor", parameters="self batch_data ...", protects=protects
    )
    on_paddle = functools.partial(patch, wrapper=functools.partial(_process, guarded), guard=Protection.LARGE_INPUTS)
    return [
        on_paddle(f"{prefix}RunnerPredictor.process", one_of=module),
        on_paddle(f"{prefix}Predictor.process", one_of=module),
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
]
