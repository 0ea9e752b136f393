"""A `paddle-memsafe run` command line, so that a fix can repeat it with one setting changed."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

__all__ = ["RunCommand"]


@dataclass(frozen=True)
class RunCommand:
    words: Sequence[str]
    """What Python is given: the script, or `-m` and a module, then its arguments."""
    settings: Mapping[str, str] = field(default_factory=dict)
    """The `--set` values."""

    def with_setting(self, key: str, value: str) -> str:
        """The line to paste. The new value takes the place of an earlier one, which would otherwise win."""
        settings = {key: value} | {name: old for name, old in self.settings.items() if name != key}
        return RunCommand(self.words, settings).line()

    def line(self, command: str = "run") -> str:
        flags = [word for name, chosen in self.settings.items() for word in ("--set", f"{name}={chosen}")]
        return shlex.join(["paddle-memsafe", command, *flags, *self.words])
