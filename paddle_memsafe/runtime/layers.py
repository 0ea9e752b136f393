"""Merges the layers of settings. From weakest to strongest they are:

1. the `memsafe` block of the trainer's config, with its `-o` values
2. the keywords of `enable`, which hold in the whole process
3. the keywords of each open scope, outermost first. A scope is a `watch` block or a trainer's loop, and holds in
   the thread that opened it and in the threads started inside it. A thread that is in no scope, such as one of a pool
   that was made earlier, follows the main thread
4. `run --set`
"""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..settings import Settings
from .threads import ThreadValues

__all__ = ["SET_VARIABLE", "ConfigBlock", "SettingLayers"]

SET_VARIABLE = "PADDLE_MEMSAFE_SET"
"""`paddle-memsafe run` hands its `--set` values to the script in this environment variable, as JSON."""


class ConfigBlock(NamedTuple):
    """What a trainer's config holds under `memsafe`: a mapping, a bare true or false, or None."""

    value: object


@dataclass(eq=False)
class _Scope:
    keywords: Mapping[str, Any]
    config: ConfigBlock | None
    """None to use that of the scope around it."""
    outer: _Scope | None
    is_open: bool = True
    merged: tuple[object, Settings] | None = None
    """The last result of merging, and the `_version` that it is valid for."""


class SettingLayers:
    """Methods that take values raise MemSafeError for a bad one, and then change nothing."""

    def __init__(self, threads: ThreadValues) -> None:
        self._process = _Scope({}, ConfigBlock(None), None)
        self._innermost = threads.new(_Scope)
        self._version = object()
        """Replaced at every change."""
        self._innermost_of_main: _Scope | None = None

    def settings(self) -> Settings:
        """The settings in force for the calling thread. Quick, since patches ask at every call."""
        version, scope = self._version, self._visible_scope()
        merged = scope.merged
        if merged is None or merged[0] is not version:
            merged = scope.merged = version, self.settings_with({})
        return merged[1]

    def settings_with(self, keywords: Mapping[str, Any]) -> Settings:
        """What the settings would be inside a new scope with these keywords."""
        config = next(scope.config for scope in self._open_scopes() if scope.config)
        return Settings.of(config.value, self.keywords(), keywords, json.loads(os.environ.get(SET_VARIABLE, "{}")))

    def keywords(self) -> dict[str, Any]:
        """The values that were given in code, as the calling thread sees them."""
        return {key: value for scope in reversed(self._open_scopes()) for key, value in scope.keywords.items()}

    def set_config(self, config: ConfigBlock) -> None:
        """Replace the process's config layer."""
        Settings.of(config.value)
        self._process.config = config
        self._version = object()

    def add_keywords(self, keywords: Mapping[str, Any]) -> None:
        """Add to the process's keywords. They also override those of the scopes that this thread has open."""
        self.settings_with(keywords)
        for scope in self._chain(self._own_scope()):
            scope.keywords = {**scope.keywords, **keywords}
        self._version = object()

    @contextmanager
    def scope(self, keywords: Mapping[str, Any], config: ConfigBlock | None = None) -> Iterator[None]:
        """A block with settings of its own. Scopes may end in any order, and from any thread."""
        Settings.of(config.value if config else None, keywords)
        scope = _Scope(dict(keywords), config, self._own_scope())
        self._innermost.set(scope)
        if threading.current_thread() is threading.main_thread():
            self._innermost_of_main = scope
        try:
            yield
        finally:
            scope.is_open = False
            self._version = object()

    def adopt(self, settings: Settings) -> None:
        """Replace every layer by these settings. For a loader worker, which follows the loop that started it."""
        self._process, self._innermost_of_main = _Scope(dict(vars(settings)), ConfigBlock(None), None), None
        self._innermost.set(None)
        self._version = object()

    def _own_scope(self) -> _Scope:
        """The innermost open scope that the calling thread has opened or inherited, or else the process's."""
        return self._first_open(self._innermost.get())

    def _visible_scope(self) -> _Scope:
        scope = self._own_scope()
        if scope is self._process and threading.get_ident() != threading.main_thread().ident:
            return self._first_open(self._innermost_of_main)
        return scope

    def _first_open(self, scope: _Scope | None) -> _Scope:
        while scope and not scope.is_open:
            scope = scope.outer
        return scope or self._process

    def _open_scopes(self) -> list[_Scope]:
        return self._chain(self._visible_scope())

    def _chain(self, innermost: _Scope) -> list[_Scope]:
        """That scope and the open ones around it. The last is the process's."""
        scopes = [innermost]
        while scopes[-1].outer:
            scopes.append(self._first_open(scopes[-1].outer))
        return scopes
