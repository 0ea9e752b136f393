"""Prepares the user's script to run in a child Python with the toolkit switched on."""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import sys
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
    is_module = args.module
    if words and not is_module and _names_python(words[0]):
        words, is_module = _after_python(words)
    if not words:
        example = f"paddle-memsafe {args.command} tools/train.py -c model.yml"
        raise MemSafeError(f"{args.command} needs a script, as in: {example}")
    command = RunCommand(["-m", *words] if is_module else [_script_path(words[0]), *words[1:]], settings)
    warn_of_misplaced_flags(args, command)
    return command


def warn_of_misplaced_flags(args: argparse.Namespace, command: RunCommand) -> None:
    if hint := misplaced_flags_hint(args, command):
        log.warning("%s", hint)


def _names_python(word: str) -> bool:
    return bool(re.fullmatch(r"python[\d.]*(\.exe)?", Path(word).name))


def _after_python(words: list[str]) -> tuple[list[str], bool]:
    """The rest of a command that starts with `python`, and whether it names a module."""
    python, *rest = words
    found, own = shutil.which(python), sys.executable
    # Virtual environments link to one file, so only the folder tells them apart.
    if not (found and os.path.samefile(found, own) and Path(found).parent.samefile(Path(own).parent)):
        raise MemSafeError(
            f"'{python}' is not the Python that paddle-memsafe is installed in, {own}. "
            f"Leave out '{python}' to use that one, or install paddle_memsafe in your trainer's Python"
        )
    if rest[:1] == ["-m"]:
        return rest[1:], True
    if rest and rest[0].startswith("-"):
        instead = ", and set PYTHONUNBUFFERED=1" if rest[0] == "-u" else ""
        raise MemSafeError(f"Python's own flags are not passed on; leave out '{rest[0]}'{instead}")
    return rest, False


def _script_path(name: str) -> str:
    """A file, a folder with a `__main__.py`, or the file of an installed command."""
    if os.path.isfile(name):
        return name
    is_runnable_folder = Path(name, "__main__.py").is_file()
    # A package cannot be run by its folder. In PaddleOCR's checkout, `paddleocr` is both a package and a command.
    if is_runnable_folder and not Path(name, "__init__.py").is_file():
        return name
    if path := find_console_script(name):
        return path
    if is_runnable_folder:
        return name
    hint = "" if os.path.isabs(name) else f" (relative paths start at the current folder, {os.getcwd()})"
    raise MemSafeError(f"no such script: {name}{hint}")


def script_environment(command: RunCommand) -> dict[str, str]:
    return {
        **protected_environment(os.environ, keywords={}),
        **command_environment(command),
        SET_VARIABLE: json.dumps(command.settings),
    }
