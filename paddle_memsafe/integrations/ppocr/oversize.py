"""Puts a text detector behind an `OversizeGuard`, and tells its post-processing when an input was scaled down."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from ...errors import BudgetError
from ...guards.oversize import Adjustment
from ...guards.policy import allows_inexact, asks_for_scaling
from ...guards.tiles import run_tiled
from ...log import warn_once
from ...masks import to_numpy
from ...runtime import Patch, current, settings, when_on
from ...runtime.rewiring import with_globals
from ...terms import Refusal
from ...trainers.ppocr.costs import SERVER_DETECTOR
from ..frameworks.paddle.networks import NetworkCall, current_sample, intercept_evaluation, scaled_down
from ..frameworks.paddle.protocols import Layer
from ..shared.tally import Event
from .long_lines import guard_recogniser
from .run import ocr_run

__all__ = ["PATCHES", "guard_model", "is_detection", "with_scale"]

_STITCHABLE = ("DBPostProcess", "DistillationDBPostProcess")
_MAX_CAPPED_OUTPUTS = 16


@dataclass
class _Detector:
    post_process: str | None = None
    """The name of the class that reads its output."""


@dataclass
class _CappedOutput:
    output: Any
    scale: tuple[float, float]


class _Detectors:
    def __init__(self) -> None:
        self.by_model: weakref.WeakKeyDictionary[Any, _Detector] = weakref.WeakKeyDictionary()
        self.patched_classes: set[type] = set()
        # A script builds a model and its post-processing one after the other, in either order.
        self.unpaired_detector: _Detector | None = None
        self.unpaired_post_process: str | None = None
        self.capped_outputs: deque[_CappedOutput] = deque(maxlen=_MAX_CAPPED_OUTPUTS)
        """Outputs that await post-processing, perhaps in another thread."""


def is_detection(post_process: object = None, model_type: str | None = None) -> bool:
    """Whether the config, or either argument, belongs to a text detector."""
    architecture = ocr_run().config.get("Architecture") or {}
    parts = [architecture, *(architecture.get("Models") or {}).values()]
    model_types = [model_type, *(part.get("model_type") for part in parts)]
    return "det" in model_types or type(post_process).__name__ in _STITCHABLE


def guard_model(model: Layer, post_process: object = None) -> None:
    state = current().state(_Detectors)
    if model not in state.by_model:
        state.by_model[model] = _Detector()
        intercept_evaluation(model, functools.partial(_run_guarded, state.by_model[model]), when_on("oversize"))
    detector = state.by_model[model]
    if post_process is not None:
        detector.post_process = type(post_process).__name__
        _guard_post_process(post_process)
    elif state.unpaired_post_process:
        detector.post_process, state.unpaired_post_process = state.unpaired_post_process, None
    else:
        state.unpaired_detector = detector


def _guard_post_process(post_process: object) -> None:
    """DB's needs no patch: it fits a map of any size to the original image by itself."""
    kind, patched = type(post_process), current().state(_Detectors).patched_classes
    if kind.__name__ not in _STITCHABLE and kind not in patched:
        patched.add(kind)
        patch = Patch(kind.__module__, "__call__", "...", _call_post_process, "capped inputs", when_on("oversize"))
        current().patcher.install_on(kind, patch)


def _run_guarded(detector: _Detector, call: NetworkCall) -> Any:
    run, mode, sample = ocr_run(), settings().oversize, current_sample()
    run.cap_scale = None
    run.tally.count_batch(call.image.shape[0])
    run.read_loader_messages()
    if not allows_inexact(mode) and (capped := run.capped_by_loader.get(str(sample))):
        raise BudgetError(
            f"{sample} would be resized to more pixels than fit in memory, and memsafe.oversize is {mode}",
            device=capped.device,
            needed=capped.needed,
            budget=capped.budget,
            refusal=Refusal.NOT_ALLOWED,
        )
    is_stitchable = detector.post_process in _STITCHABLE
    outcome = call.guarded(
        mode,
        settings().budget,
        SERVER_DETECTOR,
        run_tiled=functools.partial(_run_tiled, call) if is_stitchable else None,
        run_scaled=lambda size: call.run_on(scaled_down(call.image, size)),
    )
    if outcome.adjustment is Adjustment.CAPPED and not asks_for_scaling(mode):
        warn_once(f"the maps of {detector.post_process or 'this model'} cannot be stitched, so an input was capped")
    run.tally.add_adjustment(outcome.adjustment, sample)
    run.cap_scale = outcome.scale
    if outcome.scale and not is_stitchable:
        current().state(_Detectors).capped_outputs.append(_CappedOutput(outcome.output, outcome.scale))
    return outcome.output


