"""Keeps attention within a budget. Its scores grow with the square of the input, so its queries run in chunks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from ..probes.budget import MemorySource, allowance
from ..settings import Budget, Oversize
from ..sizes import MIB, format_bytes
from ..terms import Refusal
from .policy import makes_inputs_fit
from .retry import Attempts
from .sharing import Gate

__all__ = ["Attention", "run_attention"]

_Output = TypeVar("_Output")
_SMALL = 4 * MIB  # less than this is not worth reading the free memory for
_LARGEST_CHUNK = 256 * MIB  # a larger one is no quicker


@dataclass(frozen=True)
class Attention(Generic[_Output]):
    sample: str
    """Names the input in messages."""
    queries: int
    query_bytes: int
    """The peak bytes of one query's scores."""
    run: Callable[[], _Output]
    run_chunked: Callable[[int], _Output]
    """Gives the same output, from so many queries at a time."""


def run_attention(
    attention: Attention[_Output], memory: MemorySource, gate: Gate, mode: Oversize, budget: Budget
) -> _Output:
    """Whole if it fits, and otherwise in chunks. Raises BudgetError if neither fits, or if `mode` forbids chunks."""
    needed = attention.queries * attention.query_bytes
    if needed <= _SMALL or gate.is_held_by_this_thread:
        return attention.run()
    allowed = allowance(memory, budget)
    room = min(allowed.bytes, allowed.limit.free)
    with Attempts() as attempts:
        if needed <= room:
            with gate.shared(needed, room):
                if success := attempts.run(attention.run):
                    return success.result
        with gate.alone():
            memory.release_cache()
            allowed = allowance(memory, budget)
            room = min(allowed.bytes, allowed.limit.free)
            if needed <= room and not attempts.has_failed and (success := attempts.run(attention.run)):
                return success.result
            problem = (
                f"{attention.sample} needs an estimated {format_bytes(needed)} for the attention of "
                f"{attention.queries:,} patches, and the budget is {format_bytes(allowed.bytes)}"
            )
            if not makes_inputs_fit(mode):
                problem += f", and memsafe.oversize is {mode}"
                raise attempts.final_error(allowed.exceeded(problem, needed, Refusal.NOT_ALLOWED), needed > room)
            queries = min(room // 2, _LARGEST_CHUNK, needed // 2) // attention.query_bytes
            while queries:
                if success := attempts.run(functools.partial(attention.run_chunked, queries)):
                    return success.result
                queries //= 2
            raise attempts.final_error(allowed.exceeded(problem, needed, Refusal.NOTHING_FITS), needed > room)
