"""PaddleX's reading of files. Each page is priced before it is decoded, and each batch claims its memory.

A sampler keeps PaddleX's lock on PDFium while its batch is worked on. So a thread that holds a claim must never go on to
open a PDF: the lock's holder may be waiting for that claim.
"""

from __future__ import annotations

import functools
import io
import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image

from ...input_costs import DECODED, PADDLEX, Page, PageCosts, pdfium_page, pillow_page
from ...runtime import Patch, current, settings, when_on
from ...runtime.service import ServiceCall, service
from ...settings import Budget
from ...trainers.ppocr.frontend.transforms import det_resize_for_test
from ..shared.deployed.queues import hold_input
from ..shared.deployed.uploads import admit, page_name, page_of, require_room

__all__ = ["PATCHES"]

_LIMITS = ("limit_side_len", "limit_type", "max_side_limit")
_DONE = object()


@dataclass
class _Intake:
    """The reading of one input, which may be many files."""

    costs: PageCosts
    claims_each_page: bool
    """Whether a page's memory is claimed before it is rendered. Otherwise its batch is claimed once it is complete."""
    file: str | None = None
    rendered: int = 0
    """Bytes of the pages that are kept together with the next."""

    def before_rendering(self, index: int, page: Page) -> None:
        name = page_name(self.file, index)
        # Without a budget, those pages are already missing from what is free.
        require_room(name, page, self.costs, beside=0 if settings().budget == Budget() else self.rendered)
        self.rendered += DECODED * page.pixels
        if self.claims_each_page and (call := service().open_call):
            service().note_file(name)
            current().state(_Thread).claimed_for = call
            hold_input(self.costs.price(page))


class _Thread(threading.local):
    intake: _Intake | None = None
    """Set while this thread is inside a sampler."""
    costs: PageCosts = PADDLEX
    """For the next sampler that starts."""
    ready: Any = None
    """A batch that the next sampler is to give, in place of its own."""
    claimed_for: ServiceCall | None = None
    hands_on: bool = False
    """Whether the next sampler's batches go to other threads. They make the claims, and would wait for this one's."""


@contextmanager
def _with_state(name: str, value: object) -> Iterator[None]:
    """A generator may go on in another thread, so no such block may hold a `yield`."""
    state = current().state(_Thread)
    before = getattr(state, name)
    setattr(state, name, value)
    try:
        yield
    finally:
        setattr(state, name, before)


def _started_with(name: str, value: object, results: Iterator[Any]) -> Iterator[Any]:
    with _with_state(name, value):
        first = [next(results, _DONE)]
    if first[0] is not _DONE:
        yield first.pop()  # so that this frame does not keep the first page
        yield from results


def _costs_of(owner: object, options: Mapping[str, Any], prefix: str) -> PageCosts:
    """With the text detector's resizing, if `owner` has one. A call's own options come first."""
    limits = {key: options.get(prefix + key) or getattr(owner, prefix + key, None) for key in _LIMITS}
    if not limits["limit_side_len"] or limits["limit_type"] not in ("min", "max", "resize_long"):
        return PADDLEX
    given = {key: value for key, value in limits.items() if value}
    return replace(PADDLEX, resize=functools.partial(det_resize_for_test, options=given))