def _call_post_process(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """These map boxes back by the ratios in their second argument, so a cap must show there."""
    call = inspect.signature(stock).bind(*args, **kwargs)
    _, predictions, shape_list, *_ = [*call.arguments, None, None]
    scale = _take_scale(call.arguments.get(predictions or ""))
    if shape_list:
        call.arguments[shape_list] = with_scale(call.arguments[shape_list], scale)
    return stock(*call.args, **call.kwargs)


def with_scale(shapes: Any, scale: tuple[float, float] | None) -> Any:
    """`shapes` has a row for each image: its height and width, then two ratios. CT's has its shape, then the input's."""
    if scale:
        shapes = to_numpy(shapes).astype(np.float64)
        shapes[:, slice(2, 4) if shapes.shape[1] == 4 else slice(3, 5)] *= scale
    return shapes


def _take_scale(predictions: object) -> tuple[float, float] | None:
    """The scale of the input behind these predictions. If the script has copied them, that of this thread's last."""
    run, waiting = ocr_run(), current().state(_Detectors).capped_outputs
    scale, run.cap_scale = run.cap_scale, None
    for capped in list(waiting):
        if capped.output is predictions:
            capped.output = None  # frees its tensors
            return capped.scale
    return scale


def _run_tiled(call: NetworkCall, max_pixels: int) -> dict[str, Any]:
    """The model's output with only its `maps`, which are stitched on the host."""
    import paddle

    def predict(rows: slice, columns: slice) -> dict[tuple[str, ...], np.ndarray]:
        return dict(_maps(call.run_on(call.image[:, :, rows, columns])))

    maps = run_tiled(predict, call.size, max_pixels)
    output: dict[str, Any] = {}
    for (*parents, key), values in maps.items():
        holder = output
        for parent in parents:
            holder = holder.setdefault(parent, {})
        holder[key] = paddle.to_tensor(values, place=paddle.CPUPlace())
    return output


def _maps(outputs: Mapping[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], np.ndarray]]:
    """Each `maps` tensor with its keys; a distilled model has one for each of its parts."""
    for key, value in outputs.items():
        if isinstance(value, Mapping):
            yield from _maps(value, (*path, key))
        elif key == "maps":
            yield (*path, key), to_numpy(value).astype(np.float32, copy=False)


def _build_model(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    model = stock(*args, **kwargs)
    if is_detection():
        guard_model(model)
    elif (ocr_run().config.get("Architecture") or {}).get("model_type") == "rec":
        guard_recogniser(model)
    return model


def _build_post_process(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    post_process = stock(*args, **kwargs)
    if post_process is not None and is_detection(post_process):
        _guard_post_process(post_process)
        state = current().state(_Detectors)
        detector, state.unpaired_detector = state.unpaired_detector, None
        if detector:
            detector.post_process = type(post_process).__name__
        else:
            state.unpaired_post_process = type(post_process).__name__
    return post_process


class _CountingOpenCV:
    """Stands in for `cv2`, and counts the contours that stock code finds."""

    def __init__(self, cv2: ModuleType) -> None:
        self._cv2 = cv2
        self.contours = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cv2, name)

    def findContours(self, *args: Any, **kwargs: Any) -> Any:
        found = self._cv2.findContours(*args, **kwargs)
        self.contours = max(self.contours, len(found[-2]))
        return found


def _from_bitmap(stock: Callable[..., Any], self: Any, /, *args: Any, **kwargs: Any) -> Any:
    import cv2

    counting = _CountingOpenCV(cv2)
    result = with_globals(stock, cv2=counting)(self, *args, **kwargs)
    if counting.contours > self.max_candidates:
        ocr_run().tally.add(Event.CUT_OFF, ocr_run().loop.sample)
    return result


_INFERENCE = "oversized inputs in infer_det.py"
PATCHES = [
    Patch("ppocr.modeling.architectures", "build_model", "...", _build_model, _INFERENCE),
    Patch("ppocr.postprocess", "build_post_process", "config ...", _build_post_process, _INFERENCE),
    *(
        Patch(
            "ppocr.postprocess.db_postprocess",
            f"DBPostProcess.{shape}_from_bitmap",
            "self pred _bitmap ...",
            _from_bitmap,
            "naming pages that max_candidates cuts off",
            when_on("enable"),
            "max_candidates cv2 findContours",
        )
        for shape in ("boxes", "polygons")
    ),
]
