"""The trainer's own command line, which `scan` reads and which every fix repeats."""

from __future__ import annotations

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import yaml

from ..errors import MemSafeError
from ..shell import own_shell
from .config import Tagged
from .launch import Launch

__all__ = ["TrainerCommand", "option", "option_value", "parse_trainer_words"]


@dataclass(frozen=True)
class TrainerCommand:
    config: str = "CONFIG"
    options: Sequence[str] = ()
    """The words after `-o`."""
    script: str = "tools/train.py"
    flags: Sequence[str] = ()
    """Its other words, such as `--eval`."""
    flag_values: Mapping[str, Any] = field(default_factory=dict)
    """The same, parsed."""
    is_pasted: bool = False
    """Whether the user gave a script or flags. If not, they are a guess."""
    launch: Launch = field(default_factory=Launch)

    @classmethod
    def from_words(cls, words: Sequence[str], launch: Launch) -> TrainerCommand:
        """From the `sys.argv` of a trainer that is running."""
        parser = _Parser(add_help=False, allow_abbrev=False)
        parser.add_argument("-c", "--config", default=cls.config, nargs="?")
        parser.add_argument("-o", "--opt", nargs="*", default=[])
        known, flags = parser.parse_known_args(words[1:])
        return cls(known.config or cls.config, known.opt, words[0] if words else cls.script, flags, launch=launch)

    def line(self, options: Sequence[str], protected: bool) -> str:
        """The whole command, for a shell. Each new `-o` word replaces those that set the same key, or a key inside it.

        `protected` starts it through `paddle-memsafe run`.
        """
        new_keys = [word.partition("=")[0] for word in options]

        def is_replaced(word: str) -> bool:
            key = word.strip().partition("=")[0]
            return any(key == new or key.startswith(f"{new}.") for new in new_keys)

        words = [word for word in self.options if not is_replaced(word)] + list(options)
        trainer_words = [self.script, *self.flags, "-c", self.config, *(["-o", *words] if words else [])]
        return self.launch.line(trainer_words, options, protected)

    def scan_line(self) -> str:
        """The `scan` command that reads the same data."""
        slim = [
            word for flag, path in zip(self.flags, self.flags[1:]) if flag == "--slim_config" for word in (flag, path)
        ]
        options = ["-o", *self.options] if self.options else []
        return own_shell().line(["paddle-memsafe", "scan", *slim, "-c", self.config, *options])


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise MemSafeError(f"{message} (neither scan nor {self.prog} takes that; see paddle-memsafe scan --help)")


def parse_trainer_words(
    config: str, options: Sequence[str], words: Sequence[str], trainer: str, known_flags: Mapping[str, int | str]
) -> TrainerCommand:
    """Read what is left of a pasted command line: perhaps `python`, a script, and the trainer's own flags.

    `known_flags` gives the number of values that each takes, as argparse's `nargs`.
    """
    scripts = [index for index, word in enumerate(words) if word.endswith(".py")]
    script = words[scripts[0]] if scripts else TrainerCommand.script
    flags = words[scripts[0] + 1 :] if scripts else words
    launch = Launch.from_words(words[: scripts[0]] if scripts else [])
    parser = _Parser(prog=trainer, add_help=False, argument_default=argparse.SUPPRESS)
    for flag, count in known_flags.items():
        if count == 0:
            parser.add_argument(flag, action="store_true")
        else:
            parser.add_argument(flag, nargs=None if count == 1 else count)
    values = vars(parser.parse_args(flags))
    return TrainerCommand(config, list(options), script, list(flags), values, bool(words), launch)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_mapping(dumper: _Dumper, values: dict[str, Any]) -> yaml.Node:
    if isinstance(values, Tagged):
        return dumper.represent_mapping(f"!{values['name']}", {k: v for k, v in values.items() if k != "name"})
    return dumper.represent_dict(values)


_Dumper.add_multi_representer(dict, _represent_mapping)


def option(key: str, value: Any) -> str:
    """A `-o` word."""
    return f"{key}={option_value(value)}"


def option_value(value: Any) -> str:
    """`value` as the trainers' YAML reads it back. Python's own `1e-05` would be read as text."""
    text = yaml.dump(
        [value], Dumper=_Dumper, default_flow_style=True, width=1 << 30, sort_keys=False, allow_unicode=True
    )
    return text.strip()[1:-1]
