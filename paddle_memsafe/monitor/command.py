"""The command that the user typed to start this process."""

from __future__ import annotations

import functools
import json
import os
import sys
from dataclasses import asdict, replace

import psutil

from ..diagnose.commands import RunCommand
from ..records.lines import COMMAND_VARIABLE
from ..shell import Shell

__all__ = ["command_environment", "run_command", "users_command", "with_own_card"]

_CARDS = "CUDA_VISIBLE_DEVICES"
_LAUNCHERS = {"paddle.distributed.launch", "torch.distributed.launch", "torch.distributed.run"}
_LONGEST = 8_000  # characters. A variable has a lower size limit than a command line, which may list thousands of files


def command_environment(command: RunCommand) -> dict[str, str]:
    """The variable through which a script and its descendants learn of `command`."""
    return {COMMAND_VARIABLE: json.dumps(asdict(_shortened(command)))}


def run_command() -> RunCommand | None:
    """None if no `run` supervises this process."""
    if COMMAND_VARIABLE not in os.environ:
        return None
    command = RunCommand(**json.loads(os.environ[COMMAND_VARIABLE]))
    return replace(command, shell=Shell(command.shell))


def users_command() -> RunCommand | None:
    """What `run` was given, or else Python. None where there is no command to repeat, as in a notebook."""
    return run_command() or _python_command()


@functools.cache
def _python_command() -> RunCommand | None:
    """Not `sys.argv`: that lacks `-m`, scripts change it, and a rank's leaves out its launcher."""
    if "ipykernel" in sys.modules or sys.argv[:1] in ([], [""], ["-c"], ["-"]):
        return None
    try:
        process = psutil.Process()
        launcher = process.parent()
        is_rank = launcher and _LAUNCHERS.intersection(launcher.cmdline())
        words = (launcher if launcher and is_rank else process).cmdline()[1:]
    except psutil.Error:
        return None
    start = next((index for index, word in enumerate(words) if word == "-m" or os.path.isfile(word)), None)
    return None if start is None else _shortened(with_own_card(RunCommand(words[start:])))


def _shortened(command: RunCommand) -> RunCommand:
    is_too_long = len(json.dumps(command.words)) > _LONGEST
    if not is_too_long:
        return command
    script = command.words[:2] if command.words[0] == "-m" else command.words[:1]
    return replace(command, words=[*script, "ARGUMENTS"])


def with_own_card(command: RunCommand) -> RunCommand:
    """A card that was chosen for this command is part of it. One that a scheduler gave the whole shell is not."""
    chosen = os.environ.get(_CARDS)
    try:
        is_own = (
            chosen is not None and os.name == "posix" and psutil.Process(os.getppid()).environ().get(_CARDS) != chosen
        )
    except psutil.Error:
        return command
    return replace(command, variables=[f"{_CARDS}={chosen}"]) if is_own else command
