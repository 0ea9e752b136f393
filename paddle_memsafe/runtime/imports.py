"""Calls back just before a module is imported, or just after.

This hook is our own because wrapt's, the usual choice, can only call back afterwards.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

__all__ = ["ImportHook"]


class ImportHook:
    """A finder for `sys.meta_path`. It finds nothing itself, but asks the finders that come after it.

    `on_loaded` is called with each module that `is_wanted` accepts the name of, once its code has run.
    """

    def __init__(self, is_wanted: Callable[[str], bool], on_loaded: Callable[[ModuleType], None]) -> None:
        self._is_wanted = is_wanted
        self._on_loaded = on_loaded
        self._actions: dict[str, list[Callable[[], None]]] = {}

    def attach(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def detach(self) -> None:
        self._actions.clear()
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def before_import(self, module: str, action: Callable[[], None]) -> None:
        """Run `action` just before `module` is imported, or now if it already is."""
        self.attach()
        if module in sys.modules:
            action()
        else:
            self._actions.setdefault(module, []).append(action)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        for action in self._actions.pop(name, ()):
            action()
        if not self._is_wanted(name):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                loader: Any = spec.loader and _NotifyingLoader(spec.loader, self._on_loaded)
                spec.loader = loader
                return spec
        return None


class _NotifyingLoader:
    def __init__(self, loader: Any, on_loaded: Callable[[ModuleType], None]) -> None:
        self._loader = loader
        self._on_loaded = on_loaded

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._on_loaded(module)
