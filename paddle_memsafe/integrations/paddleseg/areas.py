"""Counts the pixels of each class for the metric in one pass, where stock makes several maps for every class."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ...runtime import Patch, when_on
from ..shared.comparing import are_equal, require_agreement
from .run import arguments_of

__all__ = ["PATCHES"]

_PIXELS_AT_ONCE = 1 << 19


def _calculate_area(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    arguments = arguments_of(stock, args, kwargs)
    pred, label = arguments["pred"], arguments["label"]
    classes, ignored = arguments["num_classes"], arguments["ignore_index"]
    if arguments.get("use_multilabel") or not isinstance(ignored, int) or not _are_maps_of_classes(pred, label):
        return stock(*args, **kwargs)
    require_agreement((stock, classes, ignored), functools.partial(_agrees_on_small_maps, stock, classes, ignored))
    return _areas(pred, label, classes, ignored)


def _are_maps_of_classes(pred: Any, label: Any) -> bool:
    """Stock deals with any others, and names what is wrong with them."""
    import paddle

    shapes = [list(each.shape) for each in (pred, label)]
    shapes = [[shape[0], *shape[2:]] if len(shape) == 4 and shape[1] == 1 else shape for shape in shapes]
    return {pred.dtype, label.dtype} <= {paddle.int32, paddle.int64} and shapes[0] == shapes[1] and len(shapes[0]) == 3


def _areas(pred: Any, label: Any, classes: int, ignored: int) -> tuple[Any, ...]:
    """For each class, the pixels where prediction and label agree on it, those predicted, and those labelled."""
    import paddle

    areas = np.zeros((3, classes), np.int64)
    rows = max(1, _PIXELS_AT_ONCE // max(1, pred.shape[0] * pred.shape[-1]))
    for start in range(0, pred.shape[-2], rows):
        # Without `clone`, Paddle would copy the whole map to read a view of it.
        predicted, labelled = (each[..., start : start + rows, :].clone().numpy().ravel() for each in (pred, label))
        counts = labelled != ignored
        for area, values in zip(areas, (predicted[counts & (predicted == labelled)], predicted[counts], labelled)):
            area += np.bincount(values[(values >= 0) & (values < classes)], minlength=classes)
    return tuple(map(paddle.to_tensor, areas))


def _agrees_on_small_maps(stock: Callable[..., Any], classes: int, ignored: int) -> bool:
    import paddle

    random = np.random.default_rng(0)
    label = random.choice([*range(classes + 1), ignored, ignored], (1, 1, 32, 32))
    pred = np.where(random.random(label.shape) < 0.5, label, random.integers(classes, size=label.shape))
    maps = paddle.to_tensor(pred, "int32"), paddle.to_tensor(label, "int64")
    pairs = zip(stock(*maps, classes, ignored), _areas(*maps, classes, ignored))
    return all(are_equal(theirs.numpy(), ours.numpy()) for theirs, ours in pairs)


PATCHES = [
    Patch(
        "paddleseg.utils.metrics",
        "calculate_area",
        "pred label num_classes ignore_index ...",
        _calculate_area,
        "the metric's maps of each class",
        when_on("oversize"),
    )
]