def _predict(stock: Callable[..., Any], self: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    """A limit that is given by position is not seen, so the detector's input is then left out of the price."""
    if vars(self).get("_multi_device_inference"):
        return _started_with("hands_on", True, iter(stock(self, *args, **kwargs)))
    pipeline = vars(self).get("_pipeline")
    reader = getattr(pipeline, "general_ocr_pipeline", pipeline)
    costs = PADDLEX if len(args) > 1 else _costs_of(reader, kwargs, "text_det_")
    return _started_with("costs", costs, iter(stock(self, *args, **kwargs)))


def _apply(stock: Callable[..., Any], self: Any, input: Any, **kwargs: Any) -> Iterator[Any]:
    """Stock would sample inside the model's lock. Here each batch is admitted first, and then handed to stock."""

    def results() -> Iterator[Any]:
        for batch in _started_with("costs", _costs_of(self, kwargs, ""), self.batch_sampler(input)):
            yield from _started_with("ready", batch, iter(stock(self, input, **kwargs)))

    if type(self.batch_sampler).__name__ != "ImageBatchSampler":
        return iter(stock(self, input, **kwargs))
    return service().each_result(results())


def _sample(stock: Callable[..., Generator[Any, None, None]], self: Any, inputs: Any) -> Iterator[Any]:
    state = current().state(_Thread)
    if state.ready is not None:
        batch, state.ready = state.ready, None
        yield batch
        return
    if state.intake:  # the files of a folder
        yield from stock(self, inputs)
        return
    intake, may_claim = _Intake(state.costs, claims_each_page=False), not state.hands_on
    with closing(stock(self, inputs)) as batches:  # a refusal must not leave PDFium locked
        while True:
            call = service().open_call
            is_first = call is None or current().state(_Thread).claimed_for is not call
            intake.claims_each_page, intake.rendered = may_claim and is_first and self.batch_size == 1, 0
            with _with_state("intake", intake):
                batch = next(batches, _DONE)
            if batch is _DONE:
                return
            _admit_batch(batch, intake.costs, is_first, may_claim)
            yield batch


def _admit_batch(batch: Any, costs: PageCosts, is_first: bool, may_claim: bool) -> None:
    """The later batches of a call are mostly parts of its first, which one model hands to the next."""
    if not is_first and not any(batch.input_paths):
        return
    names = list(map(_name, batch.input_paths, batch.page_indexes))
    if names and is_first:
        service().note_file(names[0])
    held = working = 0
    for name, page in zip(names, map(page_of, batch.instances)):
        if page:
            require_room(name, page, costs, beside=held)
            decoded = 0 if page.is_decoded else DECODED * page.pixels
            held, working = held + decoded, max(working, costs.price(page) - decoded)
    state, call = current().state(_Thread), service().open_call
    if may_claim and call and held + working and state.claimed_for is not call:
        state.claimed_for = call
        hold_input(held + working)


def _name(path: object, index: int | None) -> str | None:
    if path is None:
        return None
    return str(path) if index is None else page_name(path, index)


def _load(stock: Callable[..., Any], self: Any, in_path: Any) -> Any:
    if intake := current().state(_Thread).intake:
        intake.file = str(in_path)
    return stock(self, in_path)


def _render(stock: Callable[..., Any], page: Any, **options: Any) -> Any:
    intake = current().state(_Thread).intake or _Intake(PADDLEX, claims_each_page=False)
    width, height = page.get_size()
    if width > 0 and height > 0:
        chosen = {**(stock.__kwdefaults__ or {}), **options}
        rendered = pdfium_page(height, width, chosen["requested_scale"], chosen["max_pixels"])
        intake.before_rendering(chosen["page_index"] - 1, rendered)
    return stock(page, **options)


def _read_frames(stock: Callable[..., Iterator[Any]], self: Any, img: Any) -> Iterator[Any]:
    frames = stock(self, img)
    for index in range(getattr(img, "n_frames", 1)):
        img.seek(index)
        if intake := current().state(_Thread).intake:
            intake.before_rendering(index, pillow_page(img.height, img.width))
        yield next(frames)


@contextmanager
def _in_the_server() -> Iterator[None]:
    """The server reads an upload before it calls the pipeline."""
    intake = current().state(_Thread).intake or _Intake(PADDLEX, claims_each_page=True)
    with service().call(), _with_state("intake", intake):
        yield


def _serve_image(stock: Callable[..., Any], data: bytes) -> Any:
    with _in_the_server():
        admit(None, page_of(data), PADDLEX)
        return stock(data)


def _serve_pdf(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _in_the_server():
        return stock(*args, **kwargs)


def _serve_tiff(stock: Callable[..., Any], bytes_: bytes, max_num_imgs: int | None = None) -> Any:
    pages = []
    with suppress(Exception), Image.open(io.BytesIO(bytes_)) as image:  # stock code reports a broken file
        for index in range(getattr(image, "n_frames", 1))[:max_num_imgs]:
            image.seek(index)
            pages.append(pillow_page(image.height, image.width))
    with _in_the_server():
        held = peak = 0
        for index, page in enumerate(pages):
            require_room(page_name(None, index), page, PADDLEX, beside=held)
            held, peak = held + DECODED * page.pixels, max(peak, held + page.decoding)
        hold_input(peak)
        return stock(bytes_, max_num_imgs)


def _patch(module: str, target: str, parameters: str, wrapper: Callable[..., Any], optional: bool = False) -> Patch:
    module = f"paddlex.inference.{module}"
    return Patch(module, target, parameters, wrapper, "large uploads", when_on("enable"), optional=optional)


_READERS, _SERVER = "utils.io.readers", "serving.infra.utils"
PATCHES = [
    _patch("pipelines._parallel", "AutoParallelSimpleInferencePipeline.predict", "self ...", _predict),
    _patch("models.predictors.base_predictor", "BasePredictor.apply", "self input kwargs", _apply, optional=True),
    _patch("models.base.predictor.base_predictor", "BasePredictor.apply", "self input kwargs", _apply, optional=True),
    _patch("common.batch_sampler.image_batch_sampler", "ImageBatchSampler.sample", "self inputs", _sample),
    _patch("utils.pdf_rendering", "render_pdf_page_to_numpy", "page page_index requested_scale ...", _render),
    _patch(_READERS, "PDFReaderBackend.load_file", "self in_path", _load, optional=True),
    _patch(_READERS, "TIFFReaderBackend.load_file", "self in_path", _load, optional=True),
    _patch(_READERS, "TIFFReaderBackend.read_file", "self img", _read_frames, optional=True),
    _patch(_SERVER, "image_bytes_to_array", "data", _serve_image),
    _patch(_SERVER, "read_pdf", "bytes_ ...", _serve_pdf),
    _patch(_SERVER, "read_tiff", "bytes_ max_num_imgs", _serve_tiff, optional=True),
]
