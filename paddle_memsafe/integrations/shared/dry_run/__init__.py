"""The side of `dry-run` that runs inside the user's script.

The trainer builds its real model and optimizer, and enters its own training loop. That loop is fed the worst batches in
place of its loader's, and each step is measured. Then the worst samples are evaluated, and the process ends.
"""

from __future__ import annotations

import functools
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from ....runtime import Patch, current
from ....trainers import TRAINERS
from ... import import_adapter

if TYPE_CHECKING:
    from ....diagnose.measurements import Measurements

__all__ = ["SCRATCH_VARIABLE", "finish", "read_outcome", "refuse", "save", "scratch_folder", "start"]

SCRATCH_VARIABLE = "PADDLE_MEMSAFE_DRY_RUN"
"""Names the folder that takes the measurements, and whatever the trainer would have written."""
_RESULT = "measurements.pickle"


class Progress:
    is_measuring = False


def start() -> None:
    """Call as the script's interpreter starts."""
    _send_output_to_stderr()
    patcher = current().patcher
    patcher.install(_NO_OTHER_TRAINING)
    for trainer in TRAINERS:
        for trigger, adapter in trainer.dry_runs.items():
            patcher.imports.before_import(trigger, functools.partial(_load, adapter))


def _send_output_to_stderr() -> None:
    """Standard output is for the report. On Windows the old stream would go on using the console that `dup2` closes."""
    descriptor = sys.stdout.fileno()
    os.dup2(sys.stderr.fileno(), descriptor)
    stream = open(descriptor, "w", 1, sys.stderr.encoding, sys.stderr.errors, closefd=False)  # noqa: SIM115
    sys.stdout = sys.__stdout__ = stream  # type: ignore[misc]


def _load(adapter: str) -> None:
    current().patcher.install(import_adapter(adapter).PATCHES)


def scratch_folder() -> str:
    return os.environ[SCRATCH_VARIABLE]


def save(outcome: Measurements | str) -> None:
    """The file is replaced whole, so that a process that is killed leaves the last one readable."""
    draft = Path(scratch_folder(), f"{_RESULT}.new")
    draft.write_bytes(pickle.dumps(outcome))
    draft.replace(draft.with_name(_RESULT))


def finish(found: Measurements) -> NoReturn:
    """End the process at once. The script must not go on to train, or to save anything."""
    found.has_ended = True
    save(found)
    _exit(0)


def refuse(reason: str) -> NoReturn:
    """End the process, since this training cannot be measured."""
    save(reason)
    _exit(0)


def read_outcome(scratch: Path) -> Measurements | str | None:
    """What was measured, or the reason for a refusal. None if no trainer was reached."""
    path = scratch / _RESULT
    return pickle.loads(path.read_bytes()) if path.exists() else None


def _exit(status: int) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _refuse_training(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not current().state(Progress).is_measuring:
        refuse("this script trains without a trainer that dry-run knows, so it is stopped before its first update")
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
