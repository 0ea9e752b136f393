"""Before a guard's arithmetic replaces a trainer's, both run on a small input and must give the same result.

A patch recognises its target by parameters and names, which a fork can keep while it changes what is computed.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable

import numpy as np

from ...runtime import UnrecognisedCode, current
from ...shortages import shortage_of
from .random_streams import RandomStreams

__all__ = ["agrees_with_stock", "are_equal", "is_known_to_differ", "options_of", "require_agreement"]


class _Verdicts:
    def __init__(self) -> None:
        self.by_use: dict[object, bool] = {}


def agrees_with_stock(use: object, compare: Callable[[], bool]) -> bool:
    """Call `compare` the first time that a guard is used in this way, and remember its answer.

    `use` is a hashable key that names the guard, and all that could change the answer. An error in `compare` counts as a difference, except
    for a shortage of memory, which says nothing about the code.
    """
    verdicts = current().state(_Verdicts).by_use
    if use not in verdicts:
        streams = RandomStreams()
        try:
            with np.errstate(all="ignore"):
                verdicts[use] = bool(compare())
        except Exception as error:
            if shortage_of(error):
                raise
            verdicts[use] = False
        if not verdicts[use] and streams.have_moved():  # a fork that draws random numbers
            streams.rewind()
    return verdicts[use]


def require_agreement(use: object, compare: Callable[[], bool]) -> None:
    """For a patch's wrapper: after a difference, stock code runs from then on, with one warning."""
    if not agrees_with_stock(use, compare):
        raise UnrecognisedCode("it gave another result than the guard on a small input")


def is_known_to_differ(use: object) -> bool:
    return current().state(_Verdicts).by_use.get(use) is False


def options_of(owner: object) -> Hashable:
    """The class of an object and its plain attributes, such as thresholds and switches, as part of a `use`."""
    plain = (bool, int, float, str)
    return type(owner), *((name, value) for name, value in vars(owner).items() if isinstance(value, plain))


def are_equal(first: object, second: object) -> bool:
    """Whether two arrays, or two dicts that may hold some, have the same values and dtypes."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(are_equal(first[key], second[key]) for key in first)
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return first.dtype == second.dtype and np.array_equal(first, second)
    return type(first) is type(second) and bool(first == second)
