"""Prices a service's input before it is decoded, refuses what cannot fit, and claims the memory for the rest."""

from __future__ import annotations

import os
import time

import numpy as np

from ....errors import BudgetError, MemSafeError
from ....guards.policy import asks_for_inexact
from ....input_costs import Page, PageCosts
from ....runtime import current, settings
from ....runtime.service import service
from ....scan.headers import header_of_bytes, header_of_file
from ....settings import Budget
from ....sizes import MIB, format_bytes
from ....terms import DeviceKind, Refusal
from .queues import hold_input, room_for_an_input

__all__ = ["admit", "page_name", "page_of", "require_room"]

_ALWAYS_FITS = 4 * MIB  # less than this may come from the heap's holes, which every limit counts as used
_FRESH_SECONDS = 1
_SMALL_SHARE = 1 / 8


class _Room:
    """Reading the limits takes a millisecond, so a recent reading serves an input that is far below it."""

    def __init__(self) -> None:
        self._last: tuple[int, float, Budget] | None = None

    def for_input_of(self, needed: int) -> int:
        if self._last:
            room, when, budget = self._last
            is_fresh = time.monotonic() - when < _FRESH_SECONDS and budget == settings().budget
            if is_fresh and needed <= _SMALL_SHARE * room:
                return room
        room = room_for_an_input()
        self._last = room, time.monotonic(), settings().budget
        return room


def page_name(file: object, index: int) -> str:
    """`index` counts from 0, and the name from 1."""
    return f"{file or 'An upload'} page {index + 1}"


def page_of(image: object, has_second_decoder: bool = False) -> Page | None:
    """For an array, a path or encoded bytes. None for anything else, and for a broken file, which stock code reports.

    `has_second_decoder`: the caller tries Pillow on a file that OpenCV cannot read.
    """
    if isinstance(image, np.ndarray):
        if image.ndim not in (2, 3):
            return None
        return Page((image.shape[0], image.shape[1]), is_decoded=True)
    try:
        if isinstance(image, (str, os.PathLike)):
            header = header_of_file(os.fspath(image))
        elif isinstance(image, bytes):
            header = header_of_bytes(image)
        else:
            return None
    except (FileNotFoundError, MemSafeError):
        return None
    is_read = header.decodable or (has_second_decoder and not header.truncated)
    return Page((header.height, header.width)) if is_read else None


def require_room(name: str | None, page: Page, costs: PageCosts, beside: int = 0) -> None:
    """Raise BudgetError if the page could not fit even alone. `beside`: what earlier pages of its call will take.

    The detector's guard judges an input that is enlarged, and any input that the settings let it scale down.
    """
    if not settings().is_on("oversize"):
        return
    is_flexible = asks_for_inexact(settings().oversize)
    needed = beside + (costs.without_resizing(page) if is_flexible else costs.price(page, may_enlarge=False))
    if needed <= _ALWAYS_FITS or needed <= (room := current().state(_Room).for_input_of(needed)):
        return
    work = "Preparing it" if page.is_decoded else "Decoding and preparing it"
    work += ", with the pages before it," if beside else ""
    limit = "is available" if settings().budget == Budget() else "is the budget"
    message = (
        f"{name or 'An image'} ({page.size[1]}x{page.size[0]}) is too large. {work} would take {format_bytes(needed)} "
        f"before any network runs, and {format_bytes(room)} {limit}"
    )
    with service().call():  # so that the refusal is recorded, in a script too
        service().begin_page(name)
        raise BudgetError(message, device=DeviceKind.CPU, needed=needed, budget=room, refusal=Refusal.UPLOAD)


def admit(name: str | None, page: Page | None, costs: PageCosts) -> None:
    """Refuse the page, or wait until its memory is the open call's."""
    if page:
        require_room(name, page, costs)
        hold_input(costs.price(page))
