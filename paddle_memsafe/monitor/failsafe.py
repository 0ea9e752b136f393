"""Watching must never harm the run, so its own errors are turned into warnings."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

from ..log import warn_once

__all__ = ["Failsafe", "never_raises"]

_Result = TypeVar("_Result")
_Method = TypeVar("_Method", bound=Callable[..., None])


class Failsafe:
    """Calls probes by name, and stops calling one that has failed."""

    def __init__(self) -> None:
        self._broken: set[str] = set()

    def call(self, name: str, probe: Callable[[], _Result]) -> _Result | None:
        """What `probe` returns, or None if it fails or has failed before."""
        if name not in self._broken:
            try:
                return probe()
            except MemoryError:  # the probe is sound; there is just no room for its answer now
                pass
            except Exception as error:
                self._broken.add(name)
                warn_once(f"the {name} probe failed ({type(error).__name__}: {error}); the run goes on without it")
        return None


def never_raises(method: _Method) -> _Method:
    @functools.wraps(method)
    def guarded(*args: Any, **kwargs: Any) -> None:
        try:
            method(*args, **kwargs)
        except Exception as error:
            with suppress(MemoryError):
                warn_once(f"watching failed ({type(error).__name__}: {error}); the run goes on", key="watching")

    return cast(_Method, guarded)
