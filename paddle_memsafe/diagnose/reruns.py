"""The user's whole command with one thing changed. Each function gives None where the change would change nothing."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from ..terms import Phase, Protection
from ..words import NO_CONFIG, config_in
from .commands import RunCommand
from .evidence import Evidence
from .programs import KNOWN, UNKNOWN_PROGRAM, launcher_of

__all__ = [
    "command_of",
    "is_called_from_python",
    "with_flags",
    "with_guard",
    "with_options",
    "with_restarts",
    "with_setting",
]

_RESTARTS = 3
_VALUE_OF_GUARD = {"paste": "rle", "oversize": "auto", "targets": "bounded", "recompute": "true", "offload": "auto"}
_LAUNCHER_OPTIONS = {key: word for known in KNOWN for key, word in known.launcher_options.items()}


def is_called_from_python(evidence: Evidence) -> bool:
    return evidence.program.is_deployed and evidence.program.script is None


def with_setting(evidence: Evidence, key: str, value: str) -> str:
    """How to run again with one of our settings, for the way that this run was started."""
    if evidence.command:
        return evidence.command.with_setting(key, value)
    if is_called_from_python(evidence) or evidence.live:
        return f'paddle_memsafe.enable({key}="{value}")'
    return command_of(evidence).with_setting(key, value)


def with_guard(evidence: Evidence, guard: Protection) -> str | None:
    """How to switch a guard on. None if it was on, or if it does not cover this program's code."""
    key, setup = guard.setting, evidence.setup
    names = " ".join([str(evidence.trace), *evidence.words]).replace("\\", "/")
    if any(re.search(known.unguarded[guard], names) for known in KNOWN if guard in known.unguarded):
        return None
    if evidence.shortage.is_onnx_runtime or evidence.program.has_own_engine:
        return None
    if setup and setup.protecting:
        if setup.settings.get("enable") == "false":
            return with_setting(evidence, "enable", "true")
        if setup.settings.get(key) == _VALUE_OF_GUARD[key]:
            return None
        is_there = guard in setup.guards_in_place or guard in setup.guards_off
        is_installed_only_when_on = guard in (Protection.RECOMPUTE, Protection.OFFLOAD)
        if evidence.live and not is_there and not is_installed_only_when_on:
            return None
    return with_setting(evidence, key, _VALUE_OF_GUARD[key])


def with_options(evidence: Evidence, options: Mapping[str, object]) -> str | None:
    """How to run again with these keys of the trainer's config."""
    command, flags = command_of(evidence), evidence.program.option_flags
    given = command.options(flags)
    if all(given.get(key, "").lower() == str(value).lower() for key, value in options.items()):
        return None
    if launcher_of(command.words):
        if options.keys() <= _LAUNCHER_OPTIONS.keys():
            return _through_launcher(command, options)
    elif not evidence.command:  # the placeholder ARGUMENTS or CONFIG hides the user's own options
        line = command.with_options(options, flags).line()
        return f"{line}\nPut your own options after that same {flags[0]}: the trainer reads only the last one."
    elif not evidence.program.names_config or config_in(command.words) != NO_CONFIG:
        return command.with_options(options, flags).line()
    # The command is that of a script which starts the trainer, so it cannot be known to pass an option on.
    return f"set {' and '.join(f'{key} to {value}' for key, value in options.items())} in the trainer's config."


def with_flags(evidence: Evidence, flags: Mapping[str, str]) -> str | None:
    """How to run again with these flags of the script. Each has its values, separated by spaces, or none."""
    command = command_of(evidence)

    def is_given(flag: str, values: str) -> bool:
        return command.value_of(flag) == values.split()[0] if values else flag in command.words

    if launcher_of(command.words):
        return _through_launcher(command, flags) if flags.keys() <= _LAUNCHER_OPTIONS.keys() else None
    if all(is_given(flag, values) for flag, values in flags.items()):
        return None
    for flag, values in flags.items():
        command = command.with_flag(flag, *values.split())
    return command.line()


def _through_launcher(command: RunCommand, values: Mapping[str, object]) -> str | None:
    """A launcher takes one word after each of its option flags, and the last word for a key wins."""
    launcher = launcher_of(command.words)
    assert launcher
    options = [_LAUNCHER_OPTIONS[key].format(value) for key, value in values.items()]
    given = {word.partition("=")[0]: word for word in command.words}
    if set(options) <= set(given.values()):
        return None
    added = [word for option in options for word in (launcher.option_flag, option)]
    return replace(command, words=[*command.words, *added]).line()


def with_restarts(evidence: Evidence) -> str | None:
    """How to run a training again so that it resumes by itself."""
    command = command_of(evidence)
    can_resume = evidence.in_guarded_trainer and evidence.program.can_restart and evidence.is_training_run
    if command.restarts or launcher_of(command.words) or not can_resume:
        return None
    return replace(command, restarts=_RESTARTS).line()


def command_of(evidence: Evidence) -> RunCommand:
    """The user's command, or as much of it as the traceback shows. Words in capitals stand for the rest."""
    return evidence.command or replace(_guessed_command(evidence), shell=evidence.shell)


def _guessed_command(evidence: Evidence) -> RunCommand:
    program, trace = evidence.program, evidence.trace
    files = " ".join(frame.file for frame in trace.frames)
    if program.is_deployed:
        script = re.search(program.script, files) if program.script else None
        return RunCommand([script[0] if script else "SCRIPT", "ARGUMENTS"])
    if program is UNKNOWN_PROGRAM and not evidence.in_guarded_trainer:
        return RunCommand(["SCRIPT", "ARGUMENTS"])
    tool = re.search(r"tools/(train|eval\w*|val|test|predict|infer\w*)\.py", files)
    name = tool[1] if tool else "train"
    if not tool and evidence.phase in (Phase.EVAL, Phase.PREDICT) and not trace.has(function="train"):
        return RunCommand(["SCRIPT", "ARGUMENTS"])
    words = [f"tools/{name}.py", *program.config_words, *program.needed_words.get(name, ())]
    if name == "train":
        words += [flag for known in KNOWN for sign, flag in known.training_flags.items() if trace.mentions(sign)]
    return RunCommand(words)
