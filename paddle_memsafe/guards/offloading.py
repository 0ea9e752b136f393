"""Decides which saved activations wait in host memory. It only moves bytes, so no result can change.

A backward pass reads the activations in the reverse order of their saving. So the oldest go first.
"""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from ..probes.budget import MemorySource
from ..probes.readings import MemoryLimit
from ..shortages import shortage_of
from ..sizes import GIB, MIB

__all__ = ["Card", "Offloader", "StepCost", "Storage"]

_MAPS_OF_AN_OPERATOR = 2  # new ones at once, such as an output and a gradient, each as large as the largest so far
_UNSEEN_FRAGMENTS = 0.1  # of the card. Only above the rest is it worth freeing the cache to count them
_BATCH_OF_MOVES = 0.02  # of the card. Counting is slow, so this much more is moved each time
_LARGE = 1 / 16  # of the largest activation
_OLDEST = 8  # ticks. A graph that lives longer is a leak, and stays where the leak detector looks for it
_HOST_RESERVE = 0.1
_MOST_HOST_RESERVE = 4 * GIB
_HOST_GRANT = 256 * MIB  # the host's memory is read again after this much
_STALE_SECONDS = 1.0


class Card(Protocol):
    def allocated(self) -> int:
        """The bytes of all tensors on it. This is asked at every operator."""

    def reserved(self) -> int: ...

    def limit(self) -> MemoryLimit:
        """The allocator's cache and its fragments count as free."""

    def unfragmented(self) -> int:
        """Free the cache, and give the size of the largest request that must then succeed."""


class Storage(Protocol):
    """The memory of one activation, however many operators have saved it. It lives until the last has read it."""

    key: object
    size: int
    born: int
    is_on_card: bool
    has_host_copy: bool

    def move_out(self) -> None: ...

    def bring_back(self) -> None:
        """On a card that can, this only starts the copy."""


@dataclass
class StepCost:
    moved: int = 0
    copy_seconds: float = 0.0
    seconds: float = 0.0
    """From the first saved activation to the end of the backward pass."""


