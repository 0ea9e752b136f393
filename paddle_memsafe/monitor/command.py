"""The `paddle-memsafe run` command that this process runs under, if any."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, replace

from ..diagnose.commands import RunCommand

__all__ = ["command_environment", "run_command"]

_VARIABLE = "PADDLE_MEMSAFE_COMMAND"
_LONGEST = 8_000  # characters. A variable has a lower size limit than a command line, which may list thousands of files


def command_environment(command: RunCommand) -> dict[str, str]:
    """The variable through which a script and its descendants learn of `command`."""
    if len(json.dumps(command.words)) > _LONGEST:
        command = replace(command, words=[*command.words[:2], "..."])
    return {_VARIABLE: json.dumps(asdict(command))}


def run_command() -> RunCommand | None:
    """None if no `run` supervises this process."""
    return RunCommand(**json.loads(os.environ[_VARIABLE])) if _VARIABLE in os.environ else None
