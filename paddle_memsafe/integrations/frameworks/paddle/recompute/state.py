"""Finds the Python state that a block can reach, and tells whether a call changed any of it.

A block that changes state, such as a counter, must not run twice. The search follows references: from the layer to its
attributes, hooks and classes, and from each function to its closure and to the globals that it uses. It ends at the
modules of Paddle, NumPy and Python's own library.
"""

from __future__ import annotations

import array
import functools
import gc
import io
import logging
import operator
import pickle
import random
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from ..protocols import Layer
from .tensors import are_same, checksum

__all__ = ["Reachable", "Snapshot", "running_statistics"]

_MOST_OBJECTS = 50_000
_LIBRARIES = ("paddle", "numpy", "paddle_memsafe", "builtins")
_PLAIN = (int, float, complex, str, bytes, type(None), np.generic, CodeType)
_NOT_STATE = (logging.Logger, logging.Handler, io.IOBase, threading.Thread, random.SystemRandom)
# What these hold is no Python object, so they are compared by value.
_BY_VALUE = (np.ndarray, bytearray, array.array, random.Random, np.random.RandomState, np.random.Generator)
_ADDS_A_HOOK = {"register_hook", "_register_grad_hook", "_register_backward_hook"}  # which Paddle keeps out of sight
_MEMOISED = type(functools.lru_cache(abs))


class Reachable:
    """The objects that one layer can reach."""

    def __init__(self, layer: Layer) -> None:
        import paddle

        self.layers: list[Any] = []
        self.tensors: list[Any] = []
        self.by_value: list[Any] = []
        self.obstacle: str | None = None
        """Why a change could go unseen."""
        self._holders: list[Any] = []
        self._classes: list[Mapping[str, Any]] = []
        self._tensor_class, self._layer_class = paddle.Tensor, paddle.nn.Layer
        self._search(layer)
        self._contents = self._read_contents()

    def is_current(self) -> bool:
        """Whether every object still holds what it held at the search."""
        now = self._read_contents()
        if len(now) != len(self._contents):
            return False
        return all(map(operator.is_, now, self._contents)) or all(map(_is_unchanged, now, self._contents))

    def _read_contents(self) -> list[Any]:
        return gc.get_referents(*self._holders) + [value for each in self._classes for value in each.values()]

    def _search(self, layer: Layer) -> None:
        # The global random streams are watched apart, since a loader's thread draws from them too.
        seen = {id(each): each for each in (vars(random)["_inst"], vars(np.random.mtrand)["_rand"])}
        waiting = [layer]
        while waiting and not self.obstacle:
            value = waiting.pop()
            if id(value) not in seen and not isinstance(value, _PLAIN):
                seen[id(value)] = value
                waiting += self._visit(value)
            if len(seen) > _MOST_OBJECTS:
                self.obstacle = "it refers to too many objects to watch"

    def _visit(self, value: Any) -> Iterable[Any]:
        """Note one object, and return those that it leads to."""
        kind = type(value)
        if issubclass(kind, self._tensor_class):
            self.tensors.append(value)
        elif issubclass(kind, self._layer_class):
            self.layers.append(value)
            return [vars(value), kind]
        elif issubclass(kind, _NOT_STATE):
            pass
        elif issubclass(kind, _BY_VALUE):
            self.by_value.append(value)
        elif issubclass(kind, type):
            return self._visit_class(value)
        elif issubclass(kind, ModuleType):
            return () if _is_library(value.__name__) else [vars(value)]
        elif kind is FunctionType:
            return self._visit_function(value)
        elif kind is _MEMOISED:
            return [value.__wrapped__]
        elif hasattr(kind, "__next__"):
            self.obstacle = f"it holds an iterator ({kind.__name__}), which a second run could advance"
        elif _package_of(kind.__module__) not in ("paddle", "paddle_memsafe"):
            if kind.__dictoffset__:
                vars(value)  # Python makes this dict on first use, which would look like a change
            self._holders.append(value)
            return gc.get_referents(value)
        return ()

    def _visit_class(self, kind: type) -> Iterable[Any]:
        if _is_library(kind.__module__):
            return ()
        self._classes.append(vars(kind))
        is_layer = issubclass(kind, self._layer_class)
        members = [member for name, member in vars(kind).items() if not (is_layer and name == "__init__")]
        return [*members, *kind.__bases__]

    def _visit_function(self, function: FunctionType) -> Iterator[Any]:
        yield from (vars(function), function.__closure__, function.__defaults__, function.__kwdefaults__)
        if _is_library(function.__globals__.get("__name__")):
            return
        names = _names_in(function.__code__)
        if names & _ADDS_A_HOOK:
            self.obstacle = "it adds a gradient hook, which a second run would add again"
        imported = [sys.modules[name] for name in names if name in sys.modules]  # by an import inside the function
        namespaces = [function.__globals__, *(vars(each) for each in imported if _is_users_module(each))]
        for namespace in namespaces:  # which grows
            if not any(namespace is holder for holder in self._holders):
                self._holders.append(namespace)
            for value in (namespace[name] for name in names if name in namespace):
                if not _is_users_module(value):
                    yield value
                elif not any(vars(value) is known for known in namespaces):
                    namespaces.append(vars(value))


class Snapshot:
    """The state of the reachable objects at one moment.

    Reading every weight takes time, so only a `thorough` snapshot does. Any other relies on their versions.
    """

    def __init__(self, reachable: Reachable, thorough: bool) -> None:
        self._reachable = reachable
        statistics = {id(tensor) for tensor in running_statistics(reachable.layers)}
        self._tensors = [tensor for tensor in reachable.tensors if id(tensor) not in statistics]
        self._read_tensors = [each for each in self._tensors if thorough or not hasattr(each, "trainable")]
        self._values, self._checksums = self._read()

    def has_changed(self) -> bool:
        """Batch norm's running statistics do not count, since a second run leaves them alone."""
        values, checksums = self._read()
        return not (self._reachable.is_current() and values == self._values and are_same(checksums, self._checksums))

    def _read(self) -> tuple[list[object], list[Any]]:
        values: list[object] = [tensor.inplace_version for tensor in self._tensors]
        values += [_value_of(each) for each in self._reachable.by_value]
        return values, [checksum(tensor) for tensor in self._read_tensors]


def running_statistics(layers: Iterable[Any]) -> list[Any]:
    """The means and variances of the batch norms among `layers`."""
    norms = [layer for layer in layers if "_momentum" in vars(layer)]
    return [getattr(norm, name) for norm in norms for name in ("_mean", "_variance") if hasattr(norm, name)]


def _value_of(value: Any) -> object:
    if isinstance(value, np.ndarray):
        return value.tobytes()
    return random.Random.getstate(value) if isinstance(value, random.Random) else pickle.dumps(value)


def _is_unchanged(new: object, old: object) -> bool:
    return new is old or (type(new) is type(old) and isinstance(new, _PLAIN) and bool(new == old))


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _package_of(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def _is_users_module(value: object) -> bool:
    return issubclass(type(value), ModuleType) and not _is_library(vars(value).get("__name__"))


def _is_library(module_name: object) -> bool:
    package = _package_of(module_name)
    if package in _LIBRARIES or package in sys.builtin_module_names:
        return True
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return path.startswith(_standard_library()) and "-packages" not in path


@functools.cache
def _standard_library() -> str:
    return sysconfig.get_path("stdlib")
