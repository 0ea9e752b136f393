"""Decides, as a block runs in the forward pass, whether its activations can be dropped or it must run as stock."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from .....guards.arguments import Arguments, leaves
from .....runtime import current, report_unprotected
from .....terms import Guard
from ....shared.random_streams import RandomStreams
from ..offload.parking import can_park
from ..protocols import Layer, Tensor
from .loaders import Loaders
from .replay import Replay, Saved
from .state import Reachable, Snapshot
from .tensors import size_in_bytes

__all__ = ["Block", "Replayer"]

_SMALL_SHARE = 0.1  # of the largest block's activations
_FIX = "If memory runs out, change the block. docs/training.md says which blocks can be recomputed."


class Block:
    """A layer that is worth recomputing, and what its calls have shown so far."""

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.runs_as_stock = False
        self.is_rehearsed = False
        self.talks_to_other_ranks = any(type(part).__name__ == "SyncBatchNorm" for part in layer.sublayers())
        """Every rank must then run it again, whatever the size of its own input."""
        self._last_call_was_clean = True
        self._reachable: Reachable | None = None

    def reachable(self) -> Reachable:
        if self._reachable is None or not self._reachable.is_current():
            self._reachable = Reachable(self.layer)
        return self._reachable

    def note_call(self, side_effect: str | None) -> None:
        """One call with a side effect may have filled a cache. After two in a row, the block is given up."""
        if side_effect and not self._last_call_was_clean:
            self.give_up(side_effect)
        self._last_call_was_clean = side_effect is None

    def give_up(self, reason: str) -> None:
        self.runs_as_stock, self._reachable = True, None
        name = type(self.layer).__name__
        if current().notices.is_new(f"recompute gave up {name}"):
            report_unprotected(f"{name} is not recomputed, because {reason}. Unprotected: its activations.", _FIX)


class Replayer:
    """Runs the blocks of one thread."""

    def __init__(self) -> None:
        self._pending: weakref.WeakSet[Replay] = weakref.WeakSet()
        """The calls that the backward pass has yet to reach."""
        self._dropped: list[int] = []
        """The bytes of each block that was dropped since a backward pass last began."""

    def run(self, block: Block, forward: Callable[..., Any], call: Arguments) -> Any:
        """`call.apply(forward)`. Its activations are dropped only if it had no side effect."""
        import paddle

        replay = Replay(block.layer, forward, call, self._count_saving)
        saved: list[Saved] = []
        given = leaves(call)

        def pack(tensor: Tensor) -> Saved:
            saved.append(Saved(replay, tensor))
            return saved[-1]

        def first_run() -> Any:
            with paddle.autograd.saved_tensors_hooks(pack, Saved.take):
                return call.apply(forward)

        if not block.is_rehearsed:
            replay.prepare_to_undo()
        try:
            output, side_effect = _watched(block, replay, first_run)
            if list(map(id, leaves(call))) != list(map(id, given)):
                side_effect = side_effect or "it changes a list that it is given"
            del given
            block.note_call(side_effect)
            sizes = {entry.tensor.data_ptr(): size_in_bytes(entry.tensor) for entry in saved if not entry.is_weight}
            replay.bytes = sum(sizes.values())
            drops = not side_effect and (block.talks_to_other_ranks or not self._is_cheap_to_keep(replay))
            rehearses = not side_effect and not block.is_rehearsed
            if drops or rehearses:
                replay.note(saved)
            if drops:  # before the rehearsal, so that the first step takes no more memory than the others
                replay.drop()
        finally:
            entries = [weakref.ref(entry) for entry in saved]
            saved.clear()
        if rehearses and not replay.rehearse():
            block.give_up("a second run of it does not repeat the first")
            replay.undo()
            return call.apply(forward)
        block.is_rehearsed |= rehearses
        if drops:
            self._dropped.append(replay.bytes)
        self._pending.add(replay)
        if can_park():
            _park(replay, [entry for reference in entries if (entry := reference())])
        return output

    def _count_saving(self) -> None:
        """As a backward pass begins. It holds one block at a time again."""
        if self._dropped:
            current().reporter.guard_acted(Guard.RECOMPUTED, sum(self._dropped) - max(self._dropped))
            self._dropped.clear()

    def _is_cheap_to_keep(self, replay: Replay) -> bool:
        """Deep blocks hold little and take long. They are kept, until together they hold as much as the largest."""
        largest = max((other.bytes for other in self._pending), default=0)
        kept = sum(other.bytes for other in self._pending if not other.is_dropped)
        return replay.bytes < min(_SMALL_SHARE * largest, largest - kept)


def _park(replay: Replay, entries: list[Saved]) -> None:
    """What a call still holds on the card becomes free to be offloaded."""
    for entry in entries:
        entry.park()
    if replay.is_dropped:
        replay.park_inputs()
    else:
        replay.forget_inputs()


def _watched(block: Block, replay: Replay, first_run: Callable[[], Any]) -> tuple[Any, str | None]:
    """The output of `first_run`, and what it did that a second run would do again."""
    loaders, reachable, is_new = current().state(Loaders), block.reachable(), not block.is_rehearsed
    if reachable.obstacle:
        block.give_up(reachable.obstacle)
        return first_run(), reachable.obstacle
    with loaders.paused() if is_new else nullcontext():
        loader_has_worked = loaders.watch()
        snapshot, streams = Snapshot(reachable, thorough=is_new), RandomStreams()
        output = first_run()
        streams_have_moved = streams.have_moved()
        # All ranks must decide alike, and another thread may draw in only one of them.
        replay.may_have_drawn = (
            streams_have_moved and not is_new and (loader_has_worked() or block.talks_to_other_ranks)
        )
    if streams_have_moved and not replay.may_have_drawn:
        return output, "it draws from NumPy's or Python's random numbers, or another thread does while it runs"
    if snapshot.has_changed():
        return output, "it changes an attribute, a buffer or a variable outside it"
    return output, None if replay.has_same_inputs() else "it changes its input in place"
