"""The `oversize` setting: a text detector never gets more pixels at once than fit the budget."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ...costs import SERVER_DETECTOR
from ...diagnose.messages import shortage_of
from ...errors import BudgetError, log, warn_once
from ...guards.tiles import SMALLEST_INPUT, capped_size, run_tiled
from ...masks import to_numpy
from ...probes.device import Device
from ...sizes import format_bytes
from .. import patching, state
from ..patching import Patch
from .job import job

__all__ = ["PATCHES", "guard_model", "guard_post_process", "is_detection"]

_STITCHABLE = ("DBPostProcess", "DistillationDBPostProcess")
_PROBE_SIDES = (128, 256, 384)
_SURELY_ENOUGH = 4 * SERVER_DETECTOR.cpu  # bytes a pixel; an input that fits at this rate is not worth measuring
_GPU_ALLOWANCE = 1.25  # for cuDNN's workspace, which comes and goes too fast to be seen
_HOST_SHARE = 0.7  # of an automatic budget, for a tile on a CPU: the loader is preparing the next photo meanwhile

_guards: weakref.WeakKeyDictionary[Any, _Guard] = weakref.WeakKeyDictionary()


class _Current:
    """What the guards on the model and on the post-processing tell each other."""

    post_process = ""
    scale: tuple[float, float] | None = None
    """By how much the last input was capped."""


state.on_reset.append(_guards.clear)


def is_detection(post_process: Any = None, model_type: str | None = None) -> bool:
    architecture = job.config.get("Architecture") or {}
    parts = [architecture, *(architecture.get("Models") or {}).values()]
    return (
        "det" in (model_type, *(part.get("model_type") for part in parts)) or type(post_process).__name__ in _STITCHABLE
    )


def guard_model(model: Any) -> None:
    if model not in _guards:
        _guards[model] = _Guard()
        _intercept(type(model), _call_model)


def guard_post_process(post_process: Any) -> None:
    _Current.post_process = type(post_process).__name__
    if _Current.post_process not in _STITCHABLE:  # DB's maps any size of map onto the original image by itself
        _intercept(type(post_process), _call_post_process)


def _intercept(kind: type, wrapper: Callable[..., Any]) -> None:
    """On the class, not the object: a model is copied and converted for export, and must carry nothing of ours."""
    name = f"oversize {id(kind)}"
    if not patching.installed(name):
        patch = Patch(kind.__module__, "__call__", "...", wrapper, name, state.active("oversize"), in_model=True)
        patching.install_on(kind, patch)


def _call_model(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    import paddle

    guard = _guards.get(model)
    image = args[0] if args and isinstance(args[0], paddle.Tensor) and args[0].ndim == 4 else None
    if not guard or image is None or guard.busy or model.training or not paddle.in_dynamic_mode():
        return stock(model, *args, **kwargs)
    guard.busy = True
    try:
        return guard.run(lambda x: stock(model, x, *args[1:], **kwargs), model, image)
    finally:
        guard.busy = False


def _call_post_process(stock: Callable[..., Any], self: Any, preds: Any, *args: Any, **kwargs: Any) -> Any:
    """These map boxes back by the ratios in `shape_list`, so a cap must show there."""
    scale, _Current.scale = _Current.scale, None
    if scale and args:
        shapes = to_numpy(args[0]).astype(np.float64)
        # Rows are source height and width, then two ratios; CT's are the source's shape, then the input's.
        shapes[:, slice(2, 4) if shapes.shape[1] == 4 else slice(3, 5)] *= scale
        args = (shapes, *args[1:])
    return stock(self, preds, *args, **kwargs)


class _Guard:
    """For one model: what a pixel costs, and what running out has taught."""

    def __init__(self) -> None:
        self.busy = False
        self._device = Device()
        self._per_pixel: float | None = None
        self._too_many = float("inf")

    def run(self, forward: Callable[[Any], Any], model: Any, image: Any) -> Any:
        batch, _, height, width = image.shape
        pixels, mode, sample = batch * height * width, state.settings().oversize, job.watch.sample
        name = f"{sample if sample is not None else 'An input'} ({width}x{height} at the network)"
        job.tally.images += batch
        job.tally.collect()
        bounded = str(sample) in job.tally.samples.get("capped", ())
        if bounded and mode == "error":
            raise BudgetError(
                f"{sample} would be resized to more pixels than fit in memory, and memsafe.oversize is error",
                device=self._device.kind,
            )
        while True:
            _Current.scale = None
            budget, most = self._room(forward, model, image)
            attempt = min(pixels, most)
            if pixels > most and (mode == "error" or most < batch * SMALLEST_INPUT):
                needed = int(pixels * (self._per_pixel or 0))
                way_out = "set memsafe.oversize=tile" if mode == "error" else "not even a 128x128 tile fits"
                raise BudgetError(
                    f"{name} needs an estimated {format_bytes(needed)}, and the budget is {format_bytes(budget)}; "
                    f"{way_out}",
                    device=self._device.kind,
                    needed=needed,
                    budget=budget,
                )
            try:
                if pixels <= most:
                    return forward(image)
                if self._device.kind == "cpu" and not state.settings().budget.size:
                    attempt = max(batch * SMALLEST_INPUT, int(most * _HOST_SHARE))
                return self._in_parts(
                    forward, image, attempt // batch, mode, None if bounded else name if sample is None else sample
                )
            except Exception as error:
                if not shortage_of(error):
                    raise
            # Only here, outside the handler, has the traceback let go of the failed step's tensors.
            self._too_many = attempt
            self._device.release_cache()
            log.warning(f"{name} ran out of memory at {attempt:,} pixels; from now on at most half that runs at once")

    def _room(self, forward: Callable[[Any], Any], model: Any, image: Any) -> tuple[int, int]:
        """The budget now, and the most pixels that fit it."""
        room = self._device.room()
        budget = state.settings().budget.resolve(room.total, room.free)
        if self._per_pixel is None and (
            image.size // image.shape[1] * _SURELY_ENOUGH > budget or self._too_many < 1e18
        ):
            self._per_pixel = self._measure(forward, model, image, min(budget, room.free))
        return budget, int(min(budget / (self._per_pixel or _SURELY_ENOUGH), self._too_many / 2))

    def _measure(self, forward: Callable[[Any], Any], model: Any, image: Any, budget: int) -> float:
        """Run small blank inputs. The model is in eval mode, so its weights and statistics stay as they are."""
        import paddle

        per_pixel, random_state = 0.0, paddle.get_rng_state()
        for side in _PROBE_SIDES:
            if per_pixel * side * side > budget:
                break
            try:
                with paddle.no_grad():
                    blank = paddle.zeros([1, image.shape[1], side, side], image.dtype)
                    per_pixel = self._device.peak_of(functools.partial(forward, blank), model.sublayers()) / side**2
            except Exception as error:
                if not shortage_of(error):  # some heads cannot take a blank or small image
                    warn_once(f"the model could not be measured ({type(error).__name__}), so the heaviest is assumed")
                break
        paddle.set_rng_state(random_state)
        per_pixel *= _GPU_ALLOWANCE if self._device.kind == "gpu" else 1
        return per_pixel or SERVER_DETECTOR.per_pixel(self._device.kind)

    def _in_parts(self, forward: Callable[[Any], Any], image: Any, most: int, mode: str, sample: object) -> Any:
        """`sample` is None if the loader has already counted it as capped."""
        import paddle

        size = (image.shape[2], image.shape[3])
        if mode == "tile" and _Current.post_process in _STITCHABLE:
            maps = run_tiled(lambda rows, columns: dict(_maps(forward(image[:, :, rows, columns]))), size, most)
            result: Any = {}
            for (*path, last), values in maps.items():
                holder = functools.reduce(lambda parent, key: parent.setdefault(key, {}), path, result)
                holder[last] = paddle.to_tensor(values, place=paddle.CPUPlace())
            event = "tiled"
        else:
            if mode == "tile":
                warn_once(
                    f"the maps of {_Current.post_process or 'this model'} cannot be stitched, so large inputs are capped"
                )
            small = capped_size(size, most)
            result, event = forward(_shrunk(image, small)), "capped"
            _Current.scale = small[0] / size[0], small[1] / size[1]
        if sample is not None:
            job.tally.add(event, sample)
        return result


def _maps(outputs: Mapping[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], np.ndarray]]:
    """Each `maps` tensor with its keys; a distilled model has one for each of its parts."""
    for key, value in outputs.items():
        if isinstance(value, Mapping):
            yield from _maps(value, (*path, key))
        elif key == "maps":
            yield (*path, key), to_numpy(value).astype(np.float32, copy=False)


def _shrunk(image: Any, size: tuple[int, int]) -> Any:
    """By area, so that thin strokes fade instead of dropping out."""
    import paddle

    return paddle.nn.functional.adaptive_avg_pool2d(image.astype("float32"), size).astype(image.dtype)


def _build_model(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    model = stock(*args, **kwargs)
    if is_detection():
        guard_model(model)
    return model


def _build_post_process(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    post_process = stock(*args, **kwargs)
    if post_process is not None and is_detection(post_process):
        guard_post_process(post_process)
    return post_process


def _from_bitmap(stock: Callable[..., Any], self: Any, pred: Any, bitmap: Any, *args: Any, **kwargs: Any) -> Any:
    import cv2

    contours = cv2.findContours(np.asarray(bitmap, np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[-2]
    if len(contours) > self.max_candidates:
        job.tally.add("cut off", job.watch.sample)
    return stock(self, pred, bitmap, *args, **kwargs)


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
            state.active("enable"),
            "max_candidates",
        )
        for shape in ("boxes", "polygons")
    ),
]
