"""Finds, with a few trials, how large a batch trains when activations may wait in host memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ....diagnose.measurements import Offloaded, OffloadedStep, Stage
from ....probes.budget import allowance
from ....probes.host import HostMemory
from ....runtime import current
from ...frameworks.paddle import offload
from .steps import Steps
from .trials import Batches, Trials

__all__ = ["measure_offloading", "offloading", "search_offloaded"]

_FURTHEST = 2  # times the user's batch
_MOST_TRIALS = 4


@contextmanager
def offloading(is_on: bool) -> Iterator[None]:
    with current().layers.scope({"offload": "auto" if is_on else "off"}):
        offload.on_step()
        yield
    offload.on_step()


def search_offloaded(result: Offloaded, trains: Callable[[int], bool], wanted: int, most: int) -> None:
    """Raise `result.largest` towards `most`. The size `wanted` is tried first, unless it is known to train."""
    size = wanted if wanted > result.largest else most
    for _ in range(_MOST_TRIALS):
        if size <= result.largest:
            return
        if trains(size):
            result.largest = size
        else:
            result.ran_out_at = size
        size = (result.largest + result.ran_out_at) // 2 if result.ran_out_at else most


def measure_offloading(steps: Steps, batches: Batches, trials: Trials) -> None:
    """Call when the largest batch with nothing moved is known."""
    found, on_host = steps.found, allowance(HostMemory()).bytes
    result = found.offloaded = Offloaded(found.largest_batch_size)

    def trains(size: int) -> bool:
        room = on_host - found.worker_bytes * size // found.batch_size  # a dry run starts no workers
        if len(found.train.points) > 1 and found.train.at(size) - found.budget > room:
            return False
        steps.begin(Stage.OFFLOADING, f"training on a batch of {size}, with offloading")
        worst = (size == found.batch_size == 1 and list(batches.singles().values())) or [batches.worst(size)]
        costs = []
        for batch in worst:
            if trials.try_as_in_an_epoch(batch, size) is None:
                return False
            cost = offload.last_step()
            costs.append(OffloadedStep(cost.moved, cost.copy_seconds, steps.seconds))
        if max(costs).moved > max(0, room):
            return False
        if size == found.batch_size:
            result.step = max(costs)
        return True

    with offloading(True):
        most = max(found.batch_size, min(found.samples, _FURTHEST * found.batch_size))
        search_offloaded(result, trains, found.batch_size, most)
