"""Calls back just before a module is imported, or just after.

This hook is our own because wrapt's, the usual choice, can only call back afterwards.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

__all__ = ["ImportHook", "can_be_imported"]


def can_be_imported(name: str, package: ModuleType) -> bool:
    """Whether `package` holds the module with that full name, at any depth. No code of it is run."""
    search_path = list(getattr(package, "__path__", ()))
    for part in name.removeprefix(f"{package.__name__}.").split("."):
        spec = PathFinder.find_spec(part, search_path)
        if spec is None:
            return False
        # Not the spec's own list: that of a namespace package looks for its parent among the imported modules.
        search_path = [os.path.join(folder, part) for folder in search_path]
    return True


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
        """Run `action` just before the code of `module` runs, or now if it is already imported."""
        self.attach()
        if module in sys.modules:
            action()
        else:
            self._actions.setdefault(module, []).append(action)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._actions and not self._is_wanted(name):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is None:
                continue
            if spec.loader is None:  # a namespace package, which has no code to wait for
                self._run_actions(name)
            else:
                loader: Any = _NotifyingLoader(spec.loader, self._run_actions, self._on_loaded)
                spec.loader = loader
            return spec
        return None

    def _run_actions(self, name: str) -> None:
        for action in self._actions.pop(name, ()):
            action()


class _NotifyingLoader:
    """Actions run here and not in the finder. That holds Python's global import lock, so importing could deadlock."""

    def __init__(self, loader: Any, before: Callable[[str], None], after: Callable[[ModuleType], None]) -> None:
        self._loader = loader
        self._before = before
        self._after = after

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._before(module.__name__)
        self._loader.exec_module(module)
        self._after(module)
