"""Finds the peak of a count that keeps none of its own, by reading it from another thread."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

__all__ = ["Peak", "polling_peak"]


@dataclass
class Peak:
    bytes: int = 0


@contextmanager
def polling_peak(read: Callable[[], int], seconds: float) -> Iterator[Peak]:
    """The largest value of `read()`: as the block begins, and then every `seconds` until it ends."""
    peak, done = Peak(read()), threading.Event()

    def poll() -> None:
        while not done.is_set():
            peak.bytes = max(peak.bytes, read())
            time.sleep(seconds)

    thread = threading.Thread(target=poll, daemon=True)
    thread.start()
    try:
        yield peak
    finally:
        done.set()
        thread.join()