class Offloader:
    """For one card. `fetches_ahead`: the card can copy while it computes. `may_move` is asked when memory is short."""

    def __init__(
        self, card: Card, host: MemorySource, fetches_ahead: bool = False, may_move: Callable[[], bool] = lambda: True
    ) -> None:
        self._may_move = may_move
        self.full_host: MemoryLimit | None = None
        """The limit that has stopped a move in this step."""
        self.cost = StepCost()
        self._card, self._host, self._fetches_ahead = card, host, fetches_ahead
        self._lock = threading.RLock()
        self._on_card: weakref.WeakValueDictionary[object, Storage] = weakref.WeakValueDictionary()
        """The oldest first."""
        self._away: list[weakref.ref[Storage]] = []
        self._just_saved: deque[object] = deque(maxlen=2)
        """The model's code most likely still holds these, so moving them would free nothing."""
        self._largest = self._ticks = self._host_grant = self._size = 0
        self._began = self._read_at = 0.0
        self._safe_level = 0
        """Up to this many allocated bytes, no request is expected to fail."""
        self._fragments = 0
        self._failed_request = self._steps_to_remember = self._patience = 0

    def find(self, key: object) -> Storage | None:
        return self._on_card.get(key)

    def add(self, storage: Storage) -> None:
        """An operator saves it, and may be about to run."""
        with self._lock:
            if not self._began:
                self._begin_step()
            storage.born = self._ticks
            self._on_card.pop(storage.key, None)
            self._on_card[storage.key] = storage
            if storage.size >= _LARGE * self._largest and storage.key not in self._just_saved:
                self._largest = max(self._largest, storage.size)
                self._just_saved.append(storage.key)
            self._make_room(0)

    def need(self, storage: Storage) -> None:
        """The backward pass is about to read it."""
        with self._lock:
            self._largest = max(self._largest, storage.size)
            self._just_saved.clear()
            self._on_card.pop(storage.key, None)  # the operator holds it, so moving it would free nothing
            self._make_room(0 if storage.is_on_card else storage.size)
            if not storage.is_on_card:
                self._bring_back(storage)
            if self._fetches_ahead and self._away:
                self._fetch_ahead()

    def keep(self, storage: Storage) -> None:
        """It has been read, and another operator may still need it."""
        with self._lock:
            self._on_card[storage.key] = storage
            self._just_saved.append(storage.key)

    def recover(self, requested: int, is_last_try: bool) -> bool:
        """An allocation has failed. Returns whether it is worth trying again.

        The first time it is, even with nothing to move. The operator's own first result may have settled in a large
        idle chunk, which Paddle then could not free for the next.
        """
        with self._lock:
            self._failed_request = max(self._failed_request, requested)
            self._steps_to_remember = self._patience + 1
            self._just_saved.clear()
            moved = self._move(math.inf if is_last_try else self._headroom())
            self._card.unfragmented()
            return moved > 0 or not is_last_try

    def tick(self) -> None:
        """A step has begun, or a backward pass has ended."""
        with self._lock:
            self._ticks += 1
            for key, storage in list(self._on_card.items()):
                if self._ticks - storage.born > _OLDEST:
                    del self._on_card[key]

    def end_step(self) -> StepCost:
        """After a backward pass. A request that keeps failing is allowed for in more and more steps."""
        with self._lock:
            self.tick()
            cost, self.cost = self.cost, StepCost()
            cost.seconds = time.monotonic() - self._began if self._began else 0.0
            self._began, self._largest, self._host_grant, self.full_host = 0.0, 0, 0, None
            self._away = [reference for reference in self._away if reference()]
            if self._steps_to_remember > self._patience:
                self._patience = 2 * self._patience + 1
            self._steps_to_remember = max(0, self._steps_to_remember - 1)
            if not self._steps_to_remember:
                self._failed_request = 0
            if cost.moved:
                self._read_at = 0.0
            return cost

    def _begin_step(self) -> None:
        self._began = time.monotonic()
        if self._began - self._read_at > _STALE_SECONDS:  # another process may have taken some of the card
            limit, self._read_at = self._card.limit(), self._began
            self._size = self._card.allocated() + limit.free
            self._safe_level = int((1 - _UNSEEN_FRAGMENTS) * self._size)

    def _headroom(self) -> int:
        return _MAPS_OF_AN_OPERATOR * self._largest + self._failed_request

    def _make_room(self, size: int) -> None:
        wanted = size + self._headroom()
        if self._card.allocated() + wanted <= self._safe_level and not self._has_idle_chunks():
            return
        if not self._may_move():
            return
        free = self._card.unfragmented()
        while free < wanted and not self.full_host:
            if self._move(wanted - free + int(_BATCH_OF_MOVES * self._size)):
                free = self._card.unfragmented()
            elif len(self._just_saved) > 1:  # the model's code may have let go of the older one
                self._just_saved.popleft()
            else:
                break
        self._safe_level = self._card.allocated() + free
        self._fragments = self._card.reserved() - self._card.allocated()

    def _has_idle_chunks(self) -> bool:
        """In a step that is short of memory they must be freed at once.

        Otherwise a small tensor that lives long, such as a gradient, settles in a large chunk and keeps it reserved.
        """
        if not self.cost.moved and not self._failed_request:
            return False
        unused = self._card.reserved() - self._card.allocated()
        self._fragments = min(self._fragments, unused)
        return unused - self._fragments > _LARGE * self._largest

    def _move(self, wanted: float) -> int:
        """Move the oldest storages until they add up to `wanted`. Returns what they add up to."""
        moved, began = 0, time.monotonic()
        for key, storage in list(self._on_card.items()):
            if moved >= wanted:
                break
            if key in self._just_saved:
                continue
            copied = 0 if storage.has_host_copy else storage.size
            if not self._move_out(storage, copied):
                break
            del self._on_card[key]
            self._away.append(weakref.ref(storage))
            self.cost.moved += copied
            moved += storage.size
        self.cost.copy_seconds += time.monotonic() - began
        return moved

    def _move_out(self, storage: Storage, copied: int) -> bool:
        """False if the host has no room. What the loader's workers and other ranks hold is not free."""
        if copied > self._host_grant:
            limit = self._host.limit()
            room = limit.free - min(int(_HOST_RESERVE * limit.total), _MOST_HOST_RESERVE)
            if copied > room:
                self.full_host = limit
                return False
            self._host_grant = max(copied, min(room // 4, _HOST_GRANT))
        try:
            storage.move_out()
        except Exception as error:
            if not shortage_of(error):
                raise
            self.full_host = self._host.limit()
            return False
        self._host_grant -= copied
        return True

    def _bring_back(self, storage: Storage) -> None:
        began = time.monotonic()
        storage.bring_back()
        self.cost.copy_seconds += time.monotonic() - began

    def _fetch_ahead(self) -> None:
        """Start to copy the storage that will be needed next, if that moves nothing else out."""
        while self._away and ((storage := self._away[-1]()) is None or storage.is_on_card):
            self._away.pop()
        if self._away and storage and self._card.allocated() + storage.size + self._headroom() <= self._safe_level:
            self._bring_back(storage)
            self._on_card[storage.key] = storage
