"""The two errors that this package raises, and helpers for their messages."""

from __future__ import annotations

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType

from .terms import Refusal

__all__ = ["BudgetError", "MemSafeError", "did_you_mean", "nearest_word", "require"]


class MemSafeError(ValueError):
    """Bad input or a bad setting. The message is one line and names the cause."""


class BudgetError(MemoryError):
    """Work that cannot fit in memory. The message says what to change.

    `device` is `"gpu"` or `"cpu"`, `needed` the bytes that the work would take, and `budget` the bytes that it was
    allowed. Every guard sets all three. `refusal` says which kind of work was refused.
    """

    def __init__(
        self,
        *args: object,
        device: str | None = None,
        needed: int | None = None,
        budget: int | None = None,
        refusal: Refusal = Refusal.NOTHING_FITS,
    ) -> None:
        super().__init__(*args)
        self.device = device
        self.needed = needed
        self.budget = budget
        self.refusal = refusal


def nearest_word(word: object, valid: Iterable[str]) -> str | None:
    """The valid word that `word` is probably a misspelling of."""
    return next(iter(difflib.get_close_matches(str(word).lower(), list(valid), n=1, cutoff=0.6)), None)


def did_you_mean(word: object, valid: Iterable[str]) -> str:
    """The end of an error message: the nearest valid word, or all of them."""
    words = list(valid)
    nearest = nearest_word(word, words)
    return f"did you mean '{nearest}'?" if nearest else f"choose from {', '.join(words)}"


def require(module: str, install: str) -> ModuleType:
    """Import an optional dependency, or say what to install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise ModuleNotFoundError(f"this needs the module '{module}': pip install {install}", name=module) from None
