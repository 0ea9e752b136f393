"""Asks Paddle for the size of one card, and frees the cache on it, without touching any other card."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from ..log import warn_once
from ..sizes import GIB, format_bytes
from ..terms import DeviceKind

__all__ = ["ASSUMED_CARD", "COUNTED_CARDS", "CudaCard", "PlugInCard", "allocations_held", "card_kind", "card_named_in"]

ASSUMED_CARD = 16 * GIB
COUNTED_CARDS = 16  # Paddle keeps no count for a higher number
_FAILED_CARD = re.compile(r"Out of memory error on (?:GPU |[a-z_]+:)(\d+)")
_SELECTED = "FLAGS_selected_gpus"
_LOCK_FLAG = "FLAGS_enable_auto_growth_allocator_add_lock"

_changing_flag = threading.RLock()  # the flag belongs to the process
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_changing_flag.acquire, after_in_parent=_changing_flag.release, after_in_child=_changing_flag.release
    )


@contextmanager
def allocations_held(paddle: ModuleType) -> Iterator[None]:
    """By default Paddle frees its cache with no lock, and crashes if another thread allocates meanwhile.

    Paddle 2 has no flag for that lock.
    """
    flags = paddle.framework.core.globals()
    if _LOCK_FLAG not in flags:
        yield
        return
    with _changing_flag:
        earlier, flags[_LOCK_FLAG] = flags[_LOCK_FLAG], True
        try:
            yield
        finally:
            flags[_LOCK_FLAG] = earlier


def card_kind(paddle: ModuleType) -> str | None:
    """What this Paddle calls the cards whose memory it counts: `gpu`, or a plug-in's name. None if it has none."""
    if paddle.is_compiled_with_cuda():
        return DeviceKind.GPU
    kinds = paddle.device.get_all_custom_device_type() if _counts_plug_ins(paddle) else ()
    return next(iter(kinds or ()), None)


def card_named_in(message: str) -> int | None:
    """The card on which, by Paddle's message, memory ran out."""
    ordinals = _FAILED_CARD.findall(message)
    return int(ordinals[-1]) if ordinals else None


def _counts_plug_ins(paddle: ModuleType) -> bool:
    """The releases that count a plug-in's memory can also free its cache."""
    return hasattr(paddle.framework.core, "device_empty_cache")


class CudaCard:
    def __init__(self, paddle: ModuleType, ordinal: int) -> None:
        self._paddle = paddle
        self._ordinal = ordinal

    def total(self) -> int:
        return int(self._paddle.device.cuda.get_device_properties(self._ordinal).total_memory)

    def release_cache(self) -> None:
        """`empty_cache` makes a CUDA context on every selected card, and by default all cards are selected."""
        with _changing_flag:
            earlier = self._paddle.get_flags(_SELECTED)
            self._paddle.set_flags({_SELECTED: str(self._ordinal)})
            try:
                self._paddle.device.cuda.empty_cache()
            finally:
                self._paddle.set_flags(earlier)


class PlugInCard:
    """An NPU, an MLU or another device that a plug-in gives to Paddle.

    Never learn its size from a request that fails: Ascend's plug-in ends the process when an allocation is refused.
    """

    def __init__(self, paddle: ModuleType, kind: str, index: int) -> None:
        self._paddle = paddle
        self._kind = kind
        self._index = index

    @staticmethod
    def is_counted(paddle: ModuleType, kind: str) -> bool:
        """Whether `kind` is a plug-in whose memory this Paddle counts."""
        return _counts_plug_ins(paddle) and kind in (paddle.device.get_all_custom_device_type() or ())

    def total(self) -> int:
        """0 if the plug-in does not tell it, and many do not."""
        total = int(self._paddle.framework.core.get_device_properties(self._kind, self._index).total_memory)
        if not total:
            warn_once(
                f"{self._kind}:{self._index} does not tell its size, so {format_bytes(ASSUMED_CARD)} is assumed to be "
                "free; set memsafe.budget if that is wrong"
            )
        return total

    def release_cache(self) -> None:
        """This covers every card of the plug-in, but starts nothing on one that is not in use."""
        self._paddle.framework.core.device_empty_cache()
