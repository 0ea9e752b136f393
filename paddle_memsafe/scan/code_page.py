"""On Windows, PaddleDetection opens its configs and label files in the system's code page. PaddleOCR reads bytes."""

from __future__ import annotations

import codecs
import locale
from dataclasses import replace

from ..shell import own_shell
from .command import TrainerCommand

__all__ = ["code_page", "in_utf8_mode"]

_UTF8_MODE = "PYTHONUTF8=1"


def code_page(command: TrainerCommand) -> str | None:
    """The encoding in which this command opens a text file. None if that is UTF-8, as it is taken to be on Linux."""
    if not own_shell().is_on_windows or _UTF8_MODE in command.launch.variables:
        return None
    name = codecs.lookup(locale.getpreferredencoding(False)).name
    return None if name == "utf-8" else name


def in_utf8_mode(command: TrainerCommand) -> TrainerCommand:
    others = [variable for variable in command.launch.variables if not variable.startswith("PYTHONUTF8=")]
    return replace(command, launch=replace(command.launch, variables=[*others, _UTF8_MODE]))
