"""`targets: bounded` for MMOCR's DBNet. In 1.x its loss draws the border map, and in 0.x a loader's transform does."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ....findings import Finding
from ....guards.border_map import Distances, Draw, draw_distances, drawable, draws_the_same, padded_outline
from ....pricing import border_map_bytes
from ....runtime import Patch, current, is_on
from ....runtime.rewiring import global_of
from ....sizes import MIB, format_bytes
from ....terms import Code, Guard, Protection, Severity
from ...shared.comparing import options_of, require_agreement

__all__ = ["PATCHES"]

_WORTH_NAMING = 256 * MIB  # augmentation moves sound labels off the image too, but they cost stock less than this
_FIX = "Correct this label. To find others: paddle-memsafe scan --images DIR --labels FILE"
_Pad = Callable[[np.ndarray, float], np.ndarray]


def _draw_in_loss(
    stock: Callable[..., None], self: Any, polygon: np.ndarray, canvas: np.ndarray, mask: np.ndarray
) -> None:
    _compared(stock, self, global_of(stock, "offset_polygon"), self._dist_points2line)(polygon, canvas, mask)


def _draw_in_loader(
    stock: Callable[..., None], self: Any, polygon: np.ndarray, canvas: np.ndarray, mask: np.ndarray
) -> None:
    _compared(stock, self, padded_outline, self.point2line)(polygon, canvas, mask)


def _compared(stock: Callable[..., None], self: Any, pad: _Pad, distances: Distances) -> Draw:
    """The bounded way to draw, once it has drawn what stock draws."""
    draw = functools.partial(_draw, stock, self.shrink_ratio, pad, distances)

    def compare() -> bool:
        return draws_the_same(draw, functools.partial(stock, copy.copy(self)))

    require_agreement((stock, options_of(self)), compare)
    return draw


def _draw(
    stock: Callable[..., None],
    shrink_ratio: float,
    pad: _Pad,
    distances: Distances,
    polygon: np.ndarray,
    canvas: np.ndarray,
    mask: np.ndarray,
) -> None:
    """The outline and the distances come from MMOCR's own functions. Only the pixels that they run on are fewer."""
    points = polygon.reshape(-1, 2)
    if not drawable(points):
        return
    shape = global_of(stock, "Polygon")(points)
    reach = shape.area * (1 - shrink_ratio**2) / (shape.length or 1)
    padded = pad(points, reach)
    padded = np.asarray(padded if len(padded) else points).reshape(-1, 2).astype(np.int32)
    global_of(stock, "cv2").fillPoly(mask, [padded], 1.0)
    if reach > 0:
        draw_distances(points, padded, reach, canvas, distances)


def _targets_in_loss(stock: Callable[..., Any], self: Any, data_sample: Any) -> Any:
    instances = data_sample.gt_instances
    polygons = (polygon for polygon, ignored in zip(instances.polygons, instances.ignored) if not ignored)
    _name_bad_label(polygons, data_sample.get("img_path"))
    return stock(self, data_sample)


def _targets_in_loader(stock: Callable[..., Any], self: Any, results: Any) -> Any:
    _name_bad_label((parts[0] for parts in results["gt_masks"].masks), results.get("filename"))
    return stock(self, results)


def _name_bad_label(polygons: Iterable[np.ndarray], sample: str | None) -> None:
    for polygon in polygons:
        points = np.reshape(polygon, (-1, 2))
        if not drawable(points):
            code, message = (
                Code.BAD_LABEL,
                "A polygon is empty, absurdly large or holds NaN, so it gives no border map.",
            )
        elif (needed := border_map_bytes(*points.T.tolist())) > _WORTH_NAMING:
            current().reporter.guard_acted(Guard.BORDER_MAP, needed, current().origin())
            code = Code.POLYGON_TOO_LARGE
            message = (
                f"A polygon reaches {np.abs(points).max():g} px. Stock's border map would take an estimated "
                f"{format_bytes(needed)} for it, and is bounded."
            )
        else:
            continue
        current().reporter.report_from_loader(
            Finding(code, Severity.WARNING, message, _FIX, sample), current().origin()
        )
        return


def _is_bounded() -> bool:
    return current().is_protecting and is_on("targets")


_patch = functools.partial(Patch, protects="training on a polygon far outside its image", when=_is_bounded)
_guard = functools.partial(_patch, guard=Protection.BORDER_MAP)
_LOSS = "mmocr.models.textdet.module_losses.db_module_loss"
_TRANSFORM = "mmocr.datasets.pipelines.textdet_targets.dbnet_targets"
_DRAWS = "self polygon canvas mask"
PATCHES = [
    _guard(_LOSS, "DBModuleLoss._draw_border_map", _DRAWS, _draw_in_loss, uses="offset_polygon _dist_points2line fmax"),
    _patch(_LOSS, "DBModuleLoss._get_target_single", "self data_sample", _targets_in_loss),
    _guard(_TRANSFORM, "DBNetTargets.draw_border_map", _DRAWS, _draw_in_loader, uses="JT_ROUND point2line fmax"),
    _patch(_TRANSFORM, "DBNetTargets.generate_targets", "self results", _targets_in_loader),
]
