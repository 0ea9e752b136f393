"""Shows whether two threads can be inside one Paddle predictor at the same time."""

import threading
from contextlib import suppress
from unittest import mock

from tests.support.threads import in_threads


class _Watched:
    """Holds the first thread in `run` for a moment, to let a second one in. Shared, the real predictor could crash."""

    def __init__(self, predictor):
        self._predictor, self._together, self.was_shared = predictor, threading.Barrier(2), False

    def __getattr__(self, name):
        return getattr(self._predictor, name)

    def run(self):
        with suppress(threading.BrokenBarrierError):
            self._together.wait(timeout=1)
            self.was_shared = True
        return None if self.was_shared else self._predictor.run()


def is_shared_by_threads(holder, call):
    """`call` runs `holder.predictor`. It is made once beforehand, so that the predictor has outputs."""
    call()
    with mock.patch.object(holder, "predictor", _Watched(holder.predictor)) as watched:
        in_threads(call, call)
    return watched.was_shared
