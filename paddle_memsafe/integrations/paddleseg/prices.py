"""Prices an inference, whose network may see far fewer pixels than its output has."""

from __future__ import annotations

import weakref
from typing import Any

from ...probes.budget import allowance
from ...runtime import current, settings
from ...sizes import format_bytes
from ...terms import Refusal
from ..frameworks.paddle.amp import is_amp_on
from ..frameworks.paddle.experiments import experimenting
from ..frameworks.paddle.measuring import current_memory
from ..frameworks.paddle.networks import current_sample
from .classes import Inference

__all__ = ["priced_as", "require_room_for_logits"]

_BLANK_SIDE = 64


class _Models:
    def __init__(self) -> None:
        self.classes: weakref.WeakKeyDictionary[Any, int | None] = weakref.WeakKeyDictionary()


def priced_as(call: Inference) -> tuple[Any, int]:
    """The `image` and the `least_pixels` of a `NetworkCall`.

    If the steps after the network fit, only what the network sees counts. If not, every pixel of the output counts.
    """
    image = call.arguments["im"]
    if not call.arguments["is_slide"]:
        is_enlarged = call.pixels > _pixels_of(image)
        # An augmentation holds logits while the network runs, so each of the two gets half of the room.
        shares = 2 if call.is_augmented else 1
        return image, shares * _pixels_of(image) if is_enlarged and _logits_fit(call, shares) else call.pixels
    if not _logits_fit(call, shares=2):
        return image, 2 * call.pixels  # windows are added up outside Paddle's allocator
    width, height = call.arguments["crop_size"]
    window = image[:, :, :height, :width]
    return window, 2 * _pixels_of(window)


def require_room_for_logits(call: Inference) -> None:
    """For a call that must make the logits of all classes. The network's guard sees only those that it returns."""
    allowed = allowance(current_memory(), settings().budget)
    if allowed.can_just_try or call.only_crops or call.is_channels_last:
        return
    classes = _classes_of_model(call) or 0
    if (needed := classes * call.pixels * (2 if is_amp_on() else 4)) > allowed.utmost:
        problem = (
            f"{current_sample() or 'An input'} needs {format_bytes(needed)} for the logits of {classes} classes, and "
            f"the budget is {format_bytes(allowed.bytes)}. They are all made with --auc_roc, with --use_multilabel, "
            "and for code that may read them"
        )
        raise allowed.exceeded(problem, needed, Refusal.NOTHING_FITS)


def _pixels_of(image: Any) -> int:
    return int(image.shape[0] * image.shape[2] * image.shape[3])


def _logits_fit(call: Inference, shares: int) -> bool:
    allowed = allowance(current_memory(), settings().budget)
    if allowed.can_just_try:  # stock's way is tried first at any price, and nothing should run before it
        return False
    classes = _classes_of_model(call)
    return classes is not None and shares * call.bytes_after_network(classes) <= min(allowed.bytes, allowed.limit.free)


def _classes_of_model(call: Inference) -> int | None:
    model, known = call.arguments["model"], current().state(_Models).classes
    if model not in known:
        known[model] = _count_classes(model, call.arguments["im"])
    return known[model]


def _count_classes(model: Any, image: Any) -> int | None:
    """None for a model that fails on a small image."""
    import paddle

    try:
        with experimenting(model):
            return int(
                model.forward(paddle.zeros([1, image.shape[1], _BLANK_SIDE, _BLANK_SIDE], image.dtype))[0].shape[1]
            )
    except Exception:
        return None
