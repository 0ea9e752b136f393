"""Recognises the ways that Paddle, NumPy and PyTorch say that memory ran out."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ..sizes import parse_bytes

__all__ = ["Shortage", "parse_shortage", "shortage_of"]


@dataclass(frozen=True)
class Shortage:
    """A failed allocation. Sizes that the message does not give are None."""

    device: str
    requested: int | None = None
    used: int | None = None
    """On the whole card, other processes included."""
    free: int | None = None
    total: int | None = None
    own: int | None = None
    """Held by the process that failed."""


def _size(name: str) -> str:
    return rf"(?P<{name}>[0-9]{{1,24}}\.?[0-9]{{0,12}} ?(?:[kKMGTPE]i?B|B|bytes))"


_PATTERNS = [
    (device, re.compile(pattern.replace(" ?", r"\s?").replace(" ", r"\s*")))
    for device, pattern in (
        (
            "gpu",
            rf"Cannot allocate {_size('requested')} memory on GPU \d+,"
            rf"(?: {_size('used')} memory has been allocated and)? available memory is only {_size('free')}",
        ),
        (
            "gpu",
            rf"CUDA out of memory\. Tried to allocate {_size('requested')} \(GPU \d+; {_size('total')} total capacity;"
            rf"[^;]{{0,60}}; {_size('free')} free(?:;(?:[^;]{{0,30}}allowed;)? {_size('own')} reserved)?",
        ),
        (
            "gpu",
            rf"CUDA out of memory\. Tried to allocate {_size('requested')}\. GPU \d+ has a total capaci?ty of "
            rf"{_size('total')} of which {_size('free')} is free\.(?:.{{0,600}}?this process has {_size('own')})?",
        ),
        ("gpu", rf"(?:Cannot allocate|CUDA out of memory\. Tried to allocate) {_size('requested')}"),
        ("gpu", r"Out of memory error on GPU|CUDA error(?:\(2\),|:) out of memory|CU(?:DNN|BLAS)_STATUS_ALLOC_FAILED"),
        ("cpu", r"Fail to alloc memory of (?P<count>[0-9]{1,24}) size"),
        ("cpu", r"(?:you tried|Failed) to allocate (?P<count>[0-9]{1,24}) bytes"),
        ("cpu", rf"Unable to allocate {_size('requested')} for an array"),
        ("cpu", r"\[Errno 12\]|std::bad_alloc|\[WinError 1455\]|(?<!except\s)(?<![(,])(?<!,\s)MemoryError"),
    )
]


def parse_shortage(text: str) -> Shortage | None:
    """The most detailed out-of-memory message in `text`, however its lines were wrapped."""
    for device, pattern in _PATTERNS:
        if match := pattern.search(text):
            found = {key: value for key, value in match.groupdict().items() if value}
            if "count" in found:
                return Shortage(device, int(found["count"]))
            return Shortage(device, **{key: parse_bytes(value) for key, value in found.items()})
    return None


def shortage_of(error: BaseException) -> Shortage | None:
    """Whether an exception means that memory ran out. Its type varies with the version and the call site."""
    if isinstance(error, MemoryError):
        return parse_shortage(str(error)) or Shortage("cpu")
    # OpenCV's error class derives from Exception alone.
    if isinstance(error, (OSError, RuntimeError, SystemError)) or type(error).__module__ == "cv2":
        return parse_shortage(str(error))
    return None
