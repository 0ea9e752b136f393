"""What one Python object refers to. Only stored values are read, so no property or method of the user's is run."""

from __future__ import annotations

import functools
import gc
import itertools
import os
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from ..trainers import TRAINERS

__all__ = ["references_of", "spare_share"]

_MAX_ITEMS = 2000  # of a longer container, only this many are visited, and they stand for the rest
_LONG = 100  # items. A container this long may itself be what grows, though one around it has a size limit
_CONTAINERS = (dict, list, tuple, deque, set)
_LAYER_TABLES = ("_sub_layers", "_modules", "_parameters", "_buffers")
_LRU_CACHE = type(functools.lru_cache(len))
_PACKAGE = os.path.dirname(os.path.dirname(__file__))

Reference = tuple[str, Any, float]
"""The next part of the path, the object, and how many objects it stands for."""


def references_of(value: Any) -> Iterator[Reference]:
    kind = type(value)
    if issubclass(kind, _CONTAINERS):
        yield from _items(value)
    elif kind is _LRU_CACHE:
        entries = [entry for entry in gc.get_referents(value) if not callable(entry) and entry is not value.__dict__]
        yield from ((".<cache>", entry, max(1, len(entries) / _MAX_ITEMS)) for entry in entries[:_MAX_ITEMS])
    elif kind is FunctionType:
        yield from _captured(value)
    elif kind is MethodType:
        yield from ((".__self__", value.__self__, 1.0), (".__func__", value.__func__, 1.0))
    elif kind is functools.partial:
        yield from ((f".{name}", getattr(value, name), 1.0) for name in ("func", "args", "keywords"))
    elif not kind.__module__.startswith("paddle_memsafe"):
        yield from _attributes(value)


def spare_share(value: Any, outer: float | None) -> float | None:
    """The room left in a container with a size limit, as a multiple of what it holds. `outer` is that of its owner."""
    kind, limit, length = type(value), None, 0
    if issubclass(kind, deque):
        limit, length = value.maxlen, deque.__len__(value)
    elif kind is _LRU_CACHE:
        _, _, limit, length = value.cache_info()
    elif kind in _CONTAINERS:
        length = len(value)
    if limit is not None:
        return (limit - length) / max(1, length)
    return None if length > _LONG else outer


def _items(container: Any) -> Iterator[Reference]:
    base = next(base for base in _CONTAINERS if issubclass(type(container), base))
    try:
        items = list(itertools.islice(dict.items(container) if base is dict else base.__iter__(container), _MAX_ITEMS))
    except RuntimeError:  # another thread changed it
        return
    share = base.__len__(container) / max(1, len(items))
    for item in items:
        named = base is dict and len(items) <= 24 and isinstance(item[0], str)
        yield f"[{item[0]!r}]" if named else "[...]", item[1] if base is dict else item, share


def _captured(function: FunctionType) -> Iterator[Reference]:
    """Its closure, its default arguments, its attributes and its module."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # the variable was never assigned
            yield f".<closure>.{name}", cell.cell_contents, 1.0
    yield ".<defaults>", function.__defaults__, 1.0
    yield ".<module>", sys.modules.get(function.__module__), 1.0
    yield from ((f".{name}", value, 1.0) for name, value in list(vars(function).items()))


def _attributes(value: Any) -> Iterator[Reference]:
    kind = type(value)
    if issubclass(kind, (ModuleType, type)):
        if not _is_users(value if issubclass(kind, ModuleType) else sys.modules.get(value.__module__)):
            return
    else:
        yield ".__class__", kind, 1.0
    attributes: dict[str, Any] = {}
    with suppress(AttributeError, TypeError):
        attributes.update(object.__getattribute__(value, "__dict__"))
    for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
        with suppress(AttributeError):
            attributes.update({name: slot.__get__(value)} if type(slot) is MemberDescriptorType else {})
    for table in _LAYER_TABLES:
        if isinstance(attributes.get(table), dict):
            attributes.update(attributes.pop(table))
    yield from ((f".{name}", child, 1.0) for name, child in attributes.items() if not str(name).startswith("__"))


def _is_users(module: Any) -> bool:
    """Whether to look at a module's globals and class attributes: not for Python's own, or installed libraries."""
    name, file = getattr(module, "__name__", ""), getattr(module, "__dict__", {}).get("__file__") or sys.prefix
    installed = file.startswith((sys.prefix, sys.base_prefix, _PACKAGE)) or "site-packages" in file
    return name.startswith(("__main__", *(each.package for each in TRAINERS if each.package))) or not installed
