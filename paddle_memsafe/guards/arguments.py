"""Finds and replaces the tensors in a layer's arguments and outputs, which may be nested in lists, tuples and dicts."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

__all__ = ["Arguments", "leaves", "with_leaves"]


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def apply(self, function: Callable[..., Any]) -> Any:
        return function(*self.args, **self.kwargs)


def leaves(tree: Any) -> list[Any]:
    """Every value that is not itself a list, a tuple or a dict, in order."""
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, (list, tuple)):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [tree]


def with_leaves(tree: Any, new_leaves: list[Any]) -> Any:
    """A copy of `tree`, with containers of the same types, that holds `new_leaves` in place of its own."""
    return _rebuilt(tree, iter(new_leaves))


def _rebuilt(tree: Any, new_leaves: Iterator[Any]) -> Any:
    if isinstance(tree, dict):
        rebuilt = copy.copy(tree)
        for key, branch in tree.items():
            rebuilt[key] = _rebuilt(branch, new_leaves)
        return rebuilt
    if isinstance(tree, (list, tuple)):
        branches = [_rebuilt(branch, new_leaves) for branch in tree]
        return type(tree)(*branches) if hasattr(tree, "_fields") else type(tree)(branches)
    return next(new_leaves)
