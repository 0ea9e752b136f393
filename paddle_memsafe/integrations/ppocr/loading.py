"""In PaddleOCR's loader: bounds a resize before it allocates, and notices samples that get replaced."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable
from typing import Any

from ...costs import is_blown_up
from ...errors import BudgetError, log
from ...findings import Finding
from ...guards.tiles import capped_size
from ...monitor.board import Board
from ...probes.device import Device
from ...scan.config import Config
from ...scan.frontends.ppocr.datasets import detector_of
from ...scan.frontends.ppocr.transforms import det_resize_for_test
from ...settings import Budget
from .. import state
from ..patching import Patch
from ..samples import sample_name
from ..watching import report_once
from .job import job

__all__ = ["PATCHES", "set_limits"]

_PREPARING = 64  # bytes a pixel: normalising, collating and queueing each hold float32 copies
_STRIP_PIXELS = 4_000_000


def set_limits(loader: Any) -> None:
    """Tell the loader's resize, before workers copy it, what only this process can find out."""
    for op in getattr(getattr(loader, "dataset", None), "ops", ()):
        if type(op).__name__ == "DetResizeForTest":
            op.memsafe_limits = _limits(getattr(loader, "num_workers", 0))


def _limits(workers: int) -> tuple[int, int]:
    """The most pixels that the host can prepare, and about how many the network can take."""
    device = Device()
    host, room = device.host.room(), device.room()
    network = detector_of(Config(dict(job.config)))
    budget = state.settings().budget.resolve(room.total, room.free)
    # An rlimit is each worker's own; RAM is shared between them.
    share = Budget().resolve(host.total, host.free) // (1 if host.source.startswith("RLIMIT") else max(1, workers))
    return share // _PREPARING, network.pixels_within(device.kind, budget)


def _resize(stock: Callable[..., Any], self: Any, data: dict[str, Any]) -> Any:
    source = data["image"].shape[:2]
    size = det_resize_for_test(source, vars(self))
    pixels = size[0] * size[1]
    if pixels <= _STRIP_PIXELS:
        return stock(self, data)
    host_most, fitting = getattr(self, "memsafe_limits", None) or _limits(0)
    most = host_most
    if is_blown_up(source, size):  # enlarging that much adds nothing to read, so it is not worth tiling
        most = min(most, max(fitting, _STRIP_PIXELS, source[0] * source[1]))
    if pixels <= most:
        return stock(self, data)
    if "img_path" in data:  # in a data set, which would swallow an exception
        Board.shared().post("tally", event="capped", sample=data["img_path"])
    elif state.settings().oversize == "error":
        raise BudgetError(
            f"{job.watch.sample} would be resized to {size[1]}x{size[0]}, and memsafe.oversize is error",
            device="cpu" if pixels > host_most else Device().kind,
        )
    elif job.inferring:
        job.tally.add("capped", job.watch.sample)
    else:
        log.warning(f"a {source[1]}x{source[0]} image was capped: at {size[1]}x{size[0]} it would not fit in memory")
    fixed = copy.copy(self)
    fixed.resize_type, fixed.keep_ratio, fixed.image_shape = 1, False, capped_size(size, max(most, _STRIP_PIXELS))
    return stock(fixed, data)


_loading = threading.local()


def _get_item(stock: Callable[..., Any], self: Any, idx: Any) -> Any:
    """Stock answers a sample that fails by calling itself for another."""
    failed = getattr(_loading, "index", None)
    if failed is not None:
        sample = sample_name(self, failed)
        if getattr(self, "mode", None) == "train":
            message = "It could not be loaded, and another sample was used in its place."
            report_once(Finding("sample-replaced", "warning", message, "paddle-memsafe scan -c CONFIG", sample))
        else:
            Board.shared().post("tally", event="replaced", sample=sample)
    _loading.index = idx
    try:
        return stock(self, idx)
    finally:
        _loading.index = None


PATCHES = [
    Patch(
        "ppocr.data.imaug.operators",
        "DetResizeForTest.__call__",
        "self data",
        _resize,
        "resizing very thin or very large images",
        state.active("oversize"),
        "resize_type resize_image_type1",
    ),
    *(
        Patch(module, f"{name}.__getitem__", "self idx", _get_item, "naming replaced samples", state.active("enable"))
        for module, name in (("ppocr.data.simple_dataset", "SimpleDataSet"), ("ppocr.data.lmdb_dataset", "LMDBDataSet"))
    ),
]
