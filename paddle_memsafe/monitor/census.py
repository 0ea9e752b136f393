"""Finds who holds leaked memory, by walking forward from named roots. Ordinary tensors are invisible to `gc`.

The walk reads instance dictionaries and containers only, so it runs no property of the user's.
It never reads `grad_fn`, which would itself keep a graph alive for good.
"""

from __future__ import annotations

import inspect
import itertools
import math
import os
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import FrameType, ModuleType
from typing import Any

import numpy as np

from ..diagnose.trends import Holder

__all__ = ["Census", "graph_holders", "grown", "named_roots", "take_census"]

_MOST_OBJECTS = 300_000
_MOST_ITEMS = 2000  # of a longer container, only this many are visited, and they stand for the rest
_LAYER_TABLES = ("_sub_layers", "_parameters", "_buffers")
_PACKAGE = os.path.dirname(os.path.dirname(__file__))


@dataclass
class _Tally:
    kind: str
    attribute: tuple[type, str] | None = None
    """The class and name of the last attribute on the path."""
    count: float = 0
    bytes: float = 0
    with_graph: float = 0


Census = dict[str, _Tally]


def named_roots(given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, then the variables of the calling code, innermost first."""
    roots = dict(given)
    scopes = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if not frame.f_code.co_filename.startswith(_PACKAGE):
            variables = frame.f_locals
            for name, value in variables.items():
                roots.setdefault(name, value)
            # Before Python 3.13 this is a snapshot that the frame keeps, and it would pin the step's tensors.
            # A fourth reference means that the user has it too, from `locals()`.
            if (
                frame.f_code.co_flags & inspect.CO_OPTIMIZED
                and type(variables) is dict
                and sys.getrefcount(variables) < 4
            ):
                variables.clear()
            scopes.append(frame.f_globals)
        frame = frame.f_back
    for name, value in itertools.chain.from_iterable(list(scope.items()) for scope in scopes):
        roots.setdefault(name, value)
    return {name: value for name, value in roots.items() if not name.startswith("__")}


def take_census(roots: Mapping[str, Any]) -> Census:
    """Tally tensors, arrays and strings by path, with container indices folded into `[...]`."""
    tensor = getattr(sys.modules.get("paddle"), "Tensor", ())
    census: Census = {}
    seen: dict[int, Any] = {}
    queue: deque[tuple[str, Any, float, Any]] = deque((name, value, 1.0, None) for name, value in roots.items())
    while queue and len(seen) < _MOST_OBJECTS:
        path, value, weight, attribute = queue.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        kind, graph = type(value), False
        if issubclass(kind, tensor):
            name, size, graph = "tensors", math.prod(value.shape) * value.element_size(), not value.is_leaf
        elif issubclass(kind, np.ndarray):
            name, size = "arrays", value.nbytes
        elif issubclass(kind, (bytes, bytearray, str, float)):
            name, size = "objects", sys.getsizeof(value)
        else:
            for step, child, share in _children(value):
                queue.append((path + step, child, weight * share, (kind, step[1:]) if step[0] == "." else attribute))
            continue
        tally = census.setdefault(path, _Tally(name, attribute))
        tally.count += weight
        tally.bytes += weight * size
        tally.with_graph += weight * graph
    return census


def grown(before: Census, after: Census, leaked: float) -> Holder | None:
    """The path that best accounts for `leaked` bytes: one that gained graphs, or a fair share of those bytes."""

    def gain(path: str) -> float:
        now, then = after[path], before.get(path, _Tally(""))
        graphs = now.with_graph - then.with_graph if now.count > then.count + 1 else 0
        return now.bytes - then.bytes + (leaked + graphs if graphs > 0 else 0)

    path = max((path for path, tally in after.items() if tally.count > 2 or path in before), key=gain, default=None)
    if path is None or gain(path) < 0.2 * leaked:
        return None
    tally = after[path]
    return Holder(path, round(tally.count), tally.kind, round(tally.bytes), round(tally.with_graph), _filler(tally))


def _filler(tally: _Tally) -> str | None:
    if not tally.attribute:
        return None
    kind, attribute = tally.attribute
    functions = {name: f for base in reversed(kind.__mro__) for name, f in vars(base).items() if inspect.isfunction(f)}
    users = [name for name, f in functions.items() if attribute in f.__code__.co_names and not name.startswith("__")]
    # Without gradients in a forward pass or a loss, nothing would be learned.
    return users[0] if len(users) == 1 and "forward" not in users[0] and "loss" not in users[0] else None


def graph_holders(before: Census, after: Census) -> list[str]:
    """Lone tensors that held a graph both times, as a running sum of losses does; the likeliest first."""
    paths = [path for path, tally in after.items() if tally.with_graph == 1 and path in before]
    hints = ("total", "sum", "running", "acc", "avg", "mean", "epoch")
    return sorted(paths, key=lambda path: (not any(hint in path for hint in hints), after[path].bytes))[:4]


def _children(value: Any) -> Iterator[tuple[str, Any, float]]:
    kind = type(value)
    if issubclass(kind, (dict, list, tuple, deque, set)):
        base = next(base for base in (dict, list, tuple, deque, set) if issubclass(kind, base))
        try:
            items = list(itertools.islice(dict.items(value) if base is dict else base.__iter__(value), _MOST_ITEMS))
        except RuntimeError:  # another thread changed it
            return
        share = base.__len__(value) / max(1, len(items))
        for item in items:
            named = base is dict and len(items) <= 24 and isinstance(item[0], str)
            yield f"[{item[0]!r}]" if named else "[...]", item[1] if base is dict else item, share
    elif not kind.__module__.startswith("paddle_memsafe"):
        if issubclass(kind, (ModuleType, type)):
            if not _is_users(value if issubclass(kind, ModuleType) else sys.modules.get(value.__module__)):
                return
        else:
            yield ".__class__", kind, 1.0
        try:
            attributes = dict(object.__getattribute__(value, "__dict__"))
        except (AttributeError, TypeError):
            return
        for table in _LAYER_TABLES:
            attributes.update(attributes.pop(table, None) or {})
        yield from ((f".{name}", child, 1.0) for name, child in attributes.items() if not str(name).startswith("__"))


def _is_users(module: Any) -> bool:
    """Whether to look at a module's globals and class attributes: not for Python's own, or installed libraries."""
    name, file = getattr(module, "__name__", ""), getattr(module, "__dict__", {}).get("__file__") or sys.prefix
    installed = file.startswith((sys.prefix, sys.base_prefix, _PACKAGE)) or "site-packages" in file
    return name.startswith(("__main__", "ppdet", "ppocr")) or not installed
