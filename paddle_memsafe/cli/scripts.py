"""Prepares the user's script to run in a child Python with the toolkit switched on."""

from __future__ import annotations

import argparse
import json
import os
from pathlib import Path

from ..diagnose.commands import RunCommand
from ..errors import MemSafeError
from ..monitor.command import command_environment
from ..runtime.children import protected_environment
from ..runtime.layers import SET_VARIABLE
from ..settings import parse_assignments

__all__ = ["script_command", "script_environment"]


def script_command(args: argparse.Namespace) -> RunCommand:
    """Raises MemSafeError for a bad setting or a missing script."""
    settings = parse_assignments(args.set)
    words = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not words:
        example = f"paddle-memsafe {args.command} tools/train.py -c model.yml"
        raise MemSafeError(f"{args.command} needs a script, as in: {example}")
    if not args.module and not (os.path.isfile(words[0]) or os.path.isfile(os.path.join(words[0], "__main__.py"))):
        hint = "; leave out 'python'" if Path(words[0]).name.startswith("python") else ""
        raise MemSafeError(f"no such script: {words[0]}{hint}")
    return RunCommand(["-m", *words] if args.module else words, settings)


def script_environment(command: RunCommand) -> dict[str, str]:
    return {
        **protected_environment(os.environ, keywords={}),
        **command_environment(command),
        SET_VARIABLE: json.dumps(command.settings),
    }
