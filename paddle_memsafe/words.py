"""Finds the config and the `-o` options among the words of a trainer's command line."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

__all__ = ["NO_CONFIG", "OPTION_FLAGS", "config_in", "split_at_options"]

NO_CONFIG = "CONFIG"
"""Stands for the path of a config that is not known."""
OPTION_FLAGS = ("-o", "--opt")


class SplitCommand(NamedTuple):
    before: list[str]
    """Ends with the flag."""
    options: list[str]
    after: list[str]


def config_in(words: Sequence[str]) -> str:
    """The config that the command names, or `NO_CONFIG`."""
    words = _with_values_apart(words, ("-c", "--config"))
    return next((path for flag, path in zip(words, words[1:]) if flag in ("-c", "--config")), NO_CONFIG)


def split_at_options(words: Sequence[str], flags: Sequence[str] = OPTION_FLAGS) -> SplitCommand:
    """Split a command round the `KEY=VALUE` words of its last `-o`. A command with no `-o` gains an empty one."""
    words = _with_values_apart(words, flags)
    places = [index for index, word in enumerate(words) if word in flags]
    if not places:
        return SplitCommand([*words, flags[0]], [], [])
    start = places[-1] + 1
    options = list(itertools.takewhile(lambda word: not word.startswith("-"), words[start:]))
    return SplitCommand(words[:start], options, words[start + len(options) :])


def _with_values_apart(words: Sequence[str], flags: Sequence[str]) -> list[str]:
    """`--flag=VALUE` becomes two words, if it is one of `flags`."""
    apart = []
    for word in words:
        flag, equals, value = word.partition("=")
        apart += [flag, value] if equals and flag in flags else [word]
    return apart
