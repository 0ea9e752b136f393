"""Merges the layers of settings. From weakest to strongest they are:

1. the `memsafe` block of the trainer's config, with its `-o` values
2. the keywords of `enable`, which hold in the whole process
3. the keywords of each open scope, outermost first. A scope is a `watch` block or a trainer's loop, and holds only in
   the thread that opened it and in the threads started inside it
4. `run --set`
"""

from __future__ import annotations

import json
import os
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
        self._pinned: Settings | None = None

    def settings(self) -> Settings:
        """The settings in force for the calling thread. Quick, since patches ask at every call."""
        if self._pinned:
            return self._pinned
        scope, version = self._innermost.get() or self._process, self._version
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
        """Add to the process's keywords. Inside a scope they also beat that scope's own, being the later word."""
        self.settings_with(keywords)
        for scope in (self._process, self._open_scopes()[0]):
            scope.keywords = {**scope.keywords, **keywords}
        self._version = object()

    @contextmanager
    def scope(self, keywords: Mapping[str, Any], config: ConfigBlock | None = None) -> Iterator[None]:
        """A block with settings of its own. Scopes may end in any order, and from any thread."""
        Settings.of(config.value if config else None, keywords)
        scope = _Scope(dict(keywords), config, self._open_scopes()[0])
        self._innermost.set(scope)
        try:
            yield
        finally:
            scope.is_open = False
            self._version = object()

    def pin(self, settings: Settings) -> None:
        """Use exactly these from now on. For a loader worker, which follows the loop that started it."""
        self._pinned = settings

    def _open_scopes(self) -> list[_Scope]:
        """Those of the calling thread, innermost first. The last is the process's."""
        scopes = []
        scope: _Scope | None = self._innermost.get() or self._process
        while scope:
            if scope.is_open:
                scopes.append(scope)
            scope = scope.outer
        return scopes
