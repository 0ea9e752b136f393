"""A model that runs as a static graph in one thread takes no guard away from another."""

import threading

import numpy as np
import paddle
import pytest

from paddle_memsafe import BudgetError, protect

pytestmark = pytest.mark.trainer
inside, may_end = threading.Event(), threading.Event()


class Waits(dict):
    def __missing__(self, key):
        inside.set()
        return may_end.wait(60)


waits = Waits()


def doubled(x):
    """At the top level, since Paddle 2.6 cannot convert a closure."""
    waits["now"]
    return x * 2


def test_a_protected_model_stays_guarded():
    network = protect(paddle.nn.Conv2D(3, 64, 3), budget="1MiB", oversize="error")
    network.eval()
    image, small, results = paddle.zeros([1, 3, 512, 512]), paddle.ones([2]), []
    static = paddle.jit.to_static(doubled, full_graph=True)
    thread = threading.Thread(target=lambda: results.append(static(small).numpy()))
    thread.start()
    try:
        assert inside.wait(60)
        with pytest.raises(BudgetError), paddle.no_grad():
            network(image)
    finally:
        may_end.set()
        thread.join()
    np.testing.assert_array_equal(results, [[2, 2]])
