"""`targets: bounded` for PaddleOCR: the border map, `CopyPaste`, and naming the label at fault."""

from __future__ import annotations

import copy
import functools
import math
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from ...guards.border_map import draw_border, drawable, draws_the_same
from ...pricing import border_map_bytes
from ...runtime import Patch, current, when_on
from ...runtime.rewiring import global_of, with_globals
from ...scan.labels import Polygon
from ...terms import Code, Guard, Protection
from ..shared.comparing import are_equal, options_of, require_agreement
from ..shared.random_streams import RandomStreams
from .loading import report_sample

__all__ = ["PATCHES"]

_ROUNDING = 2  # the pixels that rounding may add to a side, or take off
_SKIPPED = "so it gives no training target"


def _encode_label(stock: Callable[..., Any], self: Any, data: dict[str, Any]) -> Any:
    """Labels are checked here, before augmentation has moved their points, and for donors too."""
    result = stock(self, data)
    image = data.get("image")
    if result is None or not isinstance(image, np.ndarray) or result["polys"].ndim != 3:
        return result
    polygons, sample = result["polys"][~result["ignore_tags"]].astype(np.float64), data.get("img_path")
    if not polygons.size:
        return result
    xs, ys = polygons[..., 0], polygons[..., 1]
    with np.errstate(all="ignore"):
        areas = np.abs((xs * np.roll(ys, 1, axis=1) - ys * np.roll(xs, 1, axis=1)).sum(axis=1))
    if not (np.isfinite(areas) & (areas > 0)).all():
        report_sample(Code.BAD_LABEL, f"A polygon has no area or holds NaN, {_SKIPPED}.", sample)
    elif Polygon([xs.min(), xs.max()], [ys.min(), ys.max()]).is_far_outside(image.shape[:2]):
        message = f"A polygon reaches {np.abs(polygons).max():g} px, far outside this image. Its targets are bounded."
        report_sample(Code.POLYGON_TOO_LARGE, message, sample)
        saved = max(border_map_bytes(*polygon.T.tolist()) for polygon in polygons)
        current().reporter.guard_acted(Guard.BORDER_MAP, saved, current().origin())
    return result


def _make_border_map(stock: Callable[..., Any], self: Any, data: dict[str, Any]) -> Any:
    """Take out polygons that cannot be drawn: `MakeShrinkMap`, which comes next, would fail on them too."""
    sound = [drawable(np.asarray(polygon)) for polygon in data["polys"]]
    if not all(sound):
        message = f"A polygon is empty, absurdly large or holds NaN, {_SKIPPED}."
        report_sample(Code.BAD_LABEL, message, data.get("img_path"))
        for key in {"polys", "ignore_tags", "texts"} & set(data):
            values = data[key]
            data[key] = values[sound] if isinstance(values, np.ndarray) else [v for v, ok in zip(values, sound) if ok]
    return stock(self, data)


def _draw_border_map(
    stock: Callable[..., None],
    self: Any,
    polygon: np.ndarray,
    canvas: np.ndarray,
    mask: np.ndarray,
    shrink_ratio: float | None = None,
) -> None:
    given = () if shrink_ratio is None else (shrink_ratio,)
    draw = functools.partial(draw_border, shrink_ratio=self.shrink_ratio if shrink_ratio is None else shrink_ratio)

    def compare() -> bool:
        return draws_the_same(draw, lambda *sample: stock(copy.copy(self), *sample, *given))

    require_agreement((stock, options_of(self), given), compare)
    draw(polygon, canvas, mask)


def _copy_paste(stock: Callable[..., Any], self: Any, data: dict[str, Any]) -> Any:
    def compare() -> bool:
        ours = _pasted_sample(functools.partial(_paste_what_fits, stock), self)
        return are_equal(ours, _pasted_sample(stock, self))

    require_agreement((stock, options_of(self)), compare)
    return _paste_what_fits(stock, self, data)


def _pasted_sample(paste: Callable[[Any, dict[str, Any]], Any], transform: Any) -> dict[str, Any]:
    """The result of a small sample, of whose donor's texts two fit and two do not; and the next random numbers.

    This runs in the loader, which is about to draw from the global streams itself, so it may rewind them.
    """

    def sample(corners: list[tuple[int, int]], seed: int) -> dict[str, Any]:
        image = np.random.default_rng(seed).integers(0, 256, (48, 64, 3), np.uint8)
        polygons = np.array([[[1, 1], [x, 1], [x, y], [1, y]] for x, y in corners], np.float32)
        texts = [str(corner) for corner in corners]
        return {"image": image, "polys": polygons, "texts": texts, "ignore_tags": np.zeros(len(corners), bool)}

    pastes_all, streams = copy.copy(transform), RandomStreams()
    pastes_all.objects_paste_ratio = 1
    try:
        random.seed(0)
        np.random.seed(0)
        donor = sample([(12, 7), (100, 9), (20, 9), (70, 70)], seed=1)
        result = paste(pastes_all, {**sample([(4, 4)], seed=0), "ext_data": [donor]})
        return {**result, "ext_data": None, "next random numbers": (random.random(), np.random.random())}
    finally:
        streams.rewind()


def _paste_what_fits(stock: Callable[..., Any], self: Any, data: dict[str, Any]) -> Any:
    """Stock cuts a donor's text out and rotates it before it finds it too large to paste. This finds that first."""
    height, width = data["image"].shape[:2]
    cut_out = global_of(stock, "get_rotate_crop_image")

    def cut_out_if_it_can_fit(image: np.ndarray, points: np.ndarray) -> Any:
        sides = np.linalg.norm(points.astype(np.float64) - np.roll(points, 1, axis=0), axis=1)
        cut_width, cut_height = (max(0, sides[first::2].max() - _ROUNDING) for first in (0, 1))
        area_fits = cut_width * cut_height <= 1.01 * width * height
        length_fits = max(cut_width, cut_height) <= math.hypot(width, height) + _ROUNDING
        return cut_out(image, points) if area_fits and length_fits else None

    def paste(src_img: Any, box_img: Any, src_polys: Any) -> Any:
        if box_img is None:
            np.random.randint(0, 360)  # the angle that stock would have drawn
            return src_img, None
        return self.paste_img(src_img, box_img, src_polys)

    copy_paste = copy.copy(self)
    copy_paste.paste_img = paste
    return with_globals(stock, get_rotate_crop_image=cut_out_if_it_can_fit)(copy_paste, data)


_patch = functools.partial(Patch, when=when_on("targets"))
_BORDER = "ppocr.data.imaug.make_border_map"
_HUGE = "training on a polygon far outside its image"
PATCHES = [
    _patch("ppocr.data.imaug.label_ops", "DetLabelEncode.__call__", "self data", _encode_label, "naming bad labels"),
    _patch(_BORDER, "MakeBorderMap.__call__", "self data", _make_border_map, "polygons that hold NaN"),
    _patch(
        _BORDER,
        "MakeBorderMap.draw_border_map",
        "self polygon canvas mask ...",
        _draw_border_map,
        _HUGE,
        uses="shrink_ratio JT_ROUND fillPoly _distance fmax",
        guard=Protection.BORDER_MAP,
    ),
    _patch(
        "ppocr.data.imaug.copy_paste",
        "CopyPaste.__call__",
        "self data",
        _copy_paste,
        f"CopyPaste, when {_HUGE}",
        uses="get_rotate_crop_image paste_img",
        guard=Protection.BORDER_MAP,
    ),
]
