"""Checks what a mask head's wrapper made, and runs stock code instead if the result cannot be trusted.

A wrapper relies on how stock code works inside. A new release or a fork can change that and keep the same signature,
so recognising the code when it is patched is not enough. Every call's masks are checked against its boxes, and before
the first result is used, the wrapper and stock code must give the same masks for a small sample.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...masks import RleMasks
from ...pricing import paste_bytes
from ...runtime import Patch, UnrecognisedCode, current, report_unprotected
from ...settings import Paste
from ...shortages import shortage_of
from ...terms import DeviceKind, Guard, Protection
from ...trainers.ppdet.costs import MASK_HEADS, UNKNOWN_HEAD
from ..shared.comparing import agrees_with_stock, is_known_to_differ, options_of
from .pasting import paste_mode, paste_patch, pasting_as
from .small_inputs import in_full_precision, is_same_output

__all__ = ["DENSE_MASKS", "HeadResult", "call_on_copies", "expect", "head_patch"]

DENSE_MASKS = "a mask head returns dense masks"
"""The key in `Notices` that keeps the metric from repeating a head's warning."""


@dataclass(frozen=True)
class HeadResult:
    """What a wrapper would return, and the facts that its masks must agree with."""

    outputs: Any
    """The return value, in the form of stock's."""
    masks: Any
    """The `[N, height, width]` masks among the outputs."""
    box_count: int
    """The number of boxes that stock code chose, in the whole batch."""
    counts: Sequence[int]
    """The number of boxes of each image."""
    sizes: Sequence[tuple[int, int]]
    """The height and width that each image's masks must have."""


@dataclass(frozen=True)
class _Head:
    target: str
    protects: str
    wrapper: Callable[..., HeadResult | None]
    sample: Callable[..., tuple[Any, ...]] | None


def head_patch(
    module: str,
    target: str,
    parameters: str,
    wrapper: Callable[..., HeadResult | None],
    protects: str,
    sample: Callable[..., tuple[Any, ...]] | None = None,
    **options: Any,
) -> Patch:
    """A `Patch` for a method that enlarges masks. Its wrapper returns None for a call that stock code should handle.

    `sample` takes the arguments of a real call, and returns those of a small one, the same each time. If the wrapper
    and stock code disagree on those, stock code runs from then on, with one warning.

    Stock code also runs, with one warning, if the wrapper's masks do not match its boxes or the wrapper raises.
    Running out of memory is the exception: stock code needs more, so that error passes through.
    """
    checked = functools.partial(_run_checked, _Head(target, protects, wrapper, sample))
    return paste_patch(module, target, parameters, checked, protects, guard=Protection.MASKS, **options)


def expect(condition: object, otherwise: str) -> None:
    """State something that a wrapper relies on. If it is false, stock code runs and the warning quotes `otherwise`."""
    if not condition:
        raise UnrecognisedCode(otherwise)


def call_on_copies(stock: Callable[..., Any], *args: Any) -> Any:
    """Call stock code on copies of the tensors in `args`. Wrappers must call it in no other way.

    Stock code may change its inputs in place, and a fallback needs them as they were.
    """
    return stock(*_copied(args))


def _copied(value: Any) -> Any:
    import paddle

    if type(value) in (tuple, list):
        return type(value)(_copied(item) for item in value)
    return value.clone() if isinstance(value, paddle.Tensor) else value


def _run_checked(head: _Head, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    is_method = "." in head.target
    mode = Paste.CHUNK if paste_mode() is Paste.CHUNK else Paste.RLE  # `cap` differs on purpose, in its last step only
    use = (stock, mode, options_of(args[0]) if is_method else None)
    if not is_known_to_differ(use):
        result = _checked_result(head, stock, *args, **kwargs)
        if result is None:
            return stock(*args, **kwargs)
        if agrees_with_stock(use, lambda: _agrees_on_sample(head, mode, stock, *args, **kwargs)):
            _count_saving(head.target, result)
            return result.outputs
    is_first = current().notices.is_new(DENSE_MASKS)
    if is_method or is_first:
        raise UnrecognisedCode("it gave other masks than the guard on a small input")
    return stock(*args, **kwargs)  # `paste_mask`, for a head that has been named for the same difference


def _checked_result(head: _Head, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> HeadResult | None:
    try:
        result = head.wrapper(stock, *args, **kwargs)
        if result is not None:
            _check(result)
    except Exception as error:
        if shortage_of(error):
            raise
        _report_fallback(head.target, head.protects, error)
        return None
    return result


def _agrees_on_sample(head: _Head, mode: Paste, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> bool:
    if head.sample is None:
        return True
    with in_full_precision():
        with pasting_as(Paste.OFF):
            expected = stock(*head.sample(*args, **kwargs))
        with pasting_as(mode):
            found = head.wrapper(stock, *head.sample(*args, **kwargs))
    return found is None or is_same_output(found.outputs, expected)


def _count_saving(target: str, result: HeadResult) -> None:
    import paddle

    head = MASK_HEADS.get(target.partition(".")[0], UNKNOWN_HEAD)
    device = DeviceKind.CPU if paddle.get_device() == "cpu" else DeviceKind.GPU
    pixels = max((count * math.prod(size) for count, size in zip(result.counts, result.sizes)), default=0)
    kept = 0 if isinstance(result.masks, RleMasks) else head.output * pixels
    current().reporter.guard_acted(Guard.PASTED, paste_bytes(head, device, 1, int(pixels)) - int(kept))


def _check(result: HeadResult) -> None:
    masks, boxes = result.masks, result.box_count
    expect(len(masks) == boxes, f"{len(masks)} masks for {boxes} boxes")
    expect(sum(result.counts) == boxes, f"{boxes} boxes, but the counts per image are {list(result.counts)}")
    if isinstance(masks, RleMasks):
        found = np.reshape([rle["size"] for rle in masks.rles], (-1, 2))
        expected = np.repeat(result.sizes, result.counts, axis=0)
    else:  # one tensor, padded to the largest image
        found = masks.shape[1:]
        expected = np.max(result.sizes, axis=0)
    expect(np.array_equal(found, expected), "the masks do not have the size of their images")


def _report_fallback(target: str, protects: str, error: Exception) -> None:
    current().patcher.note_fallback(target)
    current().notices.is_new(DENSE_MASKS)
    if current().notices.is_new(f"fallback in {target}"):  # the reason may differ from batch to batch
        reason = str(error) if isinstance(error, UnrecognisedCode) else f"{type(error).__name__}: {error}"
        first_line = reason.partition("\n")[0]
        report_unprotected(
            f"The guard on {target} could not give a checked result ({first_line}), so stock code runs. "
            f"Unprotected: {protects}."
        )
