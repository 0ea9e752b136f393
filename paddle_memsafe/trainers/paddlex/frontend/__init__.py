"""The frontend for PaddleX's own files: the configs of `main.py`, and those of its pipelines."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from ....errors import MemSafeError
from ....scan.command import Syntax
from ....scan.config import Config
from ....scan.spec import Fix, ScanSpec
from ....terms import Code, Severity
from .pipelines import describe_pipeline
from .training import describe_training

__all__ = ["SYNTAX", "describe", "load", "recognises"]

SYNTAX = Syntax(
    {"-p": 1, "--profiler_options": 1},
    option_flags=["-o", "--override"],
    repeats_option_flag=True,
    takes_settings=False,
    script="main.py",
)


def recognises(config: Config) -> bool:
    is_for_training = config.get("Global.mode") and config.get("Global.model") and not config.get("Architecture")
    return bool(is_for_training or config.get("pipeline_name"))


def load(config: Config, spec: ScanSpec) -> None:
    for word in spec.command.options:
        if word.count("=") != 1:
            raise MemSafeError(f"-o takes KEY=VALUE with one equals sign, got {word!r}")
        key, text = word.split("=")
        *parents, last = key.split(".")
        holder = config.values
        for parent in parents:
            if not isinstance(holder.get(parent), dict):
                holder[parent] = {}
            holder = holder[parent]
        try:
            holder[last] = ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            holder[last] = text
    if config.values.pop("memsafe", None):
        message = "The memsafe block of a PaddleX file is not read."
        fix = Fix("Give its values to paddle-memsafe run --set KEY=VALUE, or to paddle_memsafe.enable().")
        spec.add_finding(Code.IGNORED_SETTING, Severity.WARNING, message, fix, config.path)


def describe(config: Config, spec: ScanSpec, splits: Sequence[str]) -> None:
    if config.get("pipeline_name"):
        describe_pipeline(config, spec)
    else:
        describe_training(config, spec, splits)
