"""The pages of a PDF, each rendered by PaddleOCR's own code, but only when it is needed."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...errors import MemSafeError
from ...input_costs import DECODED, PageCosts, mupdf_page
from ...runtime.rewiring import with_globals
from ...runtime.service import service
from ..shared.deployed.queues import hold_input
from ..shared.deployed.uploads import page_name, require_room

__all__ = ["PdfPages"]


class PdfPages(list):
    """Stands in for the list that `read`, which is stock's `check_and_read`, would return.

    Stock code asks whether it is a list, and then only takes its length, slices it and loops over it. Other code may do
    more with a list, and must be given `all_at_once()`.
    """

    def __init__(self, read: Callable[..., Any], path: str, costs: PageCosts) -> None:
        from paddle.utils import try_import

        self._read, self._path, self._costs = read, path, costs
        with try_import("fitz").open(path) as pdf:
            boxes = (pdf[index].rect for index in range(pdf.page_count))
            self._pages = [mupdf_page(box.height, box.width) for box in boxes]
        self._indices = range(len(self._pages))
        self._version = _version_of(path)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, chosen: Any) -> Any:
        if not isinstance(chosen, slice):
            return self._render(self._indices[chosen])
        part = PdfPages.__new__(PdfPages)
        vars(part).update(vars(self), _indices=self._indices[chosen])
        return part

    def __iter__(self) -> Iterator[np.ndarray]:
        if self._indices:  # a page that cannot fit is refused before any work is spent on the others
            self._require_room(max(self._indices, key=lambda index: self._costs.price(self._pages[index])))
        for index in self._indices:
            service().begin_page(page_name(self._path, index))
            if service().open_call:
                hold_input(self._costs.price(self._pages[index]))
            yield self._render(index)

    def all_at_once(self) -> list[np.ndarray]:
        """Stock's own list, if it fits."""
        held = 0
        for index, page in enumerate(self._pages):
            require_room(page_name(self._path, index), page, PageCosts(), beside=held)
            held += DECODED * page.pixels
        return list(self._read(self._path)[0])

    def _require_room(self, index: int) -> None:
        require_room(page_name(self._path, index), self._pages[index], self._costs)

    def _render(self, index: int) -> np.ndarray:
        """Stock's loop over all the pages is given just this one."""
        if _version_of(self._path) != self._version:
            raise MemSafeError(f"{self._path} was changed while it was being read, before page {index + 1}")
        self._require_room(index)
        images: list[np.ndarray] = with_globals(self._read, range=lambda *bounds: [index])(self._path)[0]
        return images[0]


def _version_of(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns
