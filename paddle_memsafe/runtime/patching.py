"""The one way other people's code is replaced: checked, idempotent, reversible, before or after its import."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import CodeType, ModuleType
from typing import Any

from .imports import ImportHook

__all__ = ["Patch", "Patcher", "UnrecognisedCode"]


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
class _Replacement:
    """An attribute of a class or a module, and the two values that it can have."""

    patch: Patch
    owner: Any
    name: str
    stock: Any
    """None if the class inherits it."""
    patched: Any

    def switch(self, on: bool) -> bool:
        """Returns False, and changes nothing, if something else has replaced the attribute since."""
        old, new = (self.stock, self.patched) if on else (self.patched, self.stock)
        if vars(self.owner).get(self.name) is not old:
            return False
        if new is None:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, new)
        return True

    def switch_copies(self, on: bool) -> None:
        """Follow `from module import function` within the same package, a trainer's tools and the main script."""
        if isinstance(self.owner, ModuleType):
            packages = ("__main__", "tools", self.patch.module.partition(".")[0])
            for name, module in list(sys.modules.items()):
                if name.partition(".")[0] in packages and module is not None:
                    replace(self, owner=module).switch(on)


class Patcher:
    """Installs and removes patches, from any thread and in any order.

    `on_refusal` is given a message for each patch whose target is not the code that it expects.
    """

    def __init__(self, on_refusal: Callable[[str], None]) -> None:
        self.successor: Patcher | None = None
        """Set when this one is dropped. A script may have kept a patched function, which then follows that one."""
        self.imports = ImportHook(self._is_waiting_for, self._apply_waiting)
        self._on_refusal = on_refusal
        self._lock = threading.RLock()
        self._installed: set[Patch] = set()
        self._waiting: list[Patch] = []
        """Installed, but their modules have not been imported."""
        self._replacements: list[_Replacement] = []
        self._hidden: list[_Replacement] = []
        self._hiding_blocks = 0

    def install(self, patches: Sequence[Patch]) -> None:
        """Apply patches to modules that are imported now, and to the others as they are imported."""
        with self._lock:
            self.imports.attach()
            for patch in patches:
                if patch not in self._installed:
                    self._installed.add(patch)
                    self._waiting.append(patch)
            self.apply_pending()

    def apply_pending(self) -> None:
        """Apply waiting patches to modules that have finished loading, however they got into `sys.modules`."""
        for patch in list(self._waiting):
            module = sys.modules.get(patch.module)
            if module and not getattr(module.__spec__, "_initializing", False):
                self._apply_waiting(module, patch.module)

    def install_on(self, owner: Any, patch: Patch) -> None:
        """Apply a patch to the attribute `patch.target` of this class or module, without checking its code."""
        with self._lock:
            self._installed.add(patch)
            self._replace(patch, owner, patch.target)

    def remove(self, patch: Patch) -> None:
        """If a later patch wraps this one, it passes calls through until that one is removed."""
        with self._lock:
            self._installed.discard(patch)
            if patch in self._waiting:
                self._waiting.remove(patch)
            self._take_out_removed()

    def remove_all(self) -> None:
        with self._lock:
            self._installed.clear()
            self._waiting.clear()
            self._take_out_removed()
            self.imports.detach()

    @contextmanager
    def model_patches_suspended(self) -> Iterator[None]:
        """Take the `in_model` patches out for the length of a block."""
        with self._lock:
            self._hiding_blocks += 1
            for replacement in reversed(self._replacements):
                if replacement.patch.in_model and replacement.switch(False):
                    self._hidden.append(replacement)
        try:
            yield
        finally:
            with self._lock:
                self._hiding_blocks -= 1
                if self._hidden and not self._hiding_blocks:
                    while self._hidden:
                        self._hidden.pop().switch(True)
                    self._take_out_removed()

    def after_fork(self) -> None:
        """The thread that held the lock does not exist in the child."""
        self._lock = threading.RLock()

    def _is_active(self, patch: Patch) -> bool:
        patcher = self
        while patcher.successor:
            patcher = patcher.successor
        return patch in patcher._installed

    def _is_waiting_for(self, module_name: str) -> bool:
        return any(patch.module == module_name for patch in self._waiting)

    def _apply_waiting(self, module: ModuleType, module_name: str | None = None) -> None:
        with self._lock:
            for patch in list(self._waiting):
                if patch.module == (module_name or module.__name__):
                    self._waiting.remove(patch)
                    self._apply(patch, module)

    def _apply(self, patch: Patch, module: ModuleType) -> None:
        class_name, _, name = patch.target.rpartition(".")
        owner = getattr(module, class_name, None) if class_name else module
        stock = vars(owner).get(name) if owner is not None else None
        if stock is None and patch.optional:
            return
        if _is_recognised(patch, stock):
            self._replace(patch, owner, name)
        else:
            self._refuse(patch)

    def _refuse(self, patch: Patch) -> None:
        self._on_refusal(
            f"{patch.module}.{patch.target} is not code this version knows, so it is left alone. "
            f"Unprotected: {patch.protects}."
        )

    def _replace(self, patch: Patch, owner: Any, name: str) -> None:
        is_inherited = name not in vars(owner)
        stored = getattr(owner, name) if is_inherited else vars(owner)[name]
        stock = getattr(stored, "__func__", stored)  # inside a staticmethod or classmethod

        @functools.wraps(stock)
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            if self._is_active(patch) and patch.when():
                try:
                    return patch.wrapper(stock, *args, **kwargs)
                except UnrecognisedCode:
                    self._refuse(patch)
            return stock(*args, **kwargs)

        patched = dispatch if stored is stock else type(stored)(dispatch)
        replacement = _Replacement(patch, owner, name, None if is_inherited else stored, patched)
        replacement.switch(True)
        replacement.switch_copies(True)
        self._replacements.append(replacement)

    def _take_out_removed(self) -> None:
        for replacement in reversed(list(self._replacements)):
            if replacement.patch not in self._installed:
                was_on_top = replacement.switch(False)
                replacement.switch_copies(False)
                if was_on_top:
                    self._replacements.remove(replacement)


def _is_recognised(patch: Patch, stock: Any) -> bool:
    if not inspect.isfunction(stock):
        return False
    found, expected = list(inspect.signature(stock).parameters), patch.parameters.split()
    if expected[-1:] == ["..."]:
        expected.pop()
        found = found[: len(expected)]
    return found == expected and set(patch.uses.split()) <= _names_in(inspect.unwrap(stock).__code__)


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
