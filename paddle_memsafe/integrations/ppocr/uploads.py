"""PaddleOCR 2's reading of files: each is priced before it is decoded, and a PDF is rendered a page at a time."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ...input_costs import Page, PageCosts, Size
from ...runtime import Patch, current, when_on
from ...runtime.service import service
from ...trainers.ppocr.frontend.transforms import det_resize_for_test
from ..shared.deployed.uploads import admit, page_of, require_room
from .pdf_pages import PdfPages

__all__ = ["PATCHES", "call_on_array"]

_SCRIPTS_THAT_ITERATE = ("predict_det.py", "predict_system.py")
_IN_A_SCRIPT = PageCosts()  # the decoding alone: a model admits the page again when it is called


class _Reading(threading.local):
    costs: PageCosts | None = None
    """Those of the pipeline that this thread is inside."""


def _costs_of(detector: Any, copies: int) -> PageCosts:
    resizes = (op for op in getattr(detector, "preprocess_op", ()) if type(op).__name__ == "DetResizeForTest")
    resize = next(resizes, None)
    return PageCosts(copies, None if resize is None else functools.partial(_resized, vars(resize)))


def _resized(options: dict[str, Any], size: Size) -> Size:
    try:
        return det_resize_for_test(size, options)
    except KeyError:  # an unknown limit_type, which stock code reports
        return 0, 0


@contextmanager
def call_on_array(image: object, detector: Any, copies: int) -> Iterator[None]:
    """A call of a model or a system. If no call is open yet, the image is admitted first."""
    is_outermost = service().open_call is None
    with service().call() as call:
        if is_outermost:
            admit(None if call.sample is None else str(call.sample), page_of(image), _costs_of(detector, copies))
        yield


def _read_and_run(costs: PageCosts, image: object, run: Callable[[], Any]) -> Any:
    """A path is admitted in `check_and_read`, since a URL has been downloaded by then."""
    reading = current().state(_Reading)
    if reading.costs:  # the package gives its classes under two names, and each has been patched
        return run()
    service().note_file(image if isinstance(image, str) else None)
    reading.costs = costs
    try:
        with service().call():
            if not isinstance(image, str):
                admit(None, _with_alpha(image) or page_of(image), costs)
            return run()
    finally:
        reading.costs = None


def _ocr(stock: Callable[..., Any], self: Any, img: Any, *args: Any, **kwargs: Any) -> Any:
    """The system and the detector each copy the page. `slice` gives the detector small parts only."""
    options = {**dict(zip(_options_of(stock), args)), **kwargs}
    detects, recognises = bool(options.get("det", True)), bool(options.get("rec", True))
    if detects and recognises and options.get("slice"):
        costs = PageCosts(copies=2)
    else:
        costs = _costs_of(self.text_detector, 2 + recognises) if detects else PageCosts()
    return _read_and_run(costs, img, lambda: stock(self, img, *args, **kwargs))


@functools.cache
def _options_of(ocr: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(ocr).parameters)[2:]


def _structure(stock: Callable[..., Any], self: Any, img: Any, *args: Any, **kwargs: Any) -> Any:
    return _read_and_run(PageCosts(copies=2), img, lambda: stock(self, img, *args, **kwargs))


def _decode(stock: Callable[..., Any], content: bytes) -> Any:
    """Only the decoded image shows for certain whether it has transparency, whose blending takes far more memory."""
    image, costs = stock(content), current().state(_Reading).costs
    if costs and (page := _with_alpha(image)):
        admit(None if service().sample is None else str(service().sample), page, costs)
    return image


def _with_alpha(image: object) -> Page | None:
    if isinstance(image, np.ndarray) and image.shape[2:] == (4,):
        return Page((image.shape[0], image.shape[1]), is_decoded=True, has_alpha=True)
    return None


def _check_and_read(stock: Callable[..., Any], img_path: str) -> Any:
    """Each script calls this for each file, before it runs a model."""
    name, costs = str(img_path), current().state(_Reading).costs
    service().note_file(name)
    stock = inspect.unwrap(stock)  # the package's copy of this function may have been patched twice
    if name[-3:].lower() == "pdf":
        pages = PdfPages(stock, img_path, costs or _IN_A_SCRIPT)
        caller = os.path.basename(sys._getframe(2).f_code.co_filename)  # beyond the patch's dispatcher
        return pages if costs or caller in _SCRIPTS_THAT_ITERATE else pages.all_at_once(), False, True
    if costs:
        admit(name, page_of(img_path, has_second_decoder=True), costs)
    elif page := page_of(img_path):
        require_room(name, page, _IN_A_SCRIPT)
    return stock(img_path)


_patch = functools.partial(Patch, protects="large uploads", when=when_on("enable"))
_reading = functools.partial(
    _patch, target="check_and_read", parameters="img_path", wrapper=_check_and_read, uses="range page_count"
)
PATCHES = [_reading("ppocr.utils.utility")]
for _module in ("paddleocr.paddleocr", "paddleocr"):  # the second is its name in a checkout
    PATCHES += [
        _reading(_module, optional=True),
        _patch(_module, "PaddleOCR.ocr", "self img ...", _ocr, optional=True),
        _patch(_module, "PPStructure.__call__", "self img ...", _structure, optional=True),
        _patch(_module, "img_decode", "content", _decode, optional=True),
    ]
