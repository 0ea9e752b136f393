"""Notices a flag of ours that was typed after the script, where it goes to the script and changes no setting."""

from __future__ import annotations

import argparse
import re
from contextlib import suppress
from pathlib import Path

from ..diagnose.commands import RunCommand
from ..errors import MemSafeError
from ..settings import parse_assignments

__all__ = ["misplaced_flags_hint"]

_SETTING_PREFIXES = {"--set": "", "--budget": "budget="}
_OUTPUT_FLAGS = ("--json", "--html")


def misplaced_flags_hint(args: argparse.Namespace, command: RunCommand) -> str | None:
    """The hint, with the whole command put right. The script is still given every word, since the flag may be its own.

    A flag is taken for ours only if its value is one that we accept, and the script's source does not mention it.
    """
    source = _source_of(command.words[0])
    settings, kept, moved = dict(command.settings), [], []
    if getattr(args, "budget", None):
        settings["budget"] = args.budget
    outputs = {flag: getattr(args, flag[2:]) for flag in _OUTPUT_FLAGS if hasattr(args, flag[2:])}
    words = list(reversed(command.words))
    while words:
        word = words.pop()
        flag, equals, value = word.partition("=")
        if not equals:
            value = words[-1] if words else ""
        setting = _setting(flag, value)
        is_output = flag in outputs and value and not value.startswith("--")
        if not (setting or is_output) or re.search(rf"""["']{flag}["']""".encode(), source):
            kept.append(word)
            continue
        settings.update(setting)
        outputs.update({flag: value} if is_output else {})
        moved.append(flag)
        if not equals:
            words.pop()
    if not moved:
        return None
    output_words = [word for flag, path in outputs.items() if path for word in (flag, path)]
    line = RunCommand([*output_words, *kept], settings, restarts=getattr(args, "restarts", 0)).line(args.command)
    return (
        f"words after the script go to the script, and so does {' and '.join(dict.fromkeys(moved))}. "
        f"If that was meant for paddle-memsafe, use:\n  {line}"
    )


def _setting(flag: str, value: str) -> dict[str, str]:
    """What the flag would set, if it is ours and its value is valid."""
    if flag in _SETTING_PREFIXES:
        with suppress(MemSafeError):
            return parse_assignments([_SETTING_PREFIXES[flag] + value])
    return {}


def _source_of(script: str) -> bytes:
    """Empty for a module or a folder."""
    with suppress(OSError):
        return Path(script).read_bytes()
    return b""
