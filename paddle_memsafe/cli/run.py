"""`paddle-memsafe run`.

The script runs as a plain `python SCRIPT`, so its `__main__`, `sys.argv` and tracebacks are its own. A
`sitecustomize` module on `PYTHONPATH` enables the toolkit in it, and in the ranks and workers that it starts.
"""

from __future__ import annotations

import argparse
import sys
from dataclasses import replace
from typing import TYPE_CHECKING

from .flags import add_script

if TYPE_CHECKING:
    from ..diagnose.commands import RunCommand
    from .restarts import Restarts
    from .supervisor import Supervisor

SUMMARY = "run a Python script, protected and supervised"
EXAMPLE = "run tools/train.py -c model.yml --eval"

_USAGE_ERROR = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--restarts",
        type=_count,
        default=0,
        metavar="N",
        help="resume a training that ran out of memory or was killed, up to N times",
    )
    add_script(parser)


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def main(args: argparse.Namespace) -> int:
    from ..diagnose.crash_codes import signed
    from ..monitor.command import with_own_card
    from .restarts import Restarts
    from .scripts import script_command, warn_of_misplaced_flags

    command = replace(with_own_card(script_command(args)), restarts=args.restarts)
    restarts = Restarts(args.restarts)
    goes_on = True
    while goes_on:
        child, status, goes_on = _run_once(command, restarts)
    if status == _USAGE_ERROR:  # again, since the script's usage text has pushed the first warning out of sight
        warn_of_misplaced_flags(args, command)
    child.pass_on_ctrl_c()
    return signed(status)


def _run_once(command: RunCommand, restarts: Restarts) -> tuple[Supervisor, int, bool]:
    """Returns the ended script, its exit status, and whether to start it again."""
    from ..monitor.channel import Channel
    from ..monitor.supervisor_recorder import SupervisorRecorder
    from ..monitor.system_sampler import SystemSampler
    from ..settings import Settings
    from .restarts import Attempt
    from .scripts import script_environment
    from .supervisor import Supervisor

    settings = Settings.of(command.settings)
    channel, system = Channel.create(), SystemSampler()
    child = Supervisor([sys.executable, *command.words], {**script_environment(command), **restarts.environment()})
    attempt = Attempt(child.pid, channel)
    if settings.enable:
        recorder = SupervisorRecorder(child.pid, command, settings, channel, system)

        def tick() -> None:
            recorder.tick()
            attempt.tick()

        status = child.wait(tick)
        recorder.finish(status, child.killed_by, child.asked_to_stop)
    else:
        status = child.wait()
    goes_on = restarts.should_follow(attempt, attempt.cause(status, child.killed_by, child.asked_to_stop))
    channel.remove()
    return child, status, goes_on
