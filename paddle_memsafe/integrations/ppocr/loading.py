"""In PaddleOCR's loader: bounds a resize before it allocates, and notices samples that get replaced."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ...costs import Network, is_blown_up
from ...findings import Finding
from ...guards.tiles import capped_size
from ...log import log
from ...monitor.channel import Channel
from ...monitor.messages import InputCapped, SampleReplaced
from ...probes.budget import Allowance, allowance
from ...probes.host import HostMemory
from ...runtime import Patch, current, settings, when_on
from ...scan.config import Config
from ...scan.frontends.ppocr.datasets import detector_of
from ...scan.frontends.ppocr.transforms import det_resize_for_test
from ...settings import Oversize
from ...terms import Code, Phase, Refusal, SampleName, Severity
from ..paddle.measuring import current_memory
from ..samples import sample_name
from ..tally import Event
from .run import ocr_run

__all__ = ["PATCHES", "report_sample", "set_limits"]

_PREPARING = 64  # bytes a pixel: normalising, collating and queueing each hold float32 copies
_ALWAYS_ALLOWED = 4_000_000  # pixels. A resize to no more than this is never changed


def report_sample(code: Code, message: str, sample: SampleName | None) -> None:
    """Warn once about a sample, from inside the loader."""
    finding = Finding(code, Severity.WARNING, message, "paddle-memsafe scan -c CONFIG", sample)
    current().reporter.report_from_loader(finding, current().origin())


@dataclass(frozen=True)
class _Limits:
    """What a resize must respect. A worker cannot read the GPU, so the trainer's process works this out."""

    host: Allowance
    workers: int
    device: Allowance
    network: Network

    @classmethod
    def now(cls, workers: int = 0) -> _Limits:
        network = detector_of(Config(dict(ocr_run().config)))
        return cls(allowance(HostMemory()), workers, allowance(current_memory(), settings().budget), network)

    @property
    def host_pixels(self) -> int:
        """The most that a worker can prepare."""
        return self.host.per_worker(self.workers) // _PREPARING

    @property
    def network_pixels(self) -> int:
        """About how many the network can take whole."""
        return self.network.pixels_within(self.device.device, self.device.bytes)

    def exceeded_by(self, pixels: int) -> tuple[Allowance, int]:
        """The allowance that an input of this size does not fit in, and the bytes that it needs there."""
        if pixels > self.host_pixels:
            return replace(self.host, bytes=self.host.per_worker(self.workers)), pixels * _PREPARING
        return self.device, self.network.peak(self.device.device, pixels)


def set_limits(loader: Any) -> None:
    """Give the loader's resize its limits, before workers copy it."""
    for op in getattr(getattr(loader, "dataset", None), "ops", ()):
        if type(op).__name__ == "DetResizeForTest":
            op.memsafe_limits = _Limits.now(getattr(loader, "num_workers", 0))


def _resize(stock: Callable[..., Any], self: Any, data: dict[str, Any]) -> Any:
    source = data["image"].shape[:2]
    size = det_resize_for_test(source, vars(self))
    pixels = size[0] * size[1]
    if pixels <= _ALWAYS_ALLOWED:
        return stock(self, data)
    limits = getattr(self, "memsafe_limits", None) or _Limits.now()
    max_pixels = limits.host_pixels
    # Enlarging that much adds nothing to read, so it is not worth the time, unless the exact result was asked for.
    if is_blown_up(source, size) and settings().oversize is not Oversize.BAND:
        max_pixels = min(max_pixels, max(limits.network_pixels, _ALWAYS_ALLOWED, source[0] * source[1]))
    if pixels <= max_pixels:
        return stock(self, data)
    _report_or_refuse_cap(data, size, *limits.exceeded_by(pixels))
    fixed_size = copy.copy(self)
    fixed_size.resize_type, fixed_size.keep_ratio = 1, False
    fixed_size.image_shape = capped_size(size, max(max_pixels, _ALWAYS_ALLOWED))
    return stock(fixed_size, data)


def _report_or_refuse_cap(data: dict[str, Any], size: tuple[int, int], allowed: Allowance, needed: int) -> None:
    """Count or log that the image will not be resized to `size`. With `oversize: error` or `band`, raise instead."""
    run = ocr_run()
    if "img_path" in data:  # in a data set, which would swallow an exception; the model's guard raises it
        Channel.shared().send(InputCapped(current().origin(), data["img_path"], needed, allowed.device, allowed.bytes))
    elif settings().oversize in (Oversize.ERROR, Oversize.BAND):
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
