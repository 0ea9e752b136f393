"""The `no_grad` setting: runs the methods that it names without gradients."""

from __future__ import annotations

import importlib
import inspect
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from ..errors import MemSafeError, nearest_word
from ..log import log, warn_once
from ..monitor.holders import named_roots
from .core import current, settings
from .patching import Patch

__all__ = ["apply_no_grad", "unresolved_names"]


class _Wrapped:
    """One method that a name has led to, and the objects for which it runs without gradients."""

    def __init__(self) -> None:
        self.for_all_objects = False
        self.object_ids: set[int] = set()

    def __call__(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as modes:
            if self.for_all_objects or (args and id(args[0]) in self.object_ids):
                for framework in current().frameworks.values():
                    modes.enter_context(framework.no_grad())
            return stock(*args, **kwargs)


class _WrappedMethods(dict[tuple[str, Any], _Wrapped]):
    """By the name in the setting, and the class or module that defines the method."""


def unresolved_names() -> list[str]:
    """The names in the setting that have not led to a method yet."""
    resolved = {name for name, _ in current().state(_WrappedMethods)}
    return [name for name in _names() if name not in resolved]


def apply_no_grad(roots: Mapping[str, Any], strict: bool = True) -> None:
    """Wrap the method that each name of the setting leads to now.

    A name starts at one of `roots`, at a variable of the calling code, at a layer's class, or at a module. If it
    leads nowhere and never has, that raises MemSafeError, or only warns if `strict` is false.
    """
    for name in _names():
        try:
            _wrap(name, named_roots(roots))
        except MemSafeError as error:
            if name not in unresolved_names():
                continue
            if strict:
                raise
            warn_once(str(error))


def _names() -> tuple[str, ...]:
    return settings().no_grad if settings().enable else ()


def _wrap(name: str, roots: Mapping[str, Any]) -> None:
    holder, method = _resolve(name, roots)
    is_object = not inspect.isclass(holder) and not inspect.ismodule(holder)
    start = type(holder) if is_object else holder
    owner = next((base for base in getattr(start, "__mro__", [start]) if method in vars(base)), None)
    stored = vars(owner)[method] if owner else None
    if not inspect.isfunction(getattr(stored, "__func__", stored)):
        raise MemSafeError(f"memsafe.no_grad: {name} is not a method or a function")

    methods = current().state(_WrappedMethods)
    wrapped = methods.get((name, owner))
    if wrapped is None:
        wrapped = methods[name, owner] = _Wrapped()
        module = getattr(owner, "__module__", None) or getattr(owner, "__name__", "")
        patch = Patch(module, method, "...", wrapped, "no_grad", lambda: name in _names(), in_model=True)
        current().patcher.install_on(owner, patch)
        log.info(f"{name} runs under no_grad")
    if not is_object or not inspect.isfunction(stored):  # a static or class method is not told its object
        wrapped.for_all_objects = True
    elif id(holder) not in wrapped.object_ids:
        wrapped.object_ids.add(id(holder))
        with suppress(TypeError):  # an object with `__slots__`
            weakref.finalize(holder, wrapped.object_ids.discard, id(holder))


def _resolve(name: str, roots: Mapping[str, Any]) -> tuple[Any, str]:
    """The object, class or module that holds the named method, and the method's name. A layer means its `forward`."""
    first, *middle, last = name.split(".")
    holder = _first_part(name, first, roots)
    for part in middle:
        holder = _attribute(name, holder, part)
    target = _attribute(name, holder, last)
    return (target, "forward") if _layers_in([target]) else (holder, last)


def _first_part(name: str, first: str, roots: Mapping[str, Any]) -> Any:
    parts = [part for layer in _layers_in(roots.values()) for part in (layer, *vars(layer).values())]
    classes = {base.__name__: base for part in parts for base in type(part).__mro__}
    known = {**classes, **roots}
    if first in known:
        return known[first]
    with suppress(ImportError):
        return importlib.import_module(first)
    hint = _hint(first, known, otherwise="start at model, a layer's class or a module")
    raise MemSafeError(f"memsafe.no_grad: nothing is called {first!r} in {name}; {hint}")


def _attribute(name: str, holder: Any, part: str) -> Any:
    if hasattr(holder, part):
        return getattr(holder, part)
    if inspect.ismodule(holder):
        with suppress(ImportError):
            return importlib.import_module(f"{holder.__name__}.{part}")
    hint = _hint(part, dir(holder), otherwise="check its spelling")
    raise MemSafeError(f"memsafe.no_grad: there is no {part!r} in {name}; {hint}")


def _layers_in(values: Iterable[Any]) -> list[Any]:
    frameworks = current().frameworks.values()
    return [layer for value in values for framework in frameworks for layer in framework.layers_in(value)]


def _hint(word: str, valid: Iterable[str], otherwise: str) -> str:
    nearest = nearest_word(word, valid)
    return f"did you mean '{nearest}'?" if nearest else otherwise
