"""`paddle-memsafe run`.

The script runs as a plain `python SCRIPT`, so its `__main__`, `sys.argv` and tracebacks are its own. A
`sitecustomize` module on `PYTHONPATH` enables the toolkit in it, and in the ranks and workers that it starts.
"""

from __future__ import annotations

import argparse
import sys

from .flags import add_script

SUMMARY = "run a Python script, protected and supervised"
EXAMPLE = "run tools/train.py -c model.yml --eval"

_USAGE_ERROR = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_script(parser)


def main(args: argparse.Namespace) -> int:
    from ..diagnose.crash_codes import signed
    from ..monitor.channel import Channel
    from ..monitor.command import with_own_card
    from ..monitor.supervisor_recorder import SupervisorRecorder
    from ..monitor.system_sampler import SystemSampler
    from ..settings import Settings
    from .scripts import script_command, script_environment, warn_of_misplaced_flags
    from .supervisor import Supervisor

    command = with_own_card(script_command(args))
    settings = Settings.of(command.settings)
    channel, system = Channel.create(), SystemSampler()
    child = Supervisor([sys.executable, *command.words], script_environment(command))
    if settings.enable:
        recorder = SupervisorRecorder(child.pid, command, settings, channel, system)
        status = child.wait(recorder.tick)
        recorder.finish(status, child.killed_by, child.asked_to_stop)
    else:
        status = child.wait()
    channel.remove()
    if status == _USAGE_ERROR:  # again, since the script's usage text has pushed the first warning out of sight
        warn_of_misplaced_flags(args, command)
    child.pass_on_ctrl_c()
    return signed(status)
