"""What a failed request proves by itself, in a log that may show nothing else."""

from __future__ import annotations

from collections.abc import Sequence

from ..sizes import GIB
from ..terms import Cause, Phase
from ..trainers.cases import Verdict
from .advice import choices, list_largest, smaller_input
from .evidence import Evidence

__all__ = ["giant_request", "large_array"]

_LARGE_IMAGE = 25_000_000  # pixels
_GIANT = 4 * GIB
_GIANT_IN_TRAINING = 16 * GIB
_CHANNELS = (1, 3, 4)


def large_array(evidence: Evidence) -> Verdict | None:
    """NumPy prints the shape that it could not allocate."""
    images = None if evidence.live else _as_images(evidence.shortage.array_shape)
    if images is None:
        return None
    count, height, width = images
    if height * width >= _LARGE_IMAGE:
        reason = f"That shape fits an image {width} pixels wide and {height} high, which is very large."
        return Verdict(Cause.INPUT_TOO_LARGE, reason, _scale_down(evidence))
    if count > 1 and (evidence.shortage.requested or 0) >= GIB and evidence.phase != Phase.TRAIN:
        reason = f"That shape fits {count} images of {width}x{height} pixels, held all at once."
        return Verdict(Cause.BATCH_TOO_LARGE, reason, "Pass fewer images, pages or frames at a time.")
    return None


def giant_request(evidence: Evidence) -> Verdict | None:
    """A training's batch makes larger tensors than inference does, and a card's size then says more."""
    shortage = evidence.shortage
    may_be_training = evidence.is_training_run or evidence.in_guarded_trainer
    if evidence.live or shortage.is_array or (may_be_training and shortage.capacity):
        return None
    if (shortage.requested or 0) < (_GIANT_IN_TRAINING if may_be_training else _GIANT):
        return None
    reason = "That is one single tensor. The likely cause is an input that reaches the network at a very large size."
    reason += " If it fails on every input, the batch is too large."
    return Verdict(Cause.INPUT_TOO_LARGE, reason, _scale_down(evidence))


def _scale_down(evidence: Evidence) -> str:
    if evidence.phase in (Phase.EVAL, Phase.PREDICT):
        return smaller_input(evidence)
    guard = "For PaddleOCR or PaddleX, paddle_memsafe.enable() runs a large page in bands, or refuses it in time."
    return choices("Scale the image down, or crop it.", list_largest(evidence), None if evidence.phase else guard)


def _as_images(shape: Sequence[int]) -> tuple[int, int, int] | None:
    """The count, the height and the width, if the shape has channels where images do."""
    if len(shape) not in (3, 4):
        return None
    count = shape[0] if len(shape) == 4 else 1
    first, second, third = shape[-3:]
    if first in _CHANNELS:
        return count, second, third
    return (count, first, second) if third in _CHANNELS else None
