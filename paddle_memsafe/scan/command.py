"""The trainer's own command line, which `scan` reads and which every fix repeats."""

from __future__ import annotations

import argparse
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import yaml

from ..errors import MemSafeError
from .config import Tagged

__all__ = ["TrainerCommand", "option", "parse_trainer_words"]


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

    @classmethod
    def from_words(cls, words: Sequence[str]) -> TrainerCommand:
        """From the `sys.argv` of a trainer that is running."""
        parser = _Parser(add_help=False, allow_abbrev=False)
        parser.add_argument("-c", "--config", default=cls.config, nargs="?")
        parser.add_argument("-o", "--opt", nargs="*", default=[])
        known, flags = parser.parse_known_args(words[1:])
        return cls(known.config or cls.config, known.opt, words[0] if words else cls.script, flags)

    @staticmethod
    def words_with_options(words: Sequence[str], options: Sequence[str]) -> list[str]:
        """A command's words, in their order, with `options` added to its last `-o`, which is the one that counts."""
        keys = tuple(f"{word.partition('=')[0]}=" for word in options)
        kept = [word for word in words if not word.startswith(keys)]
        flags = [index for index, word in enumerate(kept) if word in ("-o", "--opt")]
        return [*kept[: flags[-1] + 1], *options, *kept[flags[-1] + 1 :]] if flags else [*kept, "-o", *options]

    def with_options(self, options: Sequence[str]) -> str:
        """The command, for a shell. Each new `-o` word replaces those that set the same key, or a key inside it."""
        new_keys = [word.partition("=")[0] for word in options]

        def is_replaced(word: str) -> bool:
            key = word.strip().partition("=")[0]
            return any(key == new or key.startswith(f"{new}.") for new in new_keys)

        words = [word for word in self.options if not is_replaced(word)] + list(options)
        return shlex.join([self.script, *self.flags, "-c", self.config, *(["-o", *words] if words else [])])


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
    flags = words[scripts[0] + 1 :] if scripts else words  # what precedes the script is Python's or a launcher's
    parser = _Parser(prog=trainer, add_help=False, argument_default=argparse.SUPPRESS)
    for flag, count in known_flags.items():
        if count == 0:
            parser.add_argument(flag, action="store_true")
        else:
            parser.add_argument(flag, nargs=None if count == 1 else count)
    return TrainerCommand(config, list(options), script, list(flags), vars(parser.parse_args(flags)), bool(words))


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
    text = yaml.dump(
        [value], Dumper=_Dumper, default_flow_style=True, width=1 << 30, sort_keys=False, allow_unicode=True
    )
    return f"{key}={text.strip()[1:-1]}"
