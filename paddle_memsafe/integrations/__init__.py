"""The only code that imports or patches Paddle's trainers.

Importing this is cheap and loads no NumPy, since scripts set thread counts in the environment before they import it.
"""

from __future__ import annotations

import functools
import importlib
import sys
from contextlib import suppress
from typing import Any

from . import patching, state

__all__ = ["disable", "enable", "install_framework"]

# The first import of the key loads the patches in the value.
_TRAINERS = {
    "ppdet": ".ppdet",
    "ppocr": ".ppocr",
    "tools.program": ".ppocr",
    "tools.infer.utility": ".ppocr",
    "paddleocr": ".ppocr",
    "paddlex.repo_apis": ".paddlex",
}


def enable(**settings: Any) -> None:
    """Protect PaddleDetection and PaddleOCR in this process, whether they are imported before or after.

    The trainers that PaddleX starts from this process are protected too, with the same settings.

    Keywords are those of the `memsafe` config block, and beat it. Calling again adds to the earlier keywords.
    """
    state.set_keywords(settings)
    state.protecting = True
    install_framework()
    for trigger, integration in _TRAINERS.items():
        patching.before_import(trigger, functools.partial(_load, integration))
    if state.settings().no_grad:
        patching.before_import("paddle", lambda: importlib.import_module(".no_grad", __name__).apply_at_first_forward())


def install_framework() -> None:
    """Patch Paddle's data loader and static conversion, but no trainer."""
    patching.before_import("paddle", functools.partial(_load, ".framework"))


def disable() -> None:
    """Restore the stock code, and forget the settings given to `enable`."""
    patching.uninstall()
    state.reset()


def _load(integration: str) -> None:
    if "paddle" not in sys.modules:
        # Paddle 2.6 exports its own zlib and C++ symbols, which crash these modules if they load after it.
        for name in ("zlib", "pyclipper"):
            with suppress(ImportError):
                importlib.import_module(name)
    patching.install(importlib.import_module(integration, __name__).PATCHES)
