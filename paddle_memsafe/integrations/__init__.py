"""The only code that imports or patches a framework or a trainer. Each has a thin adapter here.

An adapter is a package or a module with a function `install(runtime)`. It is loaded just before the code that it patches
is first imported, so importing this package is cheap and loads no NumPy.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from .. import runtime
from ..runtime.single_use import SingleUse

if TYPE_CHECKING:
    from ..runtime.loop import Loop

__all__ = ["GUARDED_MODULES", "disable", "enable", "patch_frameworks", "watch"]

# The first import of a key loads the adapter in its value.
_FRAMEWORKS = {"paddle": ".paddle", "torch": ".torch", "mmengine": ".mmlab", "mmocr": ".mmlab"}
_TRAINERS = {
    "ppdet": ".ppdet",
    "ppocr": ".ppocr",
    "tools.program": ".ppocr",
    "tools.infer.utility": ".ppocr",
    "paddleocr": ".ppocr",
    "paddlex.repo_apis": ".paddlex",
    "paddlex.inference": ".paddlex",
    "picodet_postprocess": ".ppdet_deploy",  # which only that script imports
}
GUARDED_MODULES = ("ppdet.modeling", "tools.program", "paddleocr.tools.program", "mmocr")
"""A script that imports none of these is told by `run` that no guard covered it."""


def enable(**settings: Any) -> None:
    """Protect PaddleDetection and PaddleOCR in this process, whether they are imported before or after.

    The trainers that PaddleX starts from this process are protected too, with the same settings.

    Keywords are those of the `memsafe` config block, and beat it. Calling again adds to the earlier keywords.
    """
    runtime.current().layers.add_keywords(settings)
    runtime.current().is_protecting = True
    patch_frameworks()
    _load_on_import(_TRAINERS)


def disable() -> None:
    """Restore the stock code, end every record, and forget the settings given to `enable`."""
    runtime.drop()


def watch(**settings: Any) -> SingleUse[Loop]:
    """Record and diagnose a hand-written loop. Keywords are settings, and hold inside the block.

    >>> with watch(log_dir="output/memsafe") as run:
    ...     for batch in loader:
    ...         run.step("train")
    ...         train_on(batch)
    """

    @contextmanager
    def block() -> Iterator[Loop]:
        from ..runtime.loop import Loop  # not at the top, because it loads NumPy

        patch_frameworks()
        runtime.current().loops.end_abandoned()
        with runtime.current().layers.scope(settings), Loop("watch").running() as loop:
            yield loop

    return SingleUse(block, "this watch() object has been entered before: call watch(...) again for each `with` block")


def patch_frameworks() -> None:
    """Patch what watching needs, such as the data loader, but no trainer."""
    runtime.current().follow_threads()
    _load_on_import(_FRAMEWORKS)


def _load_on_import(adapters: Mapping[str, str]) -> None:
    for trigger, adapter in adapters.items():
        runtime.current().patcher.imports.before_import(trigger, functools.partial(_load, adapter))


def _load(adapter: str) -> None:
    if "paddle.version" not in sys.modules:  # none of Paddle's code has run yet
        # Paddle 2.6 exports its own zlib and C++ symbols, which crash these modules if they load after it.
        for name in ("zlib", "pyclipper"):
            with suppress(ImportError):
                importlib.import_module(name)
    try:
        importlib.import_module(adapter, __name__).install(runtime.current())
    except Exception as error:  # this runs inside the user's `import`, which must go on
        runtime.report_unprotected(
            f"The toolkit's adapter for {adapter.lstrip('.')} failed to load ({type(error).__name__}: {error}). "
            "That code runs as stock, with no guard.",
            "Install paddle_memsafe again, in this Python. If the error stays, report it.",
        )
