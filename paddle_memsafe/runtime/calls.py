"""What one call of a deployed pipeline came to. `last_call()` gives it to the user."""

from __future__ import annotations

from dataclasses import dataclass

from ..errors import BudgetError
from ..terms import Term

__all__ = ["CallOutcome", "CallSummary"]


@dataclass(frozen=True)
class CallSummary:
    """One call as the user made it, with all its pages and models."""

    exact: bool = True
    """False if any of its adjustments can change the result."""
    adjustments: tuple[str, ...] = ()
    """Each thing that was done to make it fit, such as `banded`, once and in order."""
    peak: int = 0
    """The most bytes of host memory that the whole process was seen to hold during the call."""
    waited: float = 0.0
    """Seconds in the queues for memory."""

    def followed_by(self, later: CallSummary) -> CallSummary:
        return CallSummary(
            self.exact and later.exact,
            tuple(dict.fromkeys(self.adjustments + later.adjustments)),
            max(self.peak, later.peak),
            self.waited + later.waited,
        )


class CallOutcome(Term):
    EXACT = "exact"
    INEXACT = "inexact"
    REFUSED = "refused"
    FAILED = "failed"

    @classmethod
    def of(cls, summary: CallSummary, error: BaseException | None) -> CallOutcome:
        if error is not None:
            return cls.REFUSED if isinstance(error, BudgetError) else cls.FAILED
        return cls.EXACT if summary.exact else cls.INEXACT
