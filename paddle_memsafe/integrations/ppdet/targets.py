"""`targets: bounded` for PaddleDetection: `Poly2Mask` holds one full-size mask at a time instead of all of them."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ...masks.deferred import DeferredMasks
from ...pricing import DENSE_TRUTH
from ...runtime import Patch, UnrecognisedCode, current, when_on
from ...runtime.rewiring import with_globals
from ...scan.resize import transforms_of
from ...terms import Guard, Protection
from ...trainers.ppdet.frontend.transforms import reaches_a_resize
from ..shared.comparing import agrees_with_stock, are_equal, options_of, require_agreement

__all__ = ["PATCHES"]


def _init_reader(stock: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    """Masks can be drawn late only if a resize, which reads them one by one, comes before any unknown transform."""
    stock(self, *args, **kwargs)
    first, second = self._sample_transforms, self._batch_transforms
    transforms = transforms_of([*first.transforms, *second.transforms], "the reader")
    for index, op in enumerate(first.transforms_cls):
        if type(op).__name__ == "Poly2Mask":
            op.memsafe_defers = reaches_a_resize(transforms[index + 1 :])


def _poly2mask(stock: Callable[..., Any], self: Any, sample: dict[str, Any], context: Any = None) -> Any:
    # A transform scheduler could switch the resize off.
    if (
        not getattr(self, "memsafe_defers", False)
        or not len(sample.get("gt_poly", ()))
        or "transform_schedulers" in sample
    ):
        return stock(self, sample, context)

    def compare() -> bool:
        return are_equal(_drawn(_defer(self, _small_sample())), stock(self, _small_sample(), None))

    require_agreement((stock, options_of(self)), compare)
    saved = DENSE_TRUTH * (len(sample["gt_poly"]) - 1) * int(np.prod(sample["im_shape"]))
    current().reporter.guard_acted(Guard.TRUTH_MASKS, saved, current().origin())
    return _defer(self, sample)


def _defer(self: Any, sample: dict[str, Any]) -> dict[str, Any]:
    polygons = sample.pop("gt_poly") if getattr(self, "del_poly", False) else copy.deepcopy(sample["gt_poly"])
    sample["gt_segm"] = DeferredMasks(
        [functools.partial(self._poly2mask, one, *sample["im_shape"]) for one in polygons]
    )
    return sample


def _small_sample() -> dict[str, Any]:
    """Four instances: two that overlap, of which one has two parts; a dot; and one given as runs."""
    return {
        "image": np.zeros((20, 30, 3), np.uint8),
        "im_shape": np.array([20, 30], np.float32),
        "gt_bbox": np.array([[2, 2, 22, 16], [0, 0, 30, 20], [25, 3, 27, 5], [2, 0, 4, 20]], np.float32),
        "gt_class": np.arange(4, dtype=np.int32)[:, None],
        "gt_poly": [
            [[2.3, 2.6, 21.5, 4.1, 12.2, 15.8]],
            [[0.0, 0.0, 9.4, 0.0, 8.0, 9.7], [16.1, 11.2, 30.0, 12.0, 30.0, 20.0]],
            [[25.0, 3.0, 27.0, 3.0, 27.0, 5.0, 25.0, 5.0]],
            {"size": [20, 30], "counts": [45, 30, 525]},
        ],
    }


def _drawn(sample: dict[str, Any]) -> dict[str, Any]:
    """The sample with its masks as a resize would read them."""
    return {**sample, "gt_segm": np.stack(list(sample["gt_segm"]))}


def _pad(stock: Callable[..., Any], self: Any, sample: dict[str, Any], context: Any = None) -> Any:
    if not isinstance(sample.get("gt_segm"), DeferredMasks):
        return stock(self, sample, context)

    def compare() -> bool:
        small = copy.copy(self)
        small.size, small.offsets = [27, 41], [5, 3]
        masks = np.random.default_rng(0).integers(0, 2, (4, 20, 30), np.uint8)
        dense = {**_small_sample(), "gt_poly": [], "gt_segm": masks}
        deferred = {**copy.deepcopy(dense), "gt_segm": DeferredMasks([mask.copy for mask in masks])}
        return are_equal(_drawn(_pad_later(stock, small, deferred, None)), stock(small, dense, None))

    if not agrees_with_stock((stock, type(self), self.pad_mode), compare):
        sample["gt_segm"] = np.asarray(sample["gt_segm"])  # for stock code, which runs next
        raise UnrecognisedCode("it pads masks in another way")
    return _pad_later(stock, self, sample, context)


def _pad_later(stock: Callable[..., Any], self: Any, sample: dict[str, Any], context: Any) -> Any:
    """Stock pads all N masks of `[height, width]` at once, each with `cv2.copyMakeBorder`.

    Here it is given one mask of `[1, 1]`, and a `cv2` that only notes the border it asks for. That border is then
    added to each real mask as it is drawn.
    """
    import cv2

    masks = sample["gt_segm"]

    class NotingCv2:
        def __getattr__(self, name: str) -> Any:
            return getattr(cv2, name)

        def copyMakeBorder(self, stand_in: np.ndarray, *args: Any, **kwargs: Any) -> np.ndarray:
            nonlocal masks
            masks = masks.then(lambda mask: cv2.copyMakeBorder(mask, *args, **kwargs))
            return stand_in

    pad = with_globals(stock, cv2=NotingCv2())
    sample["gt_segm"] = np.zeros((1, 1, 1), np.uint8)
    sample = pad(self, sample, context)
    sample["gt_segm"] = masks
    return sample


_OPERATORS = "ppdet.data.transform.operators"
_PROTECTS = "Poly2Mask on large images"
PATCHES = [
    Patch("ppdet.data.reader", "BaseDataLoader.__init__", "self ...", _init_reader, _PROTECTS, uses="Compose"),
    Patch(
        _OPERATORS,
        "Poly2Mask.apply",
        "self sample context",
        _poly2mask,
        _PROTECTS,
        when_on("targets"),
        "_poly2mask",
        guard=Protection.TRUTH_MASKS,
    ),
    Patch(_OPERATORS, "Pad.apply", "self sample context", _pad, _PROTECTS),
]
