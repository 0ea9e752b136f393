"""Finds the Python program behind a command that a package has installed, such as `paddleocr`."""

from __future__ import annotations

import os
import re
import shutil
import sys
import sysconfig
import zipfile

from ..errors import MemSafeError

__all__ = ["find_console_script"]

_HEAD_BYTES = 2048
# The second form is what pip writes where the interpreter's path is long, or has a space in it.
_INTERPRETER = re.compile(r"""#!(?:/bin/sh\n'''exec' ["']?(?P<quoted>.+?)["']? "\$0"|\s*(?P<plain>[^\r\n]+))""")
_PYTHON = re.compile(r"(?P<folder>.*?)(?:python|pypy)[\d.]*t?(?:\s+-.*)?\s*")


def find_console_script(name: str) -> str | None:
    """The path to give to this Python, or None if there is no such command. This Python's own commands come first.

    Raises MemSafeError for a command that this Python cannot run.
    """
    if os.path.dirname(name):
        return None
    own_folder = os.path.dirname(sys.executable)
    own = shutil.which(name, path=os.pathsep.join([sysconfig.get_path("scripts"), own_folder]))
    path = own or shutil.which(name)
    if path is None or zipfile.is_zipfile(path):  # on Windows it is an .exe with a zip archive, which Python can run
        return path
    folder = _interpreter_folder(path)
    if folder is None:
        raise MemSafeError(f"{path} is not a Python program; put paddle-memsafe run before the Python script in it")
    if not own and os.path.isdir(folder) and not os.path.samefile(folder, own_folder):
        raise MemSafeError(
            f"{path} belongs to the Python in {folder}, not to {sys.executable}; "
            "install paddle_memsafe there, or give that whole path to run it with this Python"
        )
    return path


def _interpreter_folder(path: str) -> str | None:
    """What stands before `python` in the file's first line, which may be `/usr/bin/env `. None for other programs."""
    try:
        with open(path, "rb") as file:
            line = _INTERPRETER.match(os.fsdecode(file.read(_HEAD_BYTES)))
    except UnicodeDecodeError:
        return None
    except OSError as error:
        raise MemSafeError(f"cannot read {path}: {error.strerror}") from None
    python = _PYTHON.fullmatch(line["quoted"] or line["plain"]) if line else None
    return python["folder"] if python else None
