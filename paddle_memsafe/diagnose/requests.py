"""What a failed request proves by itself, in a log that may show nothing else."""

from __future__ import annotations

from collections.abc import Sequence

from ..shortages import Reporter
from ..sizes import GIB, MIB
from ..terms import Cause, Phase
from ..trainers.cases import Verdict
from .advice import GUARD_A_PIPELINE, choices, list_largest, smaller_input
from .evidence import Evidence

__all__ = ["giant_request", "large_array", "large_image"]

_LARGE_IMAGE = 25_000_000  # pixels
_GIANT = 4 * GIB
_GIANT_IN_TRAINING = 16 * GIB
_CHANNELS = (1, 3, 4)
_LARGE_FOR_OPENCV = 512 * MIB
_LINE_HEIGHTS = (32, 48)
_LONG_LINE = 10_000  # pixels
_CHARACTER_CLASSES = (6625, 18385)  # of PP-OCR's Chinese recognisers
_SHORTEST_SIDE = 500  # pixels; an axis below this is more likely one of features
_FEWER_LINES = "Lower the recogniser's batch size (rec_batch_num or text_recognition_batch_size), and split long lines."


def large_array(evidence: Evidence) -> Verdict | None:
    """NumPy prints the shape that it could not allocate."""
    shape = evidence.shortage.array_shape
    if evidence.live or not shape:
        return None
    images = _as_images(shape)
    if images is None:
        return _other_array(evidence) if (evidence.shortage.requested or 0) >= GIB else None
    count, height, width = images
    if height in _LINE_HEIGHTS and width >= _LONG_LINE:
        reason = f"That shape fits a batch of text lines, each padded to the longest, of {width} pixels."
        return Verdict(Cause.INPUT_TOO_LARGE, reason, _FEWER_LINES)
    if height * width >= _LARGE_IMAGE:
        reason = f"That shape fits an image {width} pixels wide and {height} high, which is very large."
        return Verdict(Cause.INPUT_TOO_LARGE, reason, _scale_down(evidence))
    if count > 1 and (evidence.shortage.requested or 0) >= GIB and evidence.phase != Phase.TRAIN:
        reason = f"That shape fits {count} images of {width}x{height} pixels, held all at once."
        return Verdict(Cause.BATCH_TOO_LARGE, reason, "Pass fewer images, pages or frames at a time.")
    return None


def _other_array(evidence: Evidence) -> Verdict | None:
    """For an array of a gigabyte or more that has no axis of colours."""
    shape = evidence.shortage.array_shape
    if len(shape) == 3 and shape[2] in _CHARACTER_CLASSES:
        reason = f"That shape fits a recogniser's scores for {shape[0]} text lines, each padded to the longest."
        return Verdict(Cause.INPUT_TOO_LARGE, reason, _FEWER_LINES)
    if len(shape) not in (2, 3) or min(shape[-2:]) < _SHORTEST_SIDE or max(shape[-2:]) > 10 * min(shape[-2:]):
        return None
    maps = f"{shape[0]} masks or maps" if len(shape) == 3 else "a map"
    reason = f"That shape fits {maps} of an image {shape[-1]} pixels wide and {shape[-2]} high."
    return Verdict(Cause.INPUT_TOO_LARGE, reason, _scale_down(evidence))


def large_image(evidence: Evidence) -> Verdict | None:
    shortage = evidence.shortage
    if evidence.live or shortage.reporter is not Reporter.OPENCV or (shortage.requested or 0) < _LARGE_FOR_OPENCV:
        return None
    reason = "OpenCV asked for that much for one image. The file is huge, or a step enlarged it."
    return Verdict(Cause.INPUT_TOO_LARGE, reason, _scale_down(evidence))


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
    guard = None if evidence.phase or evidence.is_training_run else GUARD_A_PIPELINE
    return choices("Scale the image down, or crop it.", list_largest(evidence), guard)


def _as_images(shape: Sequence[int]) -> tuple[int, int, int] | None:
    """The count, the height and the width, if the shape has channels where images do."""
    if len(shape) not in (3, 4):
        return None
    count = shape[0] if len(shape) == 4 else 1
    first, second, third = shape[-3:]
    if first in _CHANNELS:
        return count, second, third
    return (count, first, second) if third in _CHANNELS else None
