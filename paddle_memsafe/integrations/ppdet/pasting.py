"""Turn small masks into a model's `mask` output, as the `paste` setting asks. Every mask head ends here."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...masks import RleMasks, paste_capped_rle, paste_dense, paste_masks_rle, to_numpy
from ...masks.inputs import checked_size
from ...probes.budget import allowance
from ...probes.host import HostMemory
from ...runtime import Patch, current, is_on, settings
from ...settings import Paste
from ...sizes import format_bytes
from ...terms import Refusal

__all__ = [
    "POST_PROCESS",
    "Instances",
    "blank_instance",
    "dense_output",
    "is_placeholder",
    "mask_output",
    "paste_mode",
    "paste_patch",
    "pasting_as",
]

POST_PROCESS = "ppdet.modeling.post_process"
_LEAST_WORKING_BYTES = 4096


@dataclass(frozen=True)
class Instances:
    """Some or all of the detections of one image."""

    masks: np.ndarray
    boxes: np.ndarray
    size: tuple[int, int]
    input_size: tuple[int, int] | None = None
    """The image's size inside the network, where `cap` pastes."""


def is_placeholder(boxes: Any) -> bool:
    """Whether `[N, 6]` results are the one row of zeros that stock returns for an image with no detection."""
    return len(boxes) == 1 and not to_numpy(boxes).any()


def blank_instance(size: Any) -> Instances:
    """The empty mask that goes with that placeholder."""
    return Instances(np.zeros((1, 1, 1), np.float32), np.zeros((1, 4)), checked_size(size))


class _Override(threading.local):
    mode: Paste | None = None


@contextmanager
def pasting_as(mode: Paste) -> Iterator[None]:
    """In this thread, paste in this mode whatever the settings say. For comparisons with stock."""
    override = current().state(_Override)
    before, override.mode = override.mode, mode
    try:
        yield
    finally:
        override.mode = before


def paste_mode() -> Paste:
    return current().state(_Override).mode or settings().paste


def _is_pasting() -> bool:
    """Whether to replace a stock paste now. A static graph is always built from stock code."""
    import paddle

    return is_on("paste") and paste_mode() is not Paste.OFF and paddle.in_dynamic_mode()


paste_patch = functools.partial(Patch, when=_is_pasting, in_model=True)


def mask_output(images: Iterable[Instances], threshold: float, dtype: str, on_cpu: bool = False) -> Any:
    """The masks of a batch: `RleMasks`, or for `paste: chunk` the stock tensor."""
    mode = paste_mode()
    if mode is Paste.CHUNK:
        return dense_output(list(images), threshold, dtype, on_cpu)
    rles = []
    for image in images:
        if mode is Paste.CAP and image.input_size:
            rles += paste_capped_rle(image.masks, image.boxes, image.size, image.input_size, threshold)
        else:
            rles += paste_masks_rle(image.masks, image.boxes, image.size, threshold)
    return RleMasks(rles, dtype)


def dense_output(images: Sequence[Instances], threshold: float | None, dtype: str, on_cpu: bool) -> Any:
    """An `[N, height, width]` tensor, padded with -1 where an image is smaller than the largest."""
    import paddle

    shape = (sum(len(image.masks) for image in images), *np.max([image.size for image in images], axis=0).tolist())
    needed = math.prod(shape) * np.dtype(dtype).itemsize
    allowed = allowance(HostMemory(), settings().budget)
    too_large = allowed.exceeded(
        f"{shape[0]} dense masks of {shape[1]}x{shape[2]} take {format_bytes(needed)}, which does not fit in memory. "
        "Use memsafe.paste=rle and read the model's `mask` output: the masks are the same, and never dense.",
        needed,
        Refusal.DENSE_MASKS,
    )
    if needed > allowed.limit.free:  # the budget limits the working memory, and not the result that was asked for
        raise too_large
    working_bytes = max(_LEAST_WORKING_BYTES, min(allowed.bytes, (allowed.limit.free - needed) // 2))
    try:
        dense = np.zeros(shape, dtype)
        start = 0
        for image in images:
            planes = dense[start : start + len(image.masks)]
            height, width = image.size
            if dense.dtype.kind not in "ub":
                planes[:, height:] = planes[:, :, width:] = -1
            paste_dense(image.masks, image.boxes, planes[:, :height, :width], threshold, working_bytes)
            start += len(planes)
        if dense.size and (on_cpu or paddle.get_device() == "cpu"):
            return paddle.Tensor(value=dense, place=paddle.CPUPlace(), zero_copy=True)
        return paddle.to_tensor(dense)
    except MemoryError:
        raise too_large from None
