"""Where a logged run was: its shell and its container. A log is often read on another system than that."""

from __future__ import annotations

import re

from ..shell import Shell, own_shell
from ..terms import Container
from .commands import shell_at_prompt
from .crash_codes import last_crash_in

__all__ = ["container_of_log", "shell_of_log"]

# Only what Python, Windows or the toolkit printed counts. Labels and configs may name paths of another system.
_WINDOWS = re.compile(
    r"""File "(?:[A-Za-z]:[\\/]|[^"/\n]{1,300}\\)|\[WinError |DLL load failed|python\.exe|\\site-packages\\|recording to [A-Za-z]:\\"""
)
_POSIX = re.compile(r"""File "/|/site-packages/|Killed|SIG[A-Z]{3}|[$#] python|recording to /""")
_KUBERNETES = re.compile(r"kubepods|kubectl |Reason: {1,20}OOMKilled")
_DOCKER = re.compile(r"""["']OOMKilled["']: ?[tT]rue|/docker[-/][0-9a-f]{12}|\bdocker (?:run|logs|exec) """)


def shell_of_log(text: str) -> Shell:
    """The shell whose prompt the log shows, or else the usual one of its system. With no sign at all, the reader's.

    Windows comes first, because an error of an exported model also quotes frames from where it was exported.
    """
    own = own_shell()
    if shell := shell_at_prompt(text):
        return shell
    if _WINDOWS.search(text) or last_crash_in(text):
        return own if own.is_on_windows else Shell.CMD
    return Shell.POSIX if _POSIX.search(text) else own


def container_of_log(text: str) -> Container | None:
    if _KUBERNETES.search(text):
        return Container.KUBERNETES
    return Container.DOCKER if _DOCKER.search(text) else None
