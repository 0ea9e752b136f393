"""Prepares the user's script to run in a child Python with the toolkit switched on."""

from __future__ import annotations

import argparse
import json
import os
import re
from pathlib import Path

from ..diagnose.commands import RunCommand
from ..errors import MemSafeError
from ..log import log
from ..monitor.command import command_environment
from ..runtime.children import protected_environment
from ..runtime.layers import SET_VARIABLE
from ..settings import parse_assignments
from .console_scripts import find_console_script
from .misplaced_flags import misplaced_flags_hint

__all__ = ["script_command", "script_environment", "warn_of_misplaced_flags"]


def script_command(args: argparse.Namespace) -> RunCommand:
    """Raises MemSafeError for a bad setting or a missing script."""
    settings = parse_assignments(args.set)
    words = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not words:
        example = f"paddle-memsafe {args.command} tools/train.py -c model.yml"
        raise MemSafeError(f"{args.command} needs a script, as in: {example}")
    command = RunCommand(["-m", *words] if args.module else [_script_path(words[0]), *words[1:]], settings)
    warn_of_misplaced_flags(args, command)
    return command


def warn_of_misplaced_flags(args: argparse.Namespace, command: RunCommand) -> None:
    if hint := misplaced_flags_hint(args, command):
        log.warning("%s", hint)


def _script_path(name: str) -> str:
    """A file, a folder with a `__main__.py`, or the file of an installed command."""
    if os.path.isfile(name):
        return name
    if re.fullmatch(r"python[\d.]*(\.exe)?", Path(name).name):
        raise MemSafeError(f"no such script: {name}; leave out 'python'")
    is_runnable_folder = Path(name, "__main__.py").is_file()
    # A package cannot be run by its folder. In PaddleOCR's checkout, `paddleocr` is both a package and a command.
    if is_runnable_folder and not Path(name, "__init__.py").is_file():
        return name
    if path := find_console_script(name):
        return path
    if is_runnable_folder:
        return name
    raise MemSafeError(f"no such script: {name}")


def script_environment(command: RunCommand) -> dict[str, str]:
    return {
        **protected_environment(os.environ, keywords={}),
        **command_environment(command),
        SET_VARIABLE: json.dumps(command.settings),
    }
