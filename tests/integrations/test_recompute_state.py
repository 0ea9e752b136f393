"""`recompute` on blocks that would not do the same a second time: stock's weights and streams, or a clear error."""

import itertools
import random
import threading
import time
import types

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_memsafe
from paddle_memsafe.errors import MemSafeError
from paddle_memsafe.integrations.frameworks.paddle import recompute
from paddle_memsafe.probes.allocator import Allocator
from tests.support.networks import Lambda, conv_bn

pytestmark = pytest.mark.trainer
STEPS = 6
CALLS = 0
helpers = types.ModuleType("helpers")


def jitter():
    return float(np.random.rand()) + 0.5


def coin():
    return random.random() < 2  # the value never matters, but the draw does


def count_globally():
    global CALLS
    CALLS += 1
    return CALLS


class Scaled(nn.Layer):
    """Multiplies its input by `scale(self)`, which may use any of these attributes."""

    def __init__(self, scale):
        super().__init__()
        self.conv, self.scale = conv_bn(3, 3), scale
        self.calls, self.history, self.array, self.ticks = 0, [], np.zeros(1), None
        self.generator = np.random.default_rng(0)
        self.register_buffer("buffer", paddle.zeros([1]))

    def forward(self, x):
        return self.conv(x * self.scale(self) + 1)


class Noisy(Scaled):
    def forward(self, x):
        return self.conv(x + paddle.to_tensor(np.random.normal(size=x.shape).astype("float32")))


class InheritsNoise(Noisy):
    pass


def warm_up(calls):
    """The same in a first and a second run, but a count that rose twice a step would reach 4 too soon."""
    return 1.0 if (calls - 1) // 2 < 2 else 2.0


def with_attribute(block):
    block.calls += 1
    return warm_up(block.calls)


def with_class_attribute(block):
    type(block).class_calls += 1
    return warm_up(type(block).class_calls)


def with_list(block):
    block.history.append(None)
    return warm_up(len(block.history))


def with_array(block):
    block.array += 1
    return warm_up(block.array[0])


def with_buffer(block):
    block.buffer.set_value(block.buffer + 1)  # which leaves its version alone
    return warm_up(int(block.buffer))


def with_module(block):
    helpers.calls += 1
    return warm_up(helpers.calls)


def with_decay(block):
    weight = block.conv[1].bias
    weight.set_value(weight.numpy() + 0.1)
    return 1.0


def closure_counter():
    calls = 0

    def scale(block):
        nonlocal calls
        calls += 1
        return warm_up(calls)

    return scale


def iterator_counter():
    ticks = itertools.count(1)
    return lambda block: warm_up(next(ticks))


def hooked():
    block, outputs = Scaled(lambda block: 1.0), []
    block.conv[0].register_forward_post_hook(lambda layer, inputs, output: outputs.append(1) or output * len(outputs))
    return block


class OwnMomentum(nn.Layer):
    """Has batch norm's attributes, but does not read `_momentum`."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2D(3, 3, 1), nn.BatchNorm2D(3)

    def forward(self, x):
        norm = self.norm
        return nn.functional.batch_norm(self.conv(x), norm._mean, norm._variance, norm.weight, norm.bias, training=True)


class ReadsItsStatistics(nn.Layer):
    """As batch renormalisation does. A second run finds them already updated."""

    def __init__(self):
        super().__init__()
        self.conv, self.dropout = conv_bn(3, 3), nn.Dropout(0.5)

    def forward(self, x):
        return self.conv(self.dropout(x) + self.conv[1]._variance.reshape([3, 1, 1]))


def with_gradient_hook(block):
    block.conv[0].weight.register_hook(lambda gradient: gradient * 0.5)
    return 1.0


BLOCKS = {
    "a gradient hook": lambda: Scaled(with_gradient_hook),
    "running statistics": ReadsItsStatistics,
    "an inherited forward": lambda: InheritsNoise(None),
    "a helper": lambda: Scaled(lambda block: jitter()),
    "a draw that changes nothing": lambda: Scaled(lambda block: float(coin())),
    "its own generator": lambda: Scaled(lambda block: float(block.generator.uniform(1, 2))),
    "an attribute": lambda: Scaled(with_attribute),
    "a class attribute": lambda: Scaled(with_class_attribute),
    "a list": lambda: Scaled(with_list),
    "an array": lambda: Scaled(with_array),
    "a buffer": lambda: Scaled(with_buffer),
    "a weight": lambda: Scaled(with_decay),
    "a global": lambda: Scaled(lambda block: warm_up(count_globally())),
    "another module": lambda: Scaled(with_module),
    "a closure": lambda: Scaled(closure_counter()),
    "an iterator": lambda: Scaled(iterator_counter()),
    "a hook": hooked,
    "batch norm by hand": OwnMomentum,
}


def train(build, is_on, batches=None, before_backward=lambda model: None):
    """The weights and the next number of each random stream; and the most held after a forward pass."""
    global CALLS
    CALLS = helpers.calls = Scaled.class_calls = 0
    for seed in (paddle.seed, np.random.seed, random.seed):
        seed(0)
    model, allocator, held = nn.Sequential(build()), Allocator(paddle), 0
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    paddle_memsafe.enable(recompute=is_on)
    recompute.recompute_in(model)
    for x in batches or [paddle.randn([2, 3, 8, 8]) for _ in range(STEPS)]:
        before = allocator.sizes()["cpu"]
        loss = (model(x) - x).square().mean()
        held = max(held, allocator.sizes()["cpu"] - before)
        before_backward(model)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
    weights = b"".join(value.numpy().tobytes() for value in model.state_dict().values())
    return (weights, np.random.rand(), random.random(), float(paddle.rand([1]))), held


class FillsAList(nn.Layer):
    """As CenterNet's neck does."""

    def __init__(self):
        super().__init__()
        self.conv = conv_bn(3, 3)

    def forward(self, maps):
        maps[0] = self.conv(maps[0])
        return maps[0]


