"""Lets a wrapper run stock code with one of its parts exchanged."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CellType, FunctionType
from typing import Any

from .patching import UnrecognisedCode

__all__ = ["global_of", "temporary_attr", "with_globals"]


@contextmanager
def temporary_attr(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give a module or an object another attribute for the length of a block."""
    attributes = vars(owner)
    had, old = name in attributes, attributes.get(name)
    attributes[name] = value
    try:
        yield
    finally:
        if had:
            attributes[name] = old
        else:
            del attributes[name]


def global_of(function: Any, name: str) -> Any:
    """What a global name means in the body of `function`, which may be decorated."""
    return inspect.unwrap(function).__globals__[name]


def with_globals(function: Any, **names: Any) -> Callable[..., Any]:
    """A copy of `function` in whose body some global names mean something else. Other callers are not affected.

    Decorators such as `@paddle.no_grad()` are kept: each is copied too, and made to call the copy of what it wraps.
    That needs a decorator that holds its function in a closure, as most do. Any other raises `UnrecognisedCode`.
    """
    if not inspect.isfunction(function):
        raise UnrecognisedCode(f"{function!r} is not a plain function")
    scope, closure = function.__globals__, function.__closure__ or ()
    wrapped = getattr(function, "__wrapped__", None)
    if wrapped is None:
        scope = {**scope, **names}
    elif any(_holds(cell, wrapped) for cell in closure):
        inner = with_globals(wrapped, **names)
        closure = tuple(CellType(inner) if _holds(cell, wrapped) else cell for cell in closure)
    else:
        raise UnrecognisedCode(f"the decorator of {function.__qualname__} cannot be copied")
    duplicate = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure)
    duplicate.__kwdefaults__ = function.__kwdefaults__
    return duplicate


def _holds(cell: CellType, value: Any) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # the cell's variable was never assigned
        return False
