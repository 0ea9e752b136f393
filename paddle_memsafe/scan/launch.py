"""The words of a command that stand before the trainer's script. A fix must repeat them too."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..settings import parse_assignments
from ..shell import own_shell

__all__ = ["Launch"]

_VARIABLE = re.compile(r"[A-Za-z_]\w*=")
_SETTING_PREFIX = "memsafe."


@dataclass(frozen=True)
class Launch:
    variables: Sequence[str] = ()
    """Such as `CUDA_VISIBLE_DEVICES=1`."""
    python_words: Sequence[str] = ()
    """Such as `-m paddle.distributed.launch --gpus 0,1`."""
    is_supervised: bool = False
    """Whether the program is `paddle-memsafe run`."""
    settings: Mapping[str, str] = field(default_factory=dict)
    """Its `--set` values."""
    keywords: Sequence[str] = ()
    """The settings that the script gives in code."""

    @classmethod
    def from_words(cls, words: Sequence[str]) -> Launch:
        variables = list(itertools.takewhile(_VARIABLE.match, words))
        rest = list(words[len(variables) :])
        module = rest.index("-m") if "-m" in rest else len(rest)
        if rest[module + 1 : module + 3] == ["paddle_memsafe", "run"]:
            return cls.from_words([*variables, "paddle-memsafe", *rest[module + 2 :]])
        program = rest[:module]
        assignments = [word for flag, word in zip(program, program[1:]) if flag == "--set"]
        assignments += [word.removeprefix("--set=") for word in program if word.startswith("--set=")]
        return cls(variables, rest[module:], program[1:2] == ["run"], parse_assignments(assignments))

    def line(self, trainer_words: Sequence[str], options: Sequence[str], protected: bool) -> str:
        """The whole command. `options` are the `-o` words that are new among `trainer_words`.

        `--set` and keywords in code beat the config. So where they hold a setting that `options` change, `--set` must too.
        """
        settings = dict(self.settings)
        for key, _, value in (word.partition("=") for word in options if word.startswith(_SETTING_PREFIX)):
            if (name := key.removeprefix(_SETTING_PREFIX)) in (*self.settings, *self.keywords):
                settings[name] = value
        flags = [word for name, value in settings.items() for word in ("--set", f"{name}={value}")]
        program = ["paddle-memsafe", "run", *flags] if protected or self.is_supervised else ["python"]
        return own_shell().line([*program, *self.python_words, *trainer_words], self.variables)
