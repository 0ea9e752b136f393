"""Sends a loader's tensors through its pipe when `/dev/shm` has no room for them.

A worker copies a tensor to `/dev/shm` as it pickles it for the trainer, and dies of a bus error if that is full. This
holds for every array with `use_shared_memory`, and for a data set's own tensors without it. So the choice is made at
that moment, for each tensor. The batches that wait are already in `/dev/shm`, and so they count.
"""

from __future__ import annotations

import functools
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np

from ....log import log
from ....probes.host import HostMemory
from ....runtime import current
from ....sizes import MIB, format_bytes
from ...shared.dense_tensors import dense_tensor_class

__all__ = ["start_worker"]

_FOLDER = "/dev/shm"
_KEPT_FREE = 0.1  # of its size, for the semaphores of later loaders and for the buffers of NCCL
_LEAST_KEPT_FREE = MIB
_MOST_WRITERS = 128  # workers of all ranks that may copy at the same moment
_LONGEST_WAIT = 2.0  # seconds. The worker whose turn it is may have been stopped
_POLL_SECONDS = 0.002


def start_worker(users_function: Callable[[int], None] | None, worker_id: int) -> None:
    """A `worker_init_fn`, once `users_function` is bound. It changes how this worker alone pickles tensors."""
    from paddle.incubate.multiprocessing import reductions

    ForkingPickler.register(dense_tensor_class(), functools.partial(_reduce, reductions._reduce_lodtensor))
    if users_function:
        users_function(worker_id)


def _reduce(stock: Callable[[Any], Any], tensor: Any) -> Any:
    """Half of the room is for tensors so small that all workers can copy one at once. Larger ones take turns."""
    from paddle.framework import core

    shared, count = HostMemory().shared_memory(), math.prod(tensor.shape())
    if not (shared and shared.total and count and tensor._place().is_cpu_place()):  # a total of 0 means no limit
        return stock(tensor)
    size = count * core.size_of_dtype(tensor._dtype())
    if size * _MOST_WRITERS <= _room() / 2:
        return stock(tensor)
    with _turn() as has_turn:
        if has_turn and size <= _room() / 2:
            return stock(tensor)
    array = np.array(tensor)
    if _as_tensor(array.ravel()[:1])._dtype() != tensor._dtype():  # NumPy has no such type
        return stock(tensor)
    return _rebuild, (array, tensor.lod(), shared.total)


def _room() -> int:
    shared = HostMemory().shared_memory()
    return shared.free - max(_LEAST_KEPT_FREE, int(_KEPT_FREE * shared.total)) if shared else 0


@contextmanager
def _turn() -> Iterator[bool]:
    """Locks the folder itself, which the workers of every loader and rank have in common. False if that took too long."""
    import fcntl

    folder, deadline = os.open(_FOLDER, os.O_RDONLY), time.monotonic() + _LONGEST_WAIT
    has_turn = False
    try:
        while not has_turn and time.monotonic() < deadline:
            try:
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                has_turn = True
            except BlockingIOError:
                time.sleep(_POLL_SECONDS)
            except OSError:  # this file system has no locks
                break
        yield has_turn
    finally:
        if has_turn:
            fcntl.flock(folder, fcntl.LOCK_UN)  # closing is not enough if the data set has forked meanwhile
        os.close(folder)


def _as_tensor(array: np.ndarray) -> Any:
    import paddle

    tensor = dense_tensor_class()()
    tensor.set(array, paddle.CPUPlace())
    return tensor


def _rebuild(array: np.ndarray, lod: list[list[int]], total: int) -> Any:
    """Runs in the trainer's process."""
    if current().notices.is_new("/dev/shm is short"):
        log.info(
            f"/dev/shm ({format_bytes(total)}) is short of room for the loader, so what does not fit there now goes "
            "through a pipe. The batches are the same. Loading can be slower; Docker's --shm-size gives more room"
        )
    tensor = _as_tensor(array)
    if lod:
        tensor.set_lod(lod)
    return tensor
