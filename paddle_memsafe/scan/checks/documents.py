"""Reads a PDF as a deployed pipeline will: as pages of a certain size in pixels."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ...errors import MemSafeError
from ...input_costs import Page
from ...terms import Code, Severity
from ..headers.pdf import page_sizes
from ..spec import Fix
from .files import Fault

__all__ = ["AlikePages", "read_document"]

_SAVE_AGAIN = Fix("Open it in a PDF viewer, and save a copy without a password. If it does not open, remove it.")


class AlikePages(NamedTuple):
    """The pages of one size."""

    page: Page
    numbers: list[int]
    """Counted from 1."""

    def named(self, fault: Fault) -> Fault:
        others = f", and {len(self.numbers) - 1:,} more of that size" if len(self.numbers) > 1 else ""
        return fault._replace(message=f"Page {self.numbers[0]} of this PDF{others}. {fault.message}")


def read_document(path: str, render: Callable[[float, float], Page]) -> tuple[list[AlikePages], list[Fault]]:
    try:
        sizes = page_sizes(path)
    except MemSafeError as error:
        return [], [Fault(Code.UNREADABLE_IMAGE, Severity.ERROR, f"The PDF cannot be read: {error}.", _SAVE_AGAIN)]
    numbers: dict[Page, list[int]] = {}
    for number, (height, width) in enumerate(sizes, 1):
        numbers.setdefault(render(max(height, 1), max(width, 1)), []).append(number)
    return [AlikePages(*alike) for alike in numbers.items()], []
