"""In PaddleOCR's loader: bounds a resize before it allocates, and notices samples that get replaced."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable
from typing import Any

from ...findings import Finding
from ...guards.policy import allows_inexact
from ...guards.resize_limit import ALWAYS_ALLOWED, ResizeLimits
from ...log import log
from ...monitor.channel import Channel
from ...monitor.messages import InputCapped, SampleReplaced
from ...probes.budget import Allowance, allowance
from ...probes.host import HostMemory
from ...runtime import Patch, current, settings, when_on
from ...scan.config import Config
from ...terms import Code, Phase, Refusal, SampleName, Severity
from ...trainers.ppocr.frontend.datasets import detector_of
from ...trainers.ppocr.frontend.transforms import det_resize_for_test
from ..frameworks.paddle.measuring import current_memory
from ..frameworks.paddle.protocols import DataLoader
from ..shared.samples import sample_name
from ..shared.tally import Event
from .run import ocr_run

__all__ = ["PATCHES", "report_sample", "set_limits", "with_fixed_size"]


def report_sample(code: Code, message: str, sample: SampleName | None) -> None:
    """Warn once about a sample, from inside the loader."""
    finding = Finding(code, Severity.WARNING, message, "paddle-memsafe scan -c CONFIG", sample)
    current().reporter.report_from_loader(finding, current().origin())


def _limits(workers: int = 0) -> ResizeLimits:
    network = detector_of(Config(dict(ocr_run().config)))
    return ResizeLimits(allowance(HostMemory()), allowance(current_memory(), settings().budget), network, workers)


def set_limits(loader: DataLoader) -> None:
    """Give the loader's resize its limits, before workers copy it. A worker could not read the GPU."""
    for op in getattr(getattr(loader, "dataset", None), "ops", ()):
        if type(op).__name__ == "DetResizeForTest":
            op.memsafe_limits = _limits(getattr(loader, "num_workers", 0))


def with_fixed_size(resize: Any, size: tuple[int, int]) -> Any:
    """A copy of a `DetResizeForTest` that gives every image this height and width."""
    resize = copy.copy(resize)
    resize.resize_type, resize.keep_ratio, resize.image_shape = 1, False, size
    return resize


def _resize(stock: Callable[..., Any], self: Any, data: dict[str, Any]) -> Any:
    source = data["image"].shape[:2]
    size = det_resize_for_test(source, vars(self))
    if size[0] * size[1] <= ALWAYS_ALLOWED or hasattr(self, "memsafe_is_limited"):
        return stock(self, data)
    limits = getattr(self, "memsafe_limits", None) or _limits()
    limited = limits.limited_size(source, size, settings().oversize)
    if limited is None:
        return stock(self, data)
    _report_or_refuse_cap(data, size, *limits.exceeded_by(size))
    return stock(with_fixed_size(self, limited), data)


def _report_or_refuse_cap(data: dict[str, Any], size: tuple[int, int], allowed: Allowance, needed: int) -> None:
    """Count or log that the image will not be resized to `size`. With `oversize: error` or `band`, raise instead."""
    run = ocr_run()
    if "img_path" in data:  # in a data set, which would swallow an exception; the model's guard raises it
        Channel.shared().send(InputCapped(current().origin(), data["img_path"], needed, allowed.device, allowed.bytes))
    elif not allows_inexact(settings().oversize):
        message = f"{run.loop.sample or 'An image'} would be resized to {size[1]}x{size[0]}, and memsafe.oversize is {settings().oversize}"
        raise allowed.exceeded(message, needed, Refusal.NOT_ALLOWED)
    elif run.phase is Phase.PREDICT:
        run.tally.add(Event.CAPPED, run.loop.sample)
    else:
        height, width = data["image"].shape[:2]
        log.warning(f"a {width}x{height} image was capped: at {size[1]}x{size[0]} it would not fit in memory")


class _Loading(threading.local):
    index: Any = None
    """What this thread's data set has been asked for, and has not yet returned."""


def _get_item(stock: Callable[..., Any], self: Any, idx: Any) -> Any:
    """Stock answers a sample that fails by calling itself for another."""
    loading = current().state(_Loading)
    if loading.index is not None:
        failed = sample_name(self, loading.index)
        if getattr(self, "mode", None) == Phase.TRAIN:
            message = "It could not be loaded, and another sample was used in its place."
            report_sample(Code.SAMPLE_REPLACED, message, failed)
        else:
            Channel.shared().send(SampleReplaced(current().origin(), failed))
    loading.index = idx
    try:
        return stock(self, idx)
    finally:
        loading.index = None


PATCHES = [
    Patch(
        "ppocr.data.imaug.operators",
        "DetResizeForTest.__call__",
        "self data",
        _resize,
        "resizing very thin or very large images",
        when_on("oversize"),
        "resize_type resize_image_type1",
    ),
    *(
        Patch(module, f"{name}.__getitem__", "self idx", _get_item, "naming replaced samples", when_on("enable"))
        for module, name in (("ppocr.data.simple_dataset", "SimpleDataSet"), ("ppocr.data.lmdb_dataset", "LMDBDataSet"))
    ),
]
