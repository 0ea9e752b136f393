"""The user's whole command with one thing changed. Each function gives None where the change would change nothing."""

from __future__ import annotations

import ntpath
import re
from collections.abc import Mapping
from dataclasses import replace

from ..terms import Phase, Protection
from ..words import NO_CONFIG, OPTION_FLAGS, config_in
from .commands import RunCommand
from .evidence import Evidence
from .frames import Program

__all__ = [
    "CALLED_FROM_PYTHON",
    "command_of",
    "is_paddleocr_command",
    "with_flags",
    "with_guard",
    "with_options",
    "with_restarts",
    "with_setting",
]

CALLED_FROM_PYTHON = (Program.OCR_API, Program.OCR_PIPELINE, Program.PADDLEX_INFERENCE)
_RESTARTS = 3
_OPENMMLAB_FLAGS = ("--cfg-options",)
_SAME_IN_PADDLEX = {
    "TrainReader.batch_size": "Train.batch_size",
    "Train.loader.batch_size_per_card": "Train.batch_size",
    "Train.sampler.first_bs": "Train.batch_size",
}
_VALUE_OF_GUARD = {"paste": "rle", "oversize": "auto", "targets": "bounded", "recompute": "true", "offload": "auto"}
# PaddleOCR's models that are neither text detectors nor recognisers.
_UNGUARDED_OCR_MODEL = re.compile(
    r"infer_(e2e|table|kie\w*|sr)\.py|configs/(e2e|table|kie|sr)/|/(e2e|table)_\w*head\.py"
)


def with_setting(evidence: Evidence, key: str, value: str) -> str:
    """How to run again with one of our settings, for the way that this run was started."""
    if evidence.command:
        return evidence.command.with_setting(key, value)
    if evidence.program in CALLED_FROM_PYTHON or evidence.live:
        return f'paddle_memsafe.enable({key}="{value}")'
    return command_of(evidence).with_setting(key, value)


def with_guard(evidence: Evidence, guard: Protection) -> str | None:
    """How to switch a guard on. None if it was on, or if it does not cover this program's code."""
    key, setup = guard.setting, evidence.setup
    names = " ".join([evidence.frames, *evidence.words]).replace("\\", "/")
    if guard is Protection.LARGE_INPUTS and _UNGUARDED_OCR_MODEL.search(names):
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
    command, is_openmmlab = command_of(evidence), evidence.program is Program.OPENMMLAB
    flags = _OPENMMLAB_FLAGS if is_openmmlab else OPTION_FLAGS
    if all((command.option(key, flags) or "").lower() == str(value).lower() for key, value in options.items()):
        return None
    if _is_paddlex(command):
        if options.keys() <= _SAME_IN_PADDLEX.keys():  # PaddleX takes one word after each -o, and the last wins
            added = [word for key, value in options.items() for word in ("-o", f"{_SAME_IN_PADDLEX[key]}={value}")]
            return replace(command, words=[*command.words, *added]).line()
    elif not evidence.command:  # the placeholder ARGUMENTS or CONFIG hides the user's own options
        line = command.with_options(options, flags).line()
        return f"{line}\nPut your own options after that same {flags[0]}: the trainer reads only the last one."
    elif is_openmmlab or config_in(command.words) != NO_CONFIG:
        return command.with_options(options, flags).line()
    # The command is that of a script which starts the trainer, so it cannot be known to pass an option on.
    return f"set {' and '.join(f'{key} to {value}' for key, value in options.items())} in the trainer's config."


def with_flags(evidence: Evidence, flags: Mapping[str, str]) -> str | None:
    """How to run again with these flags of the script. Each has its values, separated by spaces, or none."""
    command = command_of(evidence)

    def is_given(flag: str, values: str) -> bool:
        return command.value_of(flag) == values.split()[0] if values else flag in command.words

    if _is_paddlex(command):  # which takes no flag of the trainer's
        return None
    if all(is_given(flag, values) for flag, values in flags.items()):
        return None
    for flag, values in flags.items():
        command = command.with_flag(flag, *values.split())
    return command.line()


def with_restarts(evidence: Evidence) -> str | None:
    """How to run a training again so that it resumes by itself. Only PaddleDetection's and PaddleOCR's can."""
    command = command_of(evidence)
    if command.restarts or _is_paddlex(command) or not (evidence.in_guarded_trainer and evidence.is_training_run):
        return None
    return replace(command, restarts=_RESTARTS).line()


def command_of(evidence: Evidence) -> RunCommand:
    """The user's command, or as much of it as the traceback shows. Words in capitals stand for the rest."""
    return evidence.command or replace(_guessed_command(evidence), shell=evidence.shell)


def _guessed_command(evidence: Evidence) -> RunCommand:
    program, frames = evidence.program, evidence.frames.replace("\\", "/")
    if program.is_deployed:
        script = re.search(r"(tools/infer|deploy)/[\w/]+\.py", frames) if program not in CALLED_FROM_PYTHON else None
        return RunCommand([script[0] if script else "SCRIPT", "ARGUMENTS"])
    if program is Program.OTHER and not evidence.in_guarded_trainer:
        return RunCommand(["SCRIPT", "ARGUMENTS"])
    tool = re.search(r"tools/(train|eval\w*|val|test|predict|infer\w*)\.py", frames)
    name = tool[1] if tool else "train"
    if not tool and evidence.phase in (Phase.EVAL, Phase.PREDICT) and "in train" not in frames:
        return RunCommand(["SCRIPT", "ARGUMENTS"])
    if program is Program.OPENMMLAB:
        return RunCommand([f"tools/{name}.py", "CONFIG"])
    if program is Program.SEG:
        return RunCommand([f"tools/{name}.py", "--config", "CONFIG"])
    validates = name == "train" and "_eval_with_loader" in frames  # PaddleDetection does so only on request
    return RunCommand([f"tools/{name}.py", "-c", "CONFIG", *(["--eval"] if validates else [])])


def _is_paddlex(command: RunCommand) -> bool:
    return any(word.startswith("Global.mode=") for word in command.words)


def is_paddleocr_command(evidence: Evidence) -> bool:
    """Whether the script is the `paddleocr` command, which takes as flags what `PaddleOCR()` takes as keywords."""
    return any(ntpath.basename(word).removesuffix(".exe") == "paddleocr" for word in evidence.words[:2])
