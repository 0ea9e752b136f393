"""The rules by which the processes on one limit take their turns. `ledger.py` keeps the claims that these rules read.

A call of a service makes two kinds of claim. It holds its *input* from the decoding to the result. Meanwhile it claims a
*step* for each run of a network. A step never waits for an input, so no two calls can wait for each other.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

__all__ = ["Claim", "grown_since_claimed", "is_due", "still_to_come", "to_be_given_back"]

_USABLE = 0.9
_SHARE_OF_INPUTS = 1 / 3  # the rest is kept for the steps


@dataclass(frozen=True)
class Claim:
    pid: int
    started: int
    """When the process did. A later one may have its pid."""
    thread: int
    is_step: bool
    size: int | None
    """None for a step that may take all that is free."""
    held_before: int | None = None
    """What the process held as its turn came. None while it waits."""

    @property
    def is_running(self) -> bool:
        return self.held_before is not None

    def is_beside(self, other: Claim) -> bool:
        """Whether the two belong to different calls."""
        return (self.pid, self.thread) != (other.pid, other.thread)


Held = Callable[[int], int]
"""The bytes that the process with this pid holds now. Always 0 where that cannot be read."""


def grown_since_claimed(claims: Sequence[Claim], held: Held) -> dict[int, int]:
    """By pid, how much of its running claims a process has already taken. Its highest start errs on the safe side."""
    return {pid: max(0, held(pid) - max(starts)) for pid, starts in _starts_by_pid(claims).items()}


def to_be_given_back(claims: Sequence[Claim], held: Held) -> int:
    """The most bytes that running claims will free. A process counts from its lowest start, which is its input's."""
    return sum(max(0, held(pid) - min(starts)) for pid, starts in _starts_by_pid(claims).items())


def _starts_by_pid(claims: Sequence[Claim]) -> dict[int, list[int]]:
    """What each process held as each of its running claims began."""
    starts: dict[int, list[int]] = {}
    for claim in claims:
        if claim.held_before is not None:
            starts.setdefault(claim.pid, []).append(claim.held_before)
    return starts


def still_to_come(claims: Sequence[Claim], held: Held) -> int:
    """The bytes that running claims may yet take, and that are therefore not really free."""
    claimed: dict[int, int] = {}
    for claim in claims:
        if claim.is_running:
            claimed[claim.pid] = claimed.get(claim.pid, 0) + (claim.size or 0)
    grown = grown_since_claimed(claims, held)
    return sum(max(0, size - grown[pid]) for pid, size in claimed.items())


def is_due(mine: Claim, claims: Sequence[Claim], free: int, held: Held) -> bool:
    """`claims` are in order of arrival, and include `mine`. Nothing overtakes, so small calls cannot starve a large one."""
    others = [claim for claim in claims if claim.is_beside(mine)]
    running = [claim for claim in others if claim.is_running]
    ahead = [claim for claim in claims[: claims.index(mine)] if not claim.is_running]
    if any(claim.size is None for claim in running):
        return False
    fits = mine.size is not None and mine.size + still_to_come(running, held) <= _USABLE * free
    if mine.is_step:
        return not any(claim.is_step for claim in ahead) and (fits or not any(claim.is_step for claim in running))
    if ahead or any(claim.is_step and not claim.is_running for claim in others):
        return False
    inputs = sum(claim.size or 0 for claim in [mine, *running] if not claim.is_step)
    capacity = free + sum(grown_since_claimed(running, held).values())
    return not running or (fits and inputs <= _SHARE_OF_INPUTS * capacity)
