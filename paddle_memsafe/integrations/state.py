"""The settings in force in this process, from the trainer's config, keywords and `--set`."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ..errors import log
from ..settings import Settings

__all__ = [
    "SET_VARIABLE",
    "active",
    "announce",
    "keywords",
    "overridden",
    "reset",
    "restore",
    "set_config",
    "set_keywords",
    "settings",
    "snapshot",
]

SET_VARIABLE = "PADDLE_MEMSAFE_SET"
"""`paddle-memsafe run` hands its `--set` values to the script in this environment variable, as JSON."""

protecting = False
"""Whether `enable` has been called, and not only a watch begun."""
on_reset: list[Callable[[], None]] = []
"""How integrations forget what they know when `disable` is called."""
on_uncaught_error: list[Callable[[BaseException], None]] = []
"""Called under `run` with the exception that ends the main thread."""
_config: Any = None
_keywords: dict[str, Any] = {}
_settings = Settings()
_announced = ""


def settings() -> Settings:
    return _settings


def keywords() -> dict[str, Any]:
    """The values given in code."""
    return dict(_keywords)


def active(key: str) -> Callable[[], bool]:
    """A `Patch.when` that holds while the toolkit is enabled and the setting `key` is not off."""
    return lambda: _settings.enable and getattr(_settings, key) not in ("off", False, ())


def set_config(block: Any) -> Settings:
    """Take the `memsafe` block of the trainer's config, with its `-o` values already merged."""
    return _update(block, _keywords)


def set_keywords(keywords: dict[str, Any]) -> Settings:
    """Add to the values given in code."""
    return _update(_config, {**_keywords, **keywords})


@contextmanager
def overridden(keywords: dict[str, Any]) -> Iterator[None]:
    """`set_keywords`, for the length of a block."""
    before = _keywords
    set_keywords(keywords)
    try:
        yield
    finally:
        _update(_config, before)


def snapshot() -> tuple[Settings, bool]:
    """What a loader worker needs, in a form that can be pickled."""
    return _settings, protecting


def restore(saved: tuple[Settings, bool]) -> None:
    from . import enable, install_framework

    global _settings
    (enable if saved[1] else install_framework)()
    _settings = saved[0]


def reset() -> None:
    global _config, _keywords, _settings, _announced, protecting
    for forget in on_reset:
        forget()
    _config, _keywords, _settings, _announced, protecting = None, {}, Settings(), "", False


def announce(trainer: str, *keys: str) -> None:
    """Log what is active, unless that is what was last logged."""
    global _announced
    values = ", ".join(f"{key}={str(getattr(_settings, key)).lower()}" for key in keys)
    line = f"active for {trainer}: {values}" if _settings.enable else f"enable=false, so {trainer} runs as stock"
    if line != _announced:
        _announced = line
        log.info(line)


def _update(config: Any, keywords: dict[str, Any]) -> Settings:
    global _config, _keywords, _settings
    _settings = Settings.of(config, keywords, json.loads(os.environ.get(SET_VARIABLE, "{}")))
    _config, _keywords = config, keywords
    return _settings
