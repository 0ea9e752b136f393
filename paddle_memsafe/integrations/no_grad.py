"""The `no_grad` setting: runs named methods under `paddle.no_grad`."""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from ..errors import MemSafeError, did_you_mean, log, warn_once
from ..monitor.census import named_roots
from . import patching, state
from .patching import Patch

__all__ = ["apply", "apply_at_first_forward"]


_wrapped: dict[str, tuple[Patch, tuple[int, int]]] = {}
"""By name: its patch, and the ids of the class and the object that the name led to."""
state.on_reset.append(_wrapped.clear)


def apply(roots: Mapping[str, Any], strict: bool = True) -> None:
    """Wrap what each name of the setting leads to now. A name starts at a root or a variable, a layer's class, or a module."""
    for name in _names():
        try:
            _wrap(name, named_roots(roots))
        except MemSafeError as error:
            if name not in _wrapped and strict:
                raise
            if name not in _wrapped:
                warn_once(str(error))


def apply_at_first_forward() -> None:
    """For a script that nothing watches: its classes and its model exist by the time it first calls a layer."""
    if set(_names()) - set(_wrapped):
        patching.install([_FIRST_FORWARD])


def _names() -> tuple[str, ...]:
    return state.settings().no_grad if state.settings().enable else ()


def _first_forward(stock: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    patching.remove(_FIRST_FORWARD)
    if set(_names()) - set(_wrapped):
        apply({"model": layer}, strict=False)
    return stock(layer, *args, **kwargs)


_FIRST_FORWARD = Patch("paddle.nn.layer.layers", "Layer.__call__", "self ...", _first_forward, "no_grad", in_model=True)


def _wrap(name: str, roots: Mapping[str, Any]) -> None:
    first, *middle, last = name.split(".")
    holder = _start(name, first, roots)
    for part in middle:
        holder = _attribute(name, holder, part)
    target = _attribute(name, holder, last)
    if hasattr(target, "sublayers") and not inspect.isclass(target):
        holder, last = target, "forward"
    instance = None if inspect.isclass(holder) or inspect.ismodule(holder) else holder
    start = holder if instance is None else type(instance)
    owner = next((base for base in getattr(start, "__mro__", [start]) if last in vars(base)), None)
    stored = vars(owner)[last] if owner else None
    if not inspect.isfunction(getattr(stored, "__func__", stored)):
        raise MemSafeError(f"memsafe.no_grad: {name} is not a method or a function")

    identity, every = (id(owner), id(instance)), instance is None or not inspect.isfunction(stored)
    if name in _wrapped:
        if _wrapped[name][1] == identity:
            return
        patching.remove(_wrapped[name][0])  # it was for an earlier model

    def without_grad(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not every and id(args[0]) != identity[1]:
            return stock(*args, **kwargs)
        with sys.modules["paddle"].no_grad():
            return stock(*args, **kwargs)

    module = getattr(owner, "__module__", None) or getattr(owner, "__name__", "")
    patch = Patch(module, last, "...", without_grad, "no_grad", lambda: name in _names(), in_model=True)
    patching.install_on(owner, patch)
    _wrapped[name] = patch, identity
    log.info(f"{name} runs under paddle.no_grad")


def _start(name: str, first: str, roots: Mapping[str, Any]) -> Any:
    layers = [layer for root in roots.values() if _is_layer(root) for layer in root.sublayers(include_self=True)]
    parts = [part for layer in layers for part in (layer, *vars(layer).values())]
    known = {**{base.__name__: base for part in parts for base in type(part).__mro__}, **roots}
    if first in known:
        return known[first]
    with suppress(ImportError):
        return importlib.import_module(first)
    hint = did_you_mean(first, known).partition("choose from")[0] or "start at model, a layer's class or a module"
    raise MemSafeError(f"memsafe.no_grad: nothing is called {first!r} in {name}; {hint}")


def _is_layer(value: Any) -> bool:
    return issubclass(type(value), getattr(getattr(sys.modules.get("paddle"), "nn", None), "Layer", ()))


def _attribute(name: str, holder: Any, part: str) -> Any:
    if hasattr(holder, part):
        return getattr(holder, part)
    if inspect.ismodule(holder):
        with suppress(ImportError):
            return importlib.import_module(f"{holder.__name__}.{part}")
    hint = did_you_mean(part, dir(holder)).partition("choose from")[0] or "check its spelling"
    raise MemSafeError(f"memsafe.no_grad: there is no {part!r} in {name}; {hint}")
