"""A `paddle-memsafe run` command line, so that a fix can repeat it whole, with a setting or an option changed."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..shell import Shell, own_shell
from ..words import OPTION_FLAGS, split_at_options

__all__ = ["RunCommand", "launched_command", "shell_at_prompt", "typed_command"]

_TYPED = re.compile(
    r"(?:python[0-9.]{0,5}(?:\.exe)?|paddle-memsafe run) +(?P<rest>(?:\\\r?\n|[^\r\n]){1,4000}?)(?<!\\)\r?\n"
)
# At the start of a line, perhaps after the name of an environment: `(base) PS C:\work>`.
_PROMPT = re.compile(
    r"(?m:^)(?:\([^()\r\n]{1,80}\) ?){0,3}(?P<powershell>PS )?[A-Za-z]:\\[^<>|:\r\n]{0,260}(?<![- ])>|(?P<git> MINGW64 )"
)


@dataclass(frozen=True)
class RunCommand:
    words: Sequence[str]
    """What Python is given: the script, or `-m` and a module, then its arguments."""
    settings: Mapping[str, str] = field(default_factory=dict)
    """The `--set` values."""
    was_protected: bool = False
    """For a command in a log: whether it was given to `run`, and not to plain Python."""
    variables: Sequence[str] = ()
    """The `NAME=VALUE` words before the program, such as the choice of a card."""
    shell: Shell = field(default_factory=own_shell)
    """The one in which it was typed."""
    restarts: int = 0
    """The value of `--restarts`."""

    def with_setting(self, key: str, value: str) -> str:
        """The line to paste. The new value takes the place of an earlier one, which would otherwise win."""
        settings = {key: value} | {name: old for name, old in self.settings.items() if name != key}
        return replace(self, settings=settings).line()

    def with_options(self, options: Mapping[str, object], flags: Sequence[str] = OPTION_FLAGS) -> RunCommand:
        """The command with these `KEY=VALUE` words among its own. `flags` are the spellings of the flag before them.

        A trainer reads only its last `-o`, so the words go there. Each replaces an earlier word for its key.
        """
        before, own, after = split_at_options(self.words, flags)
        kept = [word for word in own if word.strip().partition("=")[0] not in options]
        added = [f"{key}={value}" for key, value in options.items()]
        return replace(self, words=[*before, *kept, *added, *after])

    def with_flag(self, flag: str, *values: str) -> RunCommand:
        """The command with `flag` and its values at the end, in place of any earlier use of that flag."""
        words, to_skip = [], 0
        for word in self.words:
            if word == flag:
                to_skip = len(values)
            elif to_skip:
                to_skip -= 1
            elif not word.startswith(f"{flag}="):
                words.append(word)
        added = [f"{flag}={values[0]}"] if len(values) == 1 else [flag, *values]
        return replace(self, words=[*words, *added])

    def value_of(self, flag: str) -> str | None:
        """What follows the last `flag`, as `--flag VALUE` or `--flag=VALUE`."""
        value = None
        for word, following in zip(self.words, [*self.words[1:], ""]):
            if word == flag:
                value = following
            elif word.startswith(f"{flag}="):
                value = word.partition("=")[2]
        return value

    def options(self, flags: Sequence[str] = OPTION_FLAGS) -> dict[str, str]:
        """The keys and values after the command's `-o`."""
        pairs = (word.strip().partition("=") for word in split_at_options(self.words, flags).options)
        return {name: value for name, _, value in pairs}

    def line(self, command: str = "run") -> str:
        flags = [word for name, chosen in self.settings.items() for word in ("--set", f"{name}={chosen}")]
        if self.restarts and command == "run":
            flags = ["--restarts", str(self.restarts), *flags]
        return self.shell.line(["paddle-memsafe", command, *flags, *self.words], self.variables)


def shell_at_prompt(text: str) -> Shell | None:
    """The shell of the last Windows prompt in `text`."""
    prompts = list(_PROMPT.finditer(text))
    if not prompts:
        return None
    return Shell.POWERSHELL if prompts[-1]["powershell"] else Shell.GIT_BASH if prompts[-1]["git"] else Shell.CMD


def typed_command(text: str, shell: Shell = Shell.POSIX) -> RunCommand | None:
    """The last Python command that a log shows whole, as a prompt or a job script echoes it."""
    matches = _TYPED.finditer(text)
    commands = (_parse_line(match["rest"], match[0].startswith("paddle-memsafe"), shell) for match in matches)
    return next((command for command in reversed(list(commands)) if command), None)


def launched_command(text: str) -> RunCommand | None:
    """The command of the rank that Paddle's launcher reports as failed."""
    listed = re.search(r"status failed cmd \[([^\]]{1,4000})\]", text)
    words = [word for word in re.findall(r"'([^']*)'", listed[1])[1:] if word != "-u"] if listed else []
    return RunCommand(["-m", "paddle.distributed.launch", *words]) if words and words[0].endswith(".py") else None


def _parse_line(rest: str, was_protected: bool, shell: Shell) -> RunCommand | None:
    """`rest` follows the program's name. None if it is prose, has lost its end, or needs a shell to fill it in."""
    rest = re.sub(r"\\\r?\n", " ", rest)
    if shell.is_on_windows and '\\"' in rest:  # what that means differs between shells and their versions
        return None
    # A bare backslash is of a Windows path, and Python takes forward slashes there too.
    rest = re.sub(r"('[^']*')|\\", lambda match: match[1] or "/", rest)
    rest = re.split(r"\s[12&]?>|\s[|&]|;\s", rest)[0]
    lexer = shlex.shlex(rest, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    lexer.quotes = '"' if shell is Shell.CMD else "'\""
    try:
        words = list(lexer)
    except ValueError:
        return None
    settings, restarts = {}, 0
    while len(words) > 1 and (flag := words[0].partition("=")[0]) in ("-u", "--set", "--restarts"):
        value = words.pop(0).partition("=")[2]
        if flag == "--set":
            key, _, value = (value or words.pop(0)).partition("=")
            settings[key] = value
        elif flag == "--restarts":
            value = value or words.pop(0)
            restarts = int(value) if value.isdecimal() else 0
    script = next((index for index, word in enumerate(words) if word.endswith(".py")), None)
    if (
        script is None
        or (script and words[0] != "-m")
        or re.search(r"[$`]|%\w+%|\^$|\[[0-9/]{4}|Traceback| INFO", rest)
    ):
        return None
    return RunCommand(words, settings, was_protected, shell=shell, restarts=restarts)
