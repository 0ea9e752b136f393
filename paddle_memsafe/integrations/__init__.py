"""The only code that imports or patches a framework or a trainer. Each has a thin adapter here.

An adapter is a package or a module with a function `install(runtime)`. It is loaded just before the code that it patches
is first imported, so importing this package is cheap and loads no NumPy. A trainer's package imports its
modules inside `install`, so that its sample names can load without them.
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
from ..trainers import TRAINERS

if TYPE_CHECKING:
    from ..runtime.loop import Loop

__all__ = ["disable", "enable", "import_adapter", "patch_frameworks", "watch"]

# The first import of a key loads the adapter in its value.
_FRAMEWORKS = {
    "paddle": "frameworks.paddle",
    "torch": "frameworks.torch",
    "mmengine": "frameworks.mmlab",
    "mmocr": "frameworks.mmlab",
}


def enable(**settings: Any) -> None:
    """Protect the trainers and the deployed models in this process, whether they are imported before or after.

    The trainers that PaddleX starts from this process are protected too, with the same settings.

    Keywords are those of the `memsafe` config block, and beat it. Calling again adds to the earlier keywords.
    """
    runtime.current().layers.add_keywords(settings)
    runtime.current().is_protecting = True
    patch_frameworks()
    for trainer in TRAINERS:
        _load_on_import(trainer.adapters)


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


def import_adapter(name: str) -> Any:
    """A module of this package, as the registry of trainers names it."""
    return importlib.import_module(f".{name}", __name__)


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
        import_adapter(adapter).install(runtime.current())
    except Exception as error:  # this runs inside the user's `import`, which must go on
        runtime.report_unprotected(
            f"The toolkit's adapter for {adapter.removeprefix('frameworks.')} failed to load ({type(error).__name__}: {error}). "
            "That code runs as stock, with no guard.",
            "Install paddle_memsafe again, in this Python. If the error stays, report it.",
        )
