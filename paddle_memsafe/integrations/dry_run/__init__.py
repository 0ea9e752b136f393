"""The side of `dry-run` that runs inside the user's script.

The trainer builds its real model and optimizer, and enters its own training loop. That loop is fed the worst batches in
place of its loader's, and each step is measured. Then the worst samples are evaluated, and the process ends.
"""

from __future__ import annotations

import functools
import importlib
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from ...log import log
from ...runtime import Patch, current

if TYPE_CHECKING:
    from ...diagnose.dry_runs import Measurements

__all__ = ["SCRATCH_VARIABLE", "finish", "read_measurements", "scratch_folder", "start"]

SCRATCH_VARIABLE = "PADDLE_MEMSAFE_DRY_RUN"
"""Names the folder that takes the measurements, and whatever the trainer would have written."""
_RESULT = "measurements.pickle"
_ADAPTERS = {"ppdet": ".ppdet", "tools.program": ".ppocr", "paddleocr.tools.program": ".ppocr"}


class Progress:
    is_measuring = False


def start() -> None:
    """Call as the script's interpreter starts."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # standard output is for the report
    patcher = current().patcher
    patcher.install(_NO_OTHER_TRAINING)
    for trigger, adapter in _ADAPTERS.items():
        patcher.imports.before_import(trigger, functools.partial(_load, adapter))


def _load(adapter: str) -> None:
    current().patcher.install(importlib.import_module(adapter, __name__).PATCHES)


def scratch_folder() -> str:
    return os.environ[SCRATCH_VARIABLE]


def finish(found: Measurements) -> NoReturn:
    """End the process at once. The script must not go on to train, or to save anything."""
    Path(scratch_folder(), _RESULT).write_bytes(pickle.dumps(found))
    _exit(0)


def read_measurements(scratch: Path) -> Measurements | None:
    path = scratch / _RESULT
    return pickle.loads(path.read_bytes()) if path.exists() else None


def _exit(status: int) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _refuse_training(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not current().state(Progress).is_measuring:
        log.error("this script trains without a trainer that dry-run knows, so it is stopped before its first update")
        _exit(0)
    return stock(*args, **kwargs)


_NO_OTHER_TRAINING = [
    Patch(module, target, "...", _refuse_training, "stopping an unknown training", optional=True)
    for module, target in (
        ("paddle.optimizer.optimizer", "Optimizer.step"),
        ("paddle.optimizer.optimizer", "Optimizer.minimize"),
        ("paddle.optimizer.adam", "Adam.step"),
        ("paddle.optimizer.adamw", "AdamW.step"),
        ("torch.autograd", "backward"),
    )
]
