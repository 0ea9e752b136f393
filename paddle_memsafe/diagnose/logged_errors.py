"""Turns the text of an error back into the facts that a live one carries: its frames, and a guard's refusal."""

from __future__ import annotations

import re

from ..shortages import Shortage, parse_shortage, shortage_places
from ..terms import DeviceKind, Refusal
from ..traces import Frame, Trace

__all__ = ["logged_shortage", "logged_shortage_places", "logged_trace"]

_REFUSAL = re.compile(r"BudgetError: (.*)")
# As Python and IPython print a frame. Line breaks are not relied on, and a notebook's cell has no file.
_FRAME = re.compile(
    r"""(?<![^\s"])(?P<file>[^\s"]+?\.py)(?![\w/.])(?:"?,\s*line\s*[0-9]+|:[0-9]+)?"""
    r"""(?:,?\s*in\s+(?P<function>[\w.<>]+))?|[0-9],\s*in\s+(?P<cell_function>[\w.<>]+)"""
)
_LINE_BREAK = re.compile(r"\r?\n(?:> ?){0,3}")  # a console breaks a line inside a word, and Markdown quotes it
_OWN_FILE = re.compile(r".*paddle_memsafe/(.+?)(?:/__init__)?\.py")
_MOVED = ("integrations.deployed", "integrations.shared.deployed")  # logs of earlier releases have the first name


def logged_shortage(text: str) -> Shortage | None:
    """The last refusal in `text`, or else its most detailed out-of-memory message."""
    refusals = _REFUSAL.findall(text)
    if refusals:
        return _refused(refusals[-1])
    shortage, joined = parse_shortage(text), parse_shortage(_LINE_BREAK.sub("", text))
    # Joining lines can add digits to a count of bytes, so it is trusted only where it finds more of the sizes.
    return joined if shortage and shortage.free is None and joined and joined.free is not None else shortage


def logged_shortage_places(text: str) -> list[int]:
    """Where each refusal and each out-of-memory message starts. One failure often prints several."""
    return [match.start() for match in _REFUSAL.finditer(text)] + shortage_places(text)


def _refused(message: str) -> Shortage:
    refusal = Refusal.NOTHING_FITS
    if "memsafe.wait" in message:
        refusal = Refusal.BUSY
    elif "before any network runs" in message:
        refusal = Refusal.UPLOAD
    elif "dense masks" in message:
        refusal = Refusal.DENSE_MASKS
    elif "memsafe.oversize" in message:
        refusal = Refusal.NOT_ALLOWED
    device = DeviceKind.GPU if "on the GPU" in message else DeviceKind.CPU
    return Shortage(device, refusal=refusal, refusal_text=message[:1000])


def logged_trace(text: str) -> Trace:
    """No text is lost: what stands before the first frame becomes a frame with no file."""
    text = re.sub(r"\\+", "/", text)
    matches = list(_FRAME.finditer(text))
    starts = [*(match.start() for match in matches), len(text)]
    frames = [Frame("", code=text[: starts[0]])] if starts[0] else []
    for match, end in zip(matches, starts[1:]):
        file, function = match["file"] or "", match["function"] or match["cell_function"] or ""
        own = _OWN_FILE.match(file)
        module = own[1].replace("/", ".").replace(*_MOVED) if own else ""
        frames.append(Frame(file, function.rstrip(".").rpartition(".")[2], text[match.end() : end], module))
    return Trace(tuple(frames))
