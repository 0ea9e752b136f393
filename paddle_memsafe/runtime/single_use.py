"""A context manager that says so clearly when it is entered a second time."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any, Generic, TypeVar, cast

from ..errors import MemSafeError

__all__ = ["SingleUse"]

_Value = TypeVar("_Value")
_Function = TypeVar("_Function", bound=Callable[..., Any])


class SingleUse(Generic[_Value]):
    """Stands for the context manager that `make` returns. As a decorator, it makes a new one for each call."""

    def __init__(self, make: Callable[[], AbstractContextManager[_Value]], refusal: str) -> None:
        self._make = make
        self._refusal = refusal
        self._block = make()
        self._was_entered = False

    def __enter__(self) -> _Value:
        if self._was_entered:
            raise MemSafeError(self._refusal)
        self._was_entered = True
        return self._block.__enter__()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool | None:
        return self._block.__exit__(kind, error, traceback)

    def __call__(self, function: _Function) -> _Function:
        @functools.wraps(function)
        def inside_a_block(*args: Any, **kwargs: Any) -> Any:
            with self._make():
                return function(*args, **kwargs)

        return cast(_Function, inside_a_block)
