"""Reads the facts of a live error from its frames."""

from __future__ import annotations

import linecache
import traceback
from types import FrameType

from ..diagnose.logged_errors import logged_trace
from ..errors import BudgetError
from ..shortages import error_chain
from ..traces import Frame, Trace
from ..trainers import TRAINERS

__all__ = ["most_boxes", "trace_of"]

_OWN = "paddle_memsafe."
_LONGEST_MESSAGE = 20_000


def trace_of(error: BaseException) -> Trace:
    """The frames of `error` and of those that it was raised from.

    The frames of a loader's worker, or of an exported model, exist only as text in a framework's message.
    """
    frames: list[Frame] = []
    for link in reversed(list(error_chain(error))):
        frames += [_frame(frame, line) for frame, line in traceback.walk_tb(link.__traceback__)]
        if not isinstance(link, BudgetError):
            message = "".join(traceback.format_exception_only(type(link), link))
            frames += logged_trace(message[-_LONGEST_MESSAGE:]).frames
    return Trace(tuple(frames))


def _frame(frame: FrameType, line: int) -> Frame:
    file, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
    own_module = module.removeprefix(_OWN) if module.startswith(_OWN) else ""
    return Frame(file.replace("\\", "/"), frame.f_code.co_name, linecache.getline(file, line or 0).strip(), own_module)


def most_boxes(error: BaseException) -> int | None:
    """In an image of the batch that was being trained on."""
    readers = [trainer.programs.most_boxes for trainer in TRAINERS if trainer.programs.most_boxes]
    counts = (read(frame) for frame, _ in traceback.walk_tb(error.__traceback__) for read in readers)
    return next((count for count in counts if count is not None), None)
