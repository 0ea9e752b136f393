"""PaddleX, which trains and evaluates by starting a trainer's `tools/*.py` in a child Python."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...runtime import Patch, current, report_unprotected, settings
from ...runtime.children import protected_environment
from ...runtime.layers import SET_VARIABLE
from ...settings import Settings
from ...trainers import TRAINERS

__all__ = ["PATCHES"]


def _run_cmd(
    stock: Callable[..., Any],
    runner: Any,
    cmd: Sequence[Any],
    env: Mapping[str, str] | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Every command of every runner passes through here. The environment of this process is left as it is."""
    packages = {part for base in type(runner).__mro__ for part in base.__module__.split(".")}
    if settings().enable and packages.isdisjoint(trainer.paddlex_runner for trainer in TRAINERS):
        trainer = os.path.basename(runner.runner_root_path)
        report_unprotected(f"PaddleX runs this model with {trainer}, which no guard covers.")
    elif settings().enable and cmd[0] != sys.executable:
        report_unprotected(
            f"PaddleX starts its trainer with another program, {cmd[0]}, in which the toolkit may not be switched on.",
            "Run PaddleX and its trainer with the same Python.",
        )
    keywords = _with_absolute_log_dir(current().layers.keywords())
    environment = protected_environment(os.environ if env is None else env, keywords)
    if SET_VARIABLE in environment:
        set_values = json.loads(environment[SET_VARIABLE])
        environment[SET_VARIABLE] = json.dumps(_with_absolute_log_dir(set_values))
    return stock(runner, cmd, environment, *args, **kwargs)


def _with_absolute_log_dir(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """The child runs in the trainer's checkout, where a relative path would mean another folder."""
    log_dir = Settings.of(values).log_dir
    return {**values, "log_dir": os.path.abspath(log_dir)} if log_dir else values


PATCHES = [
    Patch("paddlex.repo_apis.base.runner", "BaseRunner.run_cmd", "self cmd env ...", _run_cmd, "PaddleX's trainers"),
]
