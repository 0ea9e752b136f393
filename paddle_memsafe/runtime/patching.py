"""The one way other people's code is replaced: checked, idempotent, reversible, before or after its import."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from types import CodeType, ModuleType
from typing import Any

from ..terms import Protection
from .imports import ImportHook, can_be_imported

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
    """Some releases lack the target, and then have nothing that it would protect. Its absence needs no warning."""
    one_of: str = ""
    """Names a set of alternatives, such as one method under the names of several releases. One of them must apply."""
    guard: Protection | None = None
    """The guard that it puts in place. None for a patch that only watches, or only helps another."""
    in_model: bool = False
    """Runs inside a model's forward, so it must do nothing in a thread that converts the model to a static graph."""
    is_entry_point: bool = False
    """Users' own modules import this function, perhaps before the patch is applied. Their copies are replaced too."""

    @property
    def name(self) -> str:
        return f"{self.module}.{self.target}"


class _Suspension(threading.local):
    is_on = False


@dataclass(frozen=True, eq=False)
class _Replacement:
    """An attribute of a class or a module, and the two values that it can have."""

    patch: Patch
    owner: Any
    name: str
    stock: Any
    """None if the class inherits it."""
    patched: Any
    users_copies: list[_Replacement] = field(default_factory=list)
    """Of an entry point: the globals of any module that held `stock`, under any name."""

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
        if on and self.patch.is_entry_point:
            self.users_copies.extend(replace(self, owner=owner, name=name) for owner, name in _holders_of(self.stock))
        for copy in self.users_copies:
            copy.switch(on)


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
        self._refused: list[Patch] = []
        """Their targets run as stock, and the user has been told."""
        self._absent: list[Patch] = []
        """Alternatives whose targets do not exist, while others of their set may still apply."""
        self._modules_found: set[str] = set()
        """They exist, though they may not have been imported yet."""
        self._suspension = _Suspension()

    def install(self, patches: Sequence[Patch], within: str | None = None) -> None:
        """Apply patches to modules that are imported now, and to the others as they are imported.

        Once the package `within` is imported, it must hold the module of each patch for it that is not optional.
        """
        with self._lock:
            self.imports.attach()
            for patch in patches:
                if patch not in self._installed:
                    self._installed.add(patch)
                    self._waiting.append(patch)
            self.apply_pending()
        if within:
            self.imports.before_import(within, functools.partial(self._refuse_missing_modules, within))

    def apply_pending(self) -> None:
        """Apply waiting patches to modules that have finished loading, however they got into `sys.modules`."""
        for patch in list(self._waiting):
            module = sys.modules.get(patch.module)
            if module and not getattr(module.__spec__, "_initializing", False):
                self._apply_waiting(module, patch.module)

    def install_on(self, owner: Any, patch: Patch) -> None:
        """Apply a patch to this class or module, in place of the one that it names, and without checking its code."""
        with self._lock:
            self._installed.add(patch)
            self._replace(patch, owner, patch.target.rpartition(".")[2])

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

    def applied(self) -> list[Patch]:
        """The patches that have replaced their targets, and have not had to fall back to stock code."""
        patches = [replacement.patch for replacement in list(self._replacements)]
        return [patch for patch in patches if patch in self._installed and patch not in self._refused]

    def refused(self) -> list[Patch]:
        """The patches whose targets run as stock."""
        return list(self._refused)

    def refuse(self, patch: Patch, message: str | None = None) -> None:
        """Note that the target runs as stock, and tell the user."""
        if patch not in self._refused:
            self._refused.append(patch)
        reason = message or f"{patch.name} is not code this version knows, so it is left alone."
        self._on_refusal(f"{reason} Unprotected: {patch.protects}.")

    def note_fallback(self, target: str) -> None:
        """For a wrapper that has run stock code in place of its guard, and tells the user why itself."""
        self._refused += [patch for patch in self.applied() if patch.target == target]

    @contextmanager
    def model_patches_suspended(self) -> Iterator[None]:
        """For the length of a block, `in_model` patches pass this thread's calls straight to stock.

        Paddle's converter looks beneath `functools.wraps`, so it reads stock's source and not ours.
        """
        before, self._suspension.is_on = self._suspension.is_on, True
        try:
            yield
        finally:
            self._suspension.is_on = before

    def after_fork(self) -> None:
        """The thread that held the lock does not exist in the child."""
        self._lock = threading.RLock()

    def _is_active(self, patch: Patch) -> bool:
        patcher = self
        while patcher.successor:
            patcher = patcher.successor
        return patch in patcher._installed and not (patch.in_model and patcher._suspension.is_on)

    def _is_waiting_for(self, module_name: str) -> bool:
        return any(patch.module == module_name for patch in self._waiting)

    def _apply_waiting(self, module: ModuleType, module_name: str | None = None) -> None:
        with self._lock:
            for patch in list(self._waiting):
                if patch.module == (module_name or module.__name__):
                    self._waiting.remove(patch)
                    try:
                        self._apply(patch, module)
                    except Exception as error:  # this runs inside the user's `import`, which must go on
                        self.refuse(patch, f"{patch.name} could not be patched ({type(error).__name__}: {error}).")
            self._refuse_unmet_alternatives()

    def _apply(self, patch: Patch, module: ModuleType) -> None:
        class_name, _, name = patch.target.rpartition(".")
        owner = getattr(module, class_name, None) if class_name else module
        stock = vars(owner).get(name) if owner is not None else None
        if _is_recognised(patch, stock):
            self._replace(patch, owner, name)
        elif stock is not None:
            self.refuse(patch)
        elif patch.one_of:
            self._absent.append(patch)
        elif not patch.optional:
            self.refuse(patch, f"{patch.name} does not exist here, so its guard is not in place.")

    def _refuse_unmet_alternatives(self) -> None:
        """Tell the user of each set of alternatives of which no target exists, once all that can be tried have been."""
        found = [*(replacement.patch for replacement in self._replacements), *self._refused]
        still_to_try = [
            each for each in self._waiting if each.module in sys.modules or each.module in self._modules_found
        ]
        for group in {patch.one_of for patch in self._absent} - {patch.one_of for patch in found + still_to_try}:
            absent = [patch for patch in self._absent if patch.one_of == group]
            names = " nor ".join(patch.name for patch in absent)
            self.refuse(absent[0], f"Neither {names} exists here, so their guard is not in place.")

    def _refuse_missing_modules(self, package: str) -> None:
        """A patch for a module that has been moved or renamed would otherwise wait for ever, in silence."""
        with self._lock:
            for patch in list(self._waiting):
                if patch.optional or package not in sys.modules or not patch.module.startswith(f"{package}."):
                    continue
                if can_be_imported(patch.module, sys.modules[package]):
                    self._modules_found.add(patch.module)
                    continue
                self._waiting.remove(patch)
                if patch.one_of:
                    self._absent.append(patch)
                else:
                    self.refuse(patch, f"{patch.module} does not exist here, so its guard is not in place.")
            self._refuse_unmet_alternatives()

    def _replace(self, patch: Patch, owner: Any, name: str) -> None:
        is_inherited = name not in vars(owner)
        stored = getattr(owner, name) if is_inherited else vars(owner)[name]
        stock = getattr(stored, "__func__", stored)  # inside a staticmethod or classmethod

        @functools.wraps(stock)
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            if self._is_active(patch) and patch.when():
                try:
                    return patch.wrapper(stock, *args, **kwargs)
                except UnrecognisedCode as error:
                    self.refuse(patch, f"{patch.name} is not code this version knows ({error}), so it is left alone.")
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


def _holders_of(function: object) -> Iterator[tuple[ModuleType, str]]:
    """Each module that has this function as a global, and the name that it has there."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            variables = object.__getattribute__(module, "__dict__")  # `vars` would load a lazy module
            yield from [(module, name) for name, value in variables.copy().items() if value is function]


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
