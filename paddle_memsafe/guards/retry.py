"""Running out of memory without losing the run, and learning from it for a while."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from ..errors import BudgetError
from ..shortages import has_other_causes, rule_out_shortage, shortage_of

__all__ = ["Attempts", "KnownFailure", "Success", "attempt"]

_Result = TypeVar("_Result")
_RECOVERY_RATIO = 1.05  # memory has come back when this much more is free than at the failure
_AMPLE = 4  # work that should take less than a quarter of what is free has not run out of memory


class Success(Generic[_Result]):
    def __init__(self, result: _Result) -> None:
        self.result = result


def attempt(work: Callable[[], _Result]) -> Success[_Result] | None:
    """Run `work`, and return None if memory ran out. Any other error passes through, as does a guard's refusal.

    A traceback keeps the failed step's tensors alive, so a retry must not run inside an `except` block. By the time
    this function returns, they are free.
    """
    with Attempts() as attempts:
        return attempts.run(work)


class Attempts:
    """The tries at one piece of work, as a `with` block. It keeps the last error, to raise if no try succeeds."""

    def __init__(self) -> None:
        self._error: Exception | None = None

    def __enter__(self) -> Attempts:
        return self

    def __exit__(self, *raised: object) -> None:
        self._error = None  # its traceback refers to this object, and to the callers' variables

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def run(self, work: Callable[[], _Result]) -> Success[_Result] | None:
        """As `attempt`."""
        being_handled = sys.exc_info()[1]
        try:
            return Success(work())
        except Exception as error:
            if not shortage_of(error) or isinstance(error, BudgetError):
                raise
            _free_variables(error, being_handled)
            self._error = error
        return None

    def raise_if_memory_was_ample(self, needed: int, free: int) -> None:
        """Raise the last error if it need not mean a lack of memory, and the estimate `needed` says that it did not."""
        if self._error and has_other_causes(self._error) and _AMPLE * needed < free:
            rule_out_shortage(self._error)
            raise self._error

    def final_error(self, refusal: BudgetError, is_explained: bool) -> Exception:
        """The last real error. `refusal` stands for it only if the work's size explains a lack of memory."""
        if self._error and (has_other_causes(self._error) or not is_explained):
            return self._error
        if self._error:
            refusal.__cause__ = self._error
        return refusal


def _free_variables(error: BaseException | None, earlier: BaseException | None) -> None:
    """Empty the frames of `error`, and of the errors that led to it since `earlier`. Their lines can still be printed."""
    while error is not None and error is not earlier:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


class _Failure(NamedTuple):
    size: int
    free: int


class KnownFailure:
    """Spares later calls a try that is sure to fail. Sizes are in any unit.

    Note only a failure that a measurement explains. Any other may have come from a shortage that is already over.
    """

    def __init__(self) -> None:
        self._failure: _Failure | None = None

    def note(self, size: int, free: int) -> None:
        """Work of `size` ran out of memory, with `free` bytes to use."""
        self._failure = _Failure(size, free)

    def size_that_fails(self, free: int) -> int | None:
        """The smallest size that is known to fail with `free` bytes to use."""
        failure = self._failure
        return failure.size if failure and free <= _RECOVERY_RATIO * failure.free else None
