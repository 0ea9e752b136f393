"""Runs a live Paddle network in bands, by putting off its operators until their values are needed.

The network's own code runs once, on tensors of the real shapes. A known operator returns a *placeholder*: a tensor that
has its shape but no values yet. Anything else that is done with a placeholder, such as an unknown operator, a branch on
a value or a hook that reads it, first gives it its whole value. So the network's code never sees a band.

| Module | Job |
|---|---|
| `interception` | Routes every call into Paddle's core through the tracer |
| `known` | Reads a call's arguments, and finds its row in the table of operators |
| `tracer` | Makes the placeholders, and has the band engine fill them |
| `arrays` | Copies rows of Paddle's tensors |
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable
from typing import Any

from .....guards.bands import BandsDoNotFit
from .....runtime import current
from ..experiments import restoring_attributes_on_error
from .interception import intercepting
from .tracer import NoRoom, Tracer

__all__ = ["before_resizing", "is_compiled", "run_in_bands"]


class _Running(threading.local):
    tracer: Tracer | None = None


def run_in_bands(
    network: Any,
    run: Callable[[], Any],
    batch: int,
    room_left: Callable[[], int],
    is_counting: Callable[[], bool] = lambda: True,
) -> Any:
    """The output of `run`, which calls `network` on `batch` images. Raises BandsDoNotFit."""
    import paddle

    running = current().state(_Running)
    tracer = running.tracer = Tracer(batch, room_left, is_counting)
    try:
        with restoring_attributes_on_error(network), paddle.no_grad(), intercepting(tracer, network):
            output = run()
            tracer.finish(output)
            return output
    except NoRoom as stop:
        needed = stop.needed
    except Exception as error:
        # An operator refuses a placeholder, should one reach it by a way that is not intercepted.
        if "memory_size()" not in str(error):
            raise
        needed = None
    finally:
        running.tracer = None
    raise BandsDoNotFit(needed)


def before_resizing(tensor: Any) -> tuple[Any, Callable[[Any], Any]] | None:
    """Inside `run_in_bands`, for a map that is resized last: the map before that, and the function that resizes it.

    A caller that keeps only these two can make the large map one channel at a time.
    """
    tracer = current().state(_Running).tracer
    return tracer.before_resizing(tensor) if tracer else None


def is_compiled(layer: Any) -> bool:
    """Whether a layer runs a static program: it was loaded by `jit.load`, or converted by `to_static`."""
    import paddle

    is_converted = _is_static(inspect.unwrap(layer.forward, stop=_is_static))
    return is_converted or type(layer).__name__ == paddle.jit.TranslatedLayer.__name__


def _is_static(function: Any) -> bool:
    return type(function).__name__.endswith("StaticFunction")