def test_a_block_that_changes_the_list_that_it_is_given():
    def build():
        return Lambda(lambda x, inner, *others: inner([x]), FillsAList(), *(conv_bn(3, 3) for _ in range(8)))

    assert train(build, True)[0] == train(build, False)[0]


def warnings_in(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if "unprotected" in line]


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_with_a_side_effect_trains_as_stock(capsys, name):
    assert train(BLOCKS[name], True)[0] == train(BLOCKS[name], False)[0]
    assert sum(f"{type(BLOCKS[name]()).__name__} is not recomputed" in line for line in warnings_in(capsys)) == 1


def test_a_block_that_draws_only_in_a_later_step():
    def build():
        return Lambda(lambda x, conv: conv(x * (jitter() if x.shape[2] == 9 else 1) + 1), conv_bn(3, 3))

    batches = [paddle.randn([2, 3, side, 8]) for side in (8, 8, 9, 8, 9, 8)]
    assert train(build, True, batches)[0] == train(build, False, batches)[0]


def test_attributes_that_change_before_the_backward_pass(capsys):
    def change(model):
        model[0].calls += 1

    def build():
        return Scaled(lambda block: block.calls + 1.0)

    assert train(build, True, before_backward=change)[0] == train(build, False, before_backward=change)[0]
    assert warnings_in(capsys) == []


def deep():
    return nn.Sequential(*(conv_bn(3, 3) for _ in range(6)))


def test_a_cache_is_no_reason_to_give_up(capsys):
    def cached(block):
        if not block.history:
            block.history.append(2.0)
        return block.history[0]

    def build():
        return Scaled(cached)

    assert train(build, True)[0] == train(build, False)[0]
    assert warnings_in(capsys) == []


def test_state_that_cannot_be_seen_is_found_by_the_rehearsal(capsys):
    def shift():
        return time.perf_counter() % 1

    train(lambda: Lambda(lambda x, conv: conv(x + shift()), conv_bn(3, 3)), True)
    (warning,) = warnings_in(capsys)
    assert "Lambda is not recomputed, because a second run of it does not repeat the first" in warning


@pytest.fixture(params=["host", "device"])
def checksums(request, monkeypatch):
    """A GPU takes its checksums with Paddle's operators, which also run on a CPU."""
    if request.param == "device":
        monkeypatch.setattr(recompute.tensors, "_can_sum_in_place", lambda tensor: True)


@pytest.mark.parametrize("change", [lambda x: x.flip(3), lambda x: x.flip(0), lambda x: -x, lambda x: x + 1e-7])
def test_a_replay_that_differs_later_is_refused(checksums, change):
    steps = [lambda x: x + 0]
    model = nn.Sequential(Lambda(lambda x, conv: conv(steps[0](x)), nn.Conv2D(3, 3, 1)))
    paddle_memsafe.enable(recompute=True)
    recompute.recompute_in(model)
    x = paddle.randn([2, 3, 64, 64])
    model(x).mean().backward()
    loss, steps[0] = model(x).mean(), change
    refusal = pytest.raises((MemSafeError, OSError), match="Lambda cannot be recomputed: it gave other values")
    with paddle.no_grad(), refusal:  # Paddle leaves gradients off after a failed backward pass, and this restores them
        loss.backward()


def test_frozen_norms_and_dropout_raise_no_alarm(checksums, capsys):
    def build():
        return nn.Sequential(nn.Conv2D(3, 3, 1), nn.BatchNorm2D(3, use_global_stats=True), nn.Dropout(0.5), deep())

    batches = [paddle.randn([2, 3, 64, 64]) for _ in range(3)]
    (ours, held), (stock, stock_held) = train(build, True, batches), train(build, False, batches)
    assert (ours, warnings_in(capsys)) == (stock, [])
    assert held < stock_held / 2


class Augmented(paddle.io.Dataset):
    """Draws all the time, as a loader with no workers does beside the model."""

    def __init__(self):
        self.threads = set()

    def __len__(self):
        return 2 * STEPS

    def __getitem__(self, index):
        self.threads.add(threading.current_thread())
        image = np.zeros((3, 64, 64), np.float32)
        for _ in range(50):
            image += np.random.normal(size=image.shape) * random.random()
        return image


def test_a_loader_that_draws_meanwhile_keeps_its_samples_and_the_saving(capsys):
    def run(is_on):
        dataset = Augmented()
        result = train(deep, is_on, paddle.io.DataLoader(dataset, batch_size=2))
        assert threading.current_thread() not in dataset.threads
        return result

    (ours, held), (stock, stock_held) = run(True), run(False)
    assert (ours, warnings_in(capsys)) == (stock, [])
    assert held < stock_held / 2
