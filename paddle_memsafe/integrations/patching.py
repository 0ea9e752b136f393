"""The one way other people's code is replaced: checked, idempotent, reversible, before or after its import."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from .unprotected import report_unprotected

__all__ = [
    "Patch",
    "UnrecognisedCode",
    "before_import",
    "catch_up",
    "global_of",
    "install",
    "install_on",
    "installed",
    "remove",
    "stock_models",
    "temporary_attr",
    "uninstall",
    "with_globals",
]


class UnrecognisedCode(Exception):
    """Raised by a wrapper, before it has changed anything, to have stock code run instead, with one warning."""


@dataclass(frozen=True, eq=False)
class Patch:
    """Route calls of `module.target` to `wrapper(stock, *args, **kwargs)`."""

    module: str
    target: str
    """`function` or `Class.method`."""
    parameters: str
    """The expected parameter names, separated by spaces. A final `...` allows more."""
    wrapper: Callable[..., Any]
    protects: str
    """What is unprotected if the code is not recognised."""
    when: Callable[[], bool] = lambda: True
    """Asked at each call; while it is false the call goes straight to stock."""
    uses: str = ""
    """Names that the stock body must mention, for wrappers that rely on how it works."""
    optional: bool = False
    """Some releases lack the target, so its absence is no cause for a warning."""
    in_model: bool = False
    """Runs inside a model's forward, so it must be out of sight while Paddle converts that to a static graph."""


@dataclass(frozen=True, eq=False)
class _Applied:
    patch: Patch
    owner: Any
    name: str
    stock: Any
    """None if the class inherits it."""
    replacement: Any

    def switch(self, on: bool) -> None:
        old, new = (self.stock, self.replacement) if on else (self.replacement, self.stock)
        if vars(self.owner).get(self.name) is not old:  # someone has patched over this one since
            return
        if new is None:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, new)

    def switch_copies(self, on: bool) -> None:
        """Follow `from module import function` within the same package, a trainer's tools and the main script."""
        if isinstance(self.owner, ModuleType):
            packages = ("__main__", "tools", self.patch.module.partition(".")[0])
            for name, module in list(sys.modules.items()):
                if name.partition(".")[0] in packages and module is not None:
                    _Applied(self.patch, module, self.name, self.stock, self.replacement).switch(on)


_patches: list[Patch] = []
_waiting: list[Patch] = []
_applied: list[_Applied] = []
_before: dict[str, list[Callable[[], None]]] = {}


def install(patches: Sequence[Patch]) -> None:
    """Apply patches to modules that are imported now, and to the others as they are imported."""
    _hook_imports()
    for patch in patches:
        if patch not in _patches:
            _patches.append(patch)
            _waiting.append(patch)
    catch_up()


def catch_up() -> None:
    """Apply waiting patches to modules that have finished loading, however they got into `sys.modules`."""
    for patch in list(_waiting):
        module = sys.modules.get(patch.module)
        if module and not getattr(module.__spec__, "_initializing", False):
            _waiting.remove(patch)
            _apply(patch, module)


def install_on(owner: Any, patch: Patch) -> None:
    """Apply a patch to a class or module that the user has named, whatever its parameters."""
    _patches.append(patch)
    _replace(patch, owner, patch.target)


def installed(protects: str) -> bool:
    return any(patch.protects == protects for patch in _patches)


def remove(patch: Patch) -> None:
    _patches.remove(patch)
    if patch in _waiting:
        _waiting.remove(patch)
    for applied in [applied for applied in _applied if applied.patch is patch]:
        applied.switch(False)
        applied.switch_copies(False)
        _applied.remove(applied)


def before_import(module: str, action: Callable[[], None]) -> None:
    """Run `action` just before `module` is imported, or now if it already is."""
    _hook_imports()
    if module in sys.modules:
        action()
    else:
        _before.setdefault(module, []).append(action)


def uninstall() -> None:
    """Put everything back."""
    while _patches:
        remove(_patches[-1])
    _before.clear()
    if _FINDER in sys.meta_path:
        sys.meta_path.remove(_FINDER)


@contextmanager
def stock_models() -> Iterator[None]:
    """Take the `in_model` patches out for a while."""
    hidden = [a for a in _applied if a.patch.in_model and vars(a.owner).get(a.name) is a.replacement]
    for applied in reversed(hidden):
        applied.switch(False)
    try:
        yield
    finally:
        for applied in hidden:
            applied.switch(True)


@contextmanager
def temporary_attr(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give a module or an object another attribute for the length of one call."""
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


def _apply(patch: Patch, module: ModuleType) -> None:
    class_name, _, name = patch.target.rpartition(".")
    owner = getattr(module, class_name, None) if class_name else module
    stock = vars(owner).get(name) if owner is not None else None
    if stock is None and patch.optional:
        return
    if stock is None or not _recognised(patch, stock):
        _report_refusal(patch)
        return
    _replace(patch, owner, name)


def _report_refusal(patch: Patch) -> None:
    report_unprotected(
        f"{patch.module}.{patch.target} is not code this version knows, so it is left alone. "
        f"Unprotected: {patch.protects}."
    )


def _replace(patch: Patch, owner: Any, name: str) -> None:
    inherited = name not in vars(owner)
    stored = getattr(owner, name) if inherited else vars(owner)[name]
    stock = getattr(stored, "__func__", stored)  # inside a staticmethod or classmethod

    @functools.wraps(stock)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        if patch in _patches and patch.when():
            try:
                return patch.wrapper(stock, *args, **kwargs)
            except UnrecognisedCode:
                _report_refusal(patch)
        return stock(*args, **kwargs)

    applied = _Applied(
        patch, owner, name, None if inherited else stored, replacement if stored is stock else type(stored)(replacement)
    )
    applied.switch(True)
    applied.switch_copies(True)
    _applied.append(applied)


def _recognised(patch: Patch, stock: Any) -> bool:
    if not inspect.isfunction(stock):
        return False
    found, expected = list(inspect.signature(stock).parameters), patch.parameters.split()
    if expected[-1:] == ["..."]:
        expected.pop()
        found = found[: len(expected)]
    return found == expected and set(patch.uses.split()) <= _names_in(inspect.unwrap(stock).__code__)


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


class _PatchingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for patch in list(_waiting):
            if patch.module == module.__name__:
                _waiting.remove(patch)
                _apply(patch, module)


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        for action in _before.pop(name, ()):
            action()
        if not any(patch.module == name for patch in _waiting):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                loader: Any = spec.loader and _PatchingLoader(spec.loader)
                spec.loader = loader
                return spec
        return None


_FINDER = _Finder()


def _hook_imports() -> None:
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
