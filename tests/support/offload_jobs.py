"""`offload_jobs.py JOB...` trains small networks on a card, and prints each one's weights and the bytes that moved.

Under `paddle-memsafe run` they are offloaded. Otherwise they are stock.
"""

import gc
import hashlib
import json
import signal
import sys
import time

import numpy as np
import paddle
from paddle import nn

from paddle_memsafe.integrations.frameworks.paddle.offload import last_step
from paddle_memsafe.integrations.frameworks.paddle.recompute import recompute_in
from paddle_memsafe.runtime import current


class Block(nn.Layer):
    def __init__(self, middle):
        super().__init__()
        self.conv, self.norm, self.middle = nn.Conv2D(8, 8, 1), nn.BatchNorm2D(8), middle

    def forward(self, x):
        return x + self.middle(self.norm(self.conv(x)))


def train(
    middle=nn.functional.relu, batches=(8, 8, 8), backward=paddle.Tensor.backward, prepare=None, after_backward=None
):
    paddle.seed(0)
    model = nn.Sequential(*(Block(middle) for _ in range(30)))
    optimizer, rng, moved = paddle.optimizer.Momentum(0.01, parameters=model.parameters()), np.random.default_rng(0), []
    if prepare:
        prepare(model)
    for batch in batches:
        loss = model(paddle.to_tensor(rng.normal(size=(batch, 8, 64, 64)).astype("float32"))).square().mean()
        backward(loss)
        if after_backward:
            after_backward(model)
        optimizer.step()
        optimizer.clear_grad()
        moved.append(last_step().moved)
    weights = np.concatenate([value.numpy().ravel() for value in model.state_dict().values()])
    assert np.isfinite(weights).all()
    return {"result": hashlib.sha256(weights).hexdigest(), "moved": moved}


class Cube(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x, 3)
        return x * x * x

    @staticmethod
    def backward(context, gradient):
        x, power = context.saved_tensor()
        return gradient * power * x * x


def every_fifth(special):
    """The rest of the blocks are ordinary, and have activations that can move."""
    calls = iter(range(10**6))
    return lambda x: special(x) if next(calls) % 5 == 0 else nn.functional.relu(x)


def with_own_hooks():
    packed = []

    def middle(x):
        with paddle.autograd.saved_tensors_hooks(lambda t: packed.append(1) or t.numpy(), paddle.to_tensor):
            return x.tanh()

    found = train(every_fifth(middle))
    return {**found, "result": [found["result"], len(packed)]}


def crowded():
    """An operator with no gradient takes far more than any activation, as label assignment does."""

    def middle(x):
        with paddle.no_grad():
            scale = (paddle.ones([1400, 1]) * paddle.ones([1, 1400])).max()
        return x * scale

    return train(every_fifth(middle))


def twice(loss):
    loss.backward(retain_graph=True)
    loss.backward()


def with_recompute():
    with current().layers.scope({"recompute": current().is_protecting}):
        return train(prepare=recompute_in)


def error_of(job):
    try:
        job()
    except BaseException as error:
        return {"result": [type(error).__name__, "inplace" in str(error)]}
    return {"result": None}


def overwritten():
    """A saved tensor is changed before the backward pass."""
    x = paddle.ones([4])
    x.stop_gradient = False
    y = x.tanh()
    loss = y.sum()
    y.detach().scale_(2.0)
    loss.backward()


def interrupted():
    """The signal arrives while an operator computes. The next Python code to run is the hook that saves its output."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    x = paddle.ones([1 << 20])
    x.stop_gradient = False
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    try:
        while True:
            x.tanh()
    finally:
        assert paddle.is_grad_enabled()


def two_results():
    """Nothing can move. The small result settles in an idle chunk, and the large one fits only without that chunk."""
    x = paddle.ones([10, 1 << 18])
    paddle.ones([8, 1 << 18])
    return {"result": [part.shape for part in paddle.split(x, [1, 9])]}


def loaded():
    """What the card holds once a loader has handed out its first batch, and where that batch is."""
    before = paddle.device.cuda.memory_allocated()
    batches = iter(paddle.io.DataLoader([{"x": np.full(1 << 18, n, "float32")} for n in range(6)], batch_size=1))
    first = next(batches)
    time.sleep(0.3)
    held = (paddle.device.cuda.memory_allocated() - before) >> 20
    return {"result": [str(first["x"].place), [float(batch["x"][0, 0]) for batch in batches]], "held": held}


JOBS = {
    "loaded": loaded,
    "plain": train,
    "fits": lambda: train(batches=(1, 1)),
    "outlier": lambda: train(batches=(1, 1, 8, 1, 1)),
    "in place": lambda: train(lambda x: nn.functional.relu_(x.scale_(0.5))),
    "dropout": lambda: train(nn.Dropout(0.2)),
    "views": lambda: train(lambda x: x.tanh().reshape([-1, 64]).square().reshape(x.shape)),
    "PyLayer": lambda: train(every_fifth(lambda x: Cube.apply(x * 0.1))),
    "own hooks": with_own_hooks,
    "crowded": crowded,
    "retained": lambda: train(backward=twice, batches=(1,)),
    "recompute": with_recompute,
    "two results": two_results,
    "overwritten": lambda: error_of(overwritten),
    "interrupted": lambda: error_of(interrupted),
}


def on_an_empty_card(job):
    """Until they are collected, an earlier job's weights can keep a large chunk reserved."""
    gc.collect()
    paddle.device.cuda.empty_cache()
    return job()


if __name__ == "__main__":
    print("RESULT", json.dumps({name: on_an_empty_card(JOBS[name]) for name in sys.argv[1:]}))
