"""The trainer's own command line, which `scan` reads and which every fix repeats."""

from __future__ import annotations

import argparse
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import yaml

from ..errors import MemSafeError
from ..settings import parse_assignments
from ..shell import own_shell
from .config import Tagged
from .launch import Launch

__all__ = ["Syntax", "TrainerCommand", "option", "option_value", "parse_trainer_words"]

_SETTING_PREFIX = "memsafe."


@dataclass(frozen=True)
class Syntax:
    """How a trainer's command line is written. Of several spellings of a flag, fixes use the first."""

    flags: Mapping[str, int | str] = field(default_factory=dict)
    """Its other flags, and how many values each takes, as argparse's `nargs`."""
    config_flags: Sequence[str] = ("-c", "--config")
    option_flags: Sequence[str] = ("-o", "--opt")
    """Those that come before KEY=VALUE words."""
    repeats_option_flag: bool = False
    """Whether each KEY=VALUE word has a flag of its own. If not, only the words after the last flag count."""
    takes_settings: bool = True
    """Whether memsafe.KEY=VALUE may be one of those words. If not, a fix gives it to `run --set`."""
    scanned_flags: Sequence[str] = ()
    """The flags that change what a scan finds."""
    device_flag: str | None = None
    """The flag that takes gpu or cpu."""
    script: str = "tools/train.py"


@dataclass(frozen=True)
class TrainerCommand:
    config: str = "CONFIG"
    options: Sequence[str] = ()
    """The KEY=VALUE words that override the config."""
    script: str = Syntax.script
    flags: Sequence[str] = ()
    """Its other words, such as `--eval`."""
    flag_values: Mapping[str, Any] = field(default_factory=dict)
    """The same, parsed."""
    is_pasted: bool = False
    """Whether the user gave a script or flags. If not, they are a guess."""
    launch: Launch = field(default_factory=Launch)
    syntax: Syntax = field(default_factory=Syntax)

    @classmethod
    def from_words(cls, words: Sequence[str], launch: Launch, syntax: Syntax) -> TrainerCommand:
        """From the `sys.argv` of a trainer that is running."""
        parser = _option_parser(syntax, "the trainer")
        parser.add_argument(*syntax.config_flags, dest="config", nargs="?")
        known, flags = parser.parse_known_args(words[1:])
        values = {}
        with suppress(MemSafeError):  # the user's own script may give a flag another meaning
            values = vars(_flag_parser(syntax, "the trainer").parse_known_args(flags)[0])
        script = words[0] if words else syntax.script
        return cls(known.config or cls.config, known.options, script, flags, values, launch=launch, syntax=syntax)

    def with_flags(self, new_flags: Mapping[str, Sequence[str]]) -> TrainerCommand:
        """With these flags and their values, in place of any that it has of the same names."""
        kept = [word for group in self._flag_groups() if _flag_name(group) not in new_flags for word in group]
        return replace(self, flags=[*kept, *(word for flag, values in new_flags.items() for word in (flag, *values))])

    def line(self, options: Sequence[str], protected: bool) -> str:
        """The whole command, for a shell. Each new option replaces those that set the same key, or a key inside it.

        `protected` starts it through `paddle-memsafe run`.
        """
        launch = self.launch
        if not self.syntax.takes_settings:
            settings = [word.removeprefix(_SETTING_PREFIX) for word in options if word.startswith(_SETTING_PREFIX)]
            launch = replace(launch, settings={**launch.settings, **parse_assignments(settings)})
            options = [word for word in options if not word.startswith(_SETTING_PREFIX)]
        new_keys = [word.partition("=")[0] for word in options]

        def is_replaced(word: str) -> bool:
            key = word.strip().partition("=")[0]
            return any(key == new or key.startswith(f"{new}.") for new in new_keys)

        words = [word for word in self.options if not is_replaced(word)] + list(options)
        return launch.line([self.script, *self.flags, *self._config_words(words)], options, protected)

    def scan_line(self) -> str:
        """The `scan` command that reads the same data."""
        groups = (group for group in self._flag_groups() if _flag_name(group) in self.syntax.scanned_flags)
        flags = [word for group in groups for word in group]
        return own_shell().line(["paddle-memsafe", "scan", *flags, *self._config_words(self.options)])

    def _config_words(self, options: Sequence[str]) -> list[str]:
        words = [self.syntax.config_flags[0], self.config]
        for index, word in enumerate(options):
            needs_flag = index == 0 or self.syntax.repeats_option_flag
            words += [self.syntax.option_flags[0], word] if needs_flag else [word]
        return words

    def _flag_groups(self) -> list[list[str]]:
        """Each flag with its values."""
        groups: list[list[str]] = []
        for word in self.flags:
            if word.startswith("-") or not groups:
                groups.append([])
            groups[-1].append(word)
        return groups


def _flag_name(group: Sequence[str]) -> str:
    return group[0].partition("=")[0]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise MemSafeError(f"{message} (neither scan nor {self.prog} takes that; see paddle-memsafe scan --help)")


def _option_parser(syntax: Syntax, trainer: str) -> _Parser:
    parser = _Parser(prog=trainer, add_help=False, allow_abbrev=False)
    if syntax.repeats_option_flag:
        parser.add_argument(*syntax.option_flags, dest="options", action="append", default=[])
    else:
        parser.add_argument(*syntax.option_flags, dest="options", nargs="*", default=[])
    return parser


def _flag_parser(syntax: Syntax, trainer: str) -> _Parser:
    parser = _Parser(prog=trainer, add_help=False, argument_default=argparse.SUPPRESS)
    for flag, count in syntax.flags.items():
        if count == 0:
            parser.add_argument(flag, action="store_true")
        else:
            parser.add_argument(flag, nargs=None if count == 1 else count)
    return parser


def parse_trainer_words(
    config: str, options: Sequence[str], words: Sequence[str], trainer: str, syntax: Syntax
) -> TrainerCommand:
    """Read what is left of a pasted command line: perhaps `python`, a script, and the trainer's own flags."""
    scripts = [index for index, word in enumerate(words) if word.endswith(".py")]
    script = words[scripts[0]] if scripts else syntax.script
    launch = Launch.from_words(words[: scripts[0]] if scripts else [])
    known, flags = _option_parser(syntax, trainer).parse_known_args(words[scripts[0] + 1 :] if scripts else words)
    values = vars(_flag_parser(syntax, trainer).parse_args(flags))
    is_pasted = bool(scripts or flags)
    return TrainerCommand(config, [*options, *known.options], script, flags, values, is_pasted, launch, syntax)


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
