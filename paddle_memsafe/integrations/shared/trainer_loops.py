"""Chooses the `Loop` that records a trainer whose loops are functions: a callback's, or one of the thread's own."""

from __future__ import annotations

import threading

from ...runtime import current
from ...runtime.loop import Loop
from ...trainers import Trainer

__all__ = ["loop_for", "record_with"]


class _Attached:
    def __init__(self) -> None:
        self.loops: dict[Trainer, Loop] = {}


class _Own(threading.local):
    def __init__(self) -> None:
        self.loops: dict[Trainer, Loop] = {}


def record_with(trainer: Trainer, loop: Loop) -> None:
    """Have a callback's `loop` record this trainer's loops from now on."""
    current().state(_Attached).loops[trainer] = loop


def loop_for(trainer: Trainer) -> Loop:
    """The attached callback's loop if it is free, else this thread's own."""
    own_loops, attached = current().state(_Own).loops, current().state(_Attached).loops.get(trainer)
    if trainer not in own_loops:
        own_loops[trainer] = Loop(trainer.name)
    own = own_loops[trainer]
    if attached is None or own.is_open:
        return own
    return own if attached.is_open and attached.thread != threading.get_ident() else attached
