"""Writes commands for the shell into which they will be pasted. Every printed command is made here."""

from __future__ import annotations

import functools
import ntpath
import re
import shlex
import sys
from collections.abc import Iterable, Sequence

from .terms import Term

__all__ = ["Shell", "own_shell", "shell_among"]

# Words that neither cmd.exe nor PowerShell changes. PowerShell would split `-x.y` in two.
_PLAIN_ON_WINDOWS = re.compile(r"(?!-[^-]*[.:]|--%)[\w.:=+/\\%-]+", re.ASCII)
_CURLY_SINGLE_QUOTES = "\u2018\u2019\u201a\u201b"  # PowerShell takes these for quotes too
_EXPANDED_BY_POWERSHELL = re.compile('[$`"\u201c\u201d\u201e]')
# PowerShell before 7.3 loses these words on their way to a program: one with a double quote, an empty one, and one
# that has a space and ends in a backslash.
_LOST_BY_POWERSHELL = re.compile(r'.*".*||.*\s.*\\', re.DOTALL)
_OLD_PASSING = "$PSNativeCommandArgumentPassing = 'Legacy'"
_RECODE = (
    "import pathlib, sys; file = pathlib.Path(sys.argv[1]); "
    "file.write_bytes(file.read_bytes().decode(sys.argv[2]).encode())"
)
_ICONV_NAMES = {"utf-16-le": "utf-16le", "utf-16-be": "utf-16be"}


class Shell(Term):
    """A shell, and with it the system. The two of Windows get the same text wherever one text can serve both."""

    POSIX = "posix"
    CMD = "cmd"
    POWERSHELL = "powershell"
    GIT_BASH = "git-bash"
    """A POSIX shell on Windows."""

    @property
    def is_on_windows(self) -> bool:
        return self is not Shell.POSIX

    def quote(self, word: str) -> str:
        """One word, such as a path. For a whole command use `line`."""
        if self in (Shell.POSIX, Shell.GIT_BASH):
            return shlex.quote(word)
        if _PLAIN_ON_WINDOWS.fullmatch(word) and word.count("%") < 2:
            return word
        return _for_cmd(word) if self is Shell.CMD else _for_powershell(word)

    def line(self, words: Sequence[str], variables: Iterable[str] = ()) -> str:
        """A program and its arguments. `variables` are `NAME=VALUE` words for its environment."""
        assignments = "".join(self._assignment(*variable.split("=", 1)) for variable in variables)
        if self is Shell.POWERSHELL and any(map(_LOST_BY_POWERSHELL.fullmatch, words)):
            # Every version can pass words in the old way, in which the program itself takes the inner quotes off.
            kept = (_for_program(word) if _LOST_BY_POWERSHELL.fullmatch(word) else word for word in words)
            return f"{assignments}& {{ {_OLD_PASSING}; {' '.join(map(self.quote, kept))} }}"
        return assignments + " ".join(map(self.quote, words))

    def one_after_another(self, first: str, second: str) -> str:
        """A line that runs `second` only if `first` succeeds."""
        if self is Shell.POWERSHELL:  # the PowerShell that comes with Windows has no &&
            return f"{first}; if ($LASTEXITCODE -eq 0) {{ {second} }}"
        return f"{first} && {second}"

    def add_suffix(self, path: str, suffix: str) -> str:
        """The command that renames a file. It overwrites no other."""
        if self is Shell.CMD:
            return self.line(["ren", ntpath.normpath(path), ntpath.basename(path) + suffix])
        if self is Shell.POWERSHELL:
            path, name = _for_powershell(path), _for_powershell(ntpath.basename(path) + suffix)
            return f"Rename-Item -LiteralPath {path} -NewName {name}"
        return self.line(["mv", "-n", "--", path, path + suffix])

    def recode(self, path: str, encoding: str) -> str:
        """The command that converts a file to UTF-8. It leaves the file alone if the text cannot be converted."""
        if self.is_on_windows:
            return self.line(["python", "-c", _RECODE, path, encoding])
        name, copy = self.quote(path), self.quote(f"{path}.utf8")
        return f"iconv -f {_ICONV_NAMES.get(encoding, encoding)} -t utf-8 {name} > {copy} && mv {copy} {name}"

    def _assignment(self, name: str, value: str) -> str:
        if self is Shell.CMD:
            return f'set "{name}={value}" && '
        if self is Shell.POWERSHELL:
            return f"$env:{name}={_for_powershell(value)}; "
        return f"{name}={shlex.quote(value)} "


_PROGRAMS = {
    "cmd.exe": Shell.CMD,
    "powershell.exe": Shell.POWERSHELL,
    "powershell_ise.exe": Shell.POWERSHELL,
    "pwsh.exe": Shell.POWERSHELL,
    "bash.exe": Shell.GIT_BASH,
}


@functools.cache
def own_shell() -> Shell:
    """The shell from which this process was started."""
    if sys.platform != "win32":
        return Shell.POSIX
    import psutil

    try:
        return shell_among(parent.name() for parent in psutil.Process().parents())
    except (psutil.Error, OSError):
        return Shell.CMD


def shell_among(ancestors: Iterable[str]) -> Shell:
    """The first shell among the names of a Windows process's ancestors. With none, as in an editor, it is cmd.exe."""
    return next((_PROGRAMS[name.lower()] for name in ancestors if name.lower() in _PROGRAMS), Shell.CMD)


def _for_program(word: str) -> str:
    """As a Windows program reads it. A quote is doubled, because cmd.exe would take `\\"` for the end of the word."""
    with_backslashes_doubled = re.sub(r'(\\+)(?="|\Z)', r"\1\1", word)
    return '"' + with_backslashes_doubled.replace('"', '""') + '"'


def _for_cmd(word: str) -> str:
    """cmd.exe replaces `%NAME%` even between quotes, so it becomes `%"NAME"%`, which names no variable."""
    if word.count("%") < 2:
        return _for_program(word)
    return "%".join(part and _for_program(part) for part in word.split("%"))


def _for_powershell(word: str) -> str:
    if _EXPANDED_BY_POWERSHELL.search(word):
        return "'" + re.sub(f"['{_CURLY_SINGLE_QUOTES}]", r"\g<0>\g<0>", word) + "'"
    return f'"{word}"'
