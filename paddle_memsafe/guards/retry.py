"""Running out of memory without losing the run, and learning from it for a while."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from ..errors import BudgetError
from ..shortages import shortage_of

__all__ = ["RetryLimit", "Success", "attempt"]

_Result = TypeVar("_Result")
_RECOVERY_RATIO = 1.25  # memory has come back when this much more is free than at the failure


class Success(Generic[_Result]):
    def __init__(self, result: _Result) -> None:
        self.result = result


def attempt(work: Callable[[], _Result]) -> Success[_Result] | None:
    """Run `work`, and return None if memory ran out. Any other error passes through, as does a guard's refusal.

    A traceback keeps the failed step's tensors alive, so a retry must not run inside an `except` block. By the time
    this function returns, they are free.
    """
    try:
        return Success(work())
    except Exception as error:
        if not shortage_of(error) or isinstance(error, BudgetError):
            raise
    return None


class _Failure(NamedTuple):
    size: int
    free: int
    estimate_exceeded_free: bool


class RetryLimit:
    """The most work to try at once, in any unit, after memory has run out: half of what failed.

    The limit is lifted when more memory is free than at the failure. A failure that the estimate cannot explain may
    have come from a passing shortage that is already over. So that limit is also lifted for the next call, as a trial.
    If the trial fails too, the one after it waits for 1 call, then 3, 7 and so on.
    """

    def __init__(self) -> None:
        self._failure: _Failure | None = None
        self._calls_to_wait = 0
        self._next_wait = 0
        self._smallest_failed = math.inf

    def for_call(self, free: int) -> float:
        """The limit for a call that begins now, with `free` bytes left on the device. Infinite if there is none."""
        failure = self._failure
        if failure is None:
            return math.inf
        is_trial_due = not failure.estimate_exceeded_free and self._calls_to_wait == 0
        if is_trial_due or free > _RECOVERY_RATIO * failure.free:
            self._failure = None
            return math.inf
        self._calls_to_wait = max(0, self._calls_to_wait - 1)
        return failure.size // 2

    def failed(self, size: int, estimate: int, free: int) -> None:
        """Work of `size`, which should take `estimate` bytes, ran out of memory. `free` bytes are left now."""
        if self._failure is None:  # and not a further halving within one call
            self._calls_to_wait, self._next_wait = self._next_wait, 2 * self._next_wait + 1
        self._failure = _Failure(size, free, estimate_exceeded_free=estimate > free)
        self._smallest_failed = min(size, self._smallest_failed)

    def succeeded(self, size: int) -> None:
        if self._failure is None and size >= self._smallest_failed:
            self.reset()

    def reset(self) -> None:
        self._failure, self._next_wait, self._smallest_failed = None, 0, math.inf
