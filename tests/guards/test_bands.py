"""`protect` gives stock's output in less memory, or an error."""

import copy
import functools
import gc
import pickle
import weakref

import numpy as np
import paddle
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from paddle import nn
from paddle.nn import functional as F

import paddle_memsafe
from paddle_memsafe import BudgetError, MemSafeError, protect
from paddle_memsafe.guards.arguments import leaves
from paddle_memsafe.guards.bands import BandsDoNotFit
from paddle_memsafe.guards.bands.graph import HEIGHT, WIDTH
from paddle_memsafe.integrations.frameworks.paddle.bands import run_in_bands, tracer
from paddle_memsafe.integrations.frameworks.paddle.measuring import peak_of
from paddle_memsafe.sizes import MIB
from tests.support import ocr_parts
from tests.support.networks import BLOCKS, Lambda, Neck, calibrated, conv_bn, wide

pytestmark = pytest.mark.trainer


@pytest.fixture(autouse=True)
def _no_gradients():
    with paddle.no_grad():
        yield


@pytest.fixture
def banded(monkeypatch):
    """The schedule of each sweep that has run."""
    schedules, evaluate = [], tracer.evaluate

    def noting(plan, arrays):
        schedules.extend(schedule for _, schedule in plan.steps if schedule)
        evaluate(plan, arrays)

    monkeypatch.setattr(tracer, "evaluate", noting)
    return schedules


def image(height, width, batch=1, channels=3):
    """Noise on a slope, so that no band has the statistics of the whole."""
    noise = np.random.default_rng(0).normal(size=(batch, channels, height, width))
    return paddle.to_tensor((noise + np.linspace(-2, 2, height)[:, None]).astype("float32"))


def assert_same(ours, stock):
    assert type(ours) is type(stock)
    assert len(leaves(ours)) == len(leaves(stock))
    for a, b in zip(leaves(ours), leaves(stock)):
        a, b = a.numpy(), b.numpy()
        assert a.shape == b.shape
        assert np.abs(a - b).max() <= 1e-4 * np.ptp(b)


def run_within(network, x, share):
    """Protect the network with a share of what stock takes, and check its output and its peak."""
    network.eval()
    stock, budget = network(x), int(share * peak_of(lambda: network(x)))
    assert_same(protect(network, budget=max(MIB, budget))(x), stock)
    assert peak_of(lambda: network(x)) <= 1.02 * max(MIB, budget)


def around(name):
    """The wide maps exist only inside this network."""
    paddle.seed(0)
    network = nn.Sequential(nn.Conv2D(3, 48, 1), BLOCKS[name].build(48), nn.Conv2D(48, 1, 1))
    network.eval()
    return network


@pytest.mark.parametrize(("size", "axis"), [((299, 83), HEIGHT), ((31, 801), WIDTH)])
@pytest.mark.parametrize("name", [name for name, block in BLOCKS.items() if block.is_known])
def test_known_operators_need_no_whole_map(name, size, axis, banded):
    network, x = around(name), image(*size)
    stock, one_map = network(x), 4 * 48 * size[0] * size[1]
    assert_same(protect(network, budget=int(0.9 * one_map))(x), stock)
    assert {schedule.axis for schedule in banded} == {HEIGHT if name == "global pooling" else axis}


@pytest.mark.parametrize("name", [name for name, block in BLOCKS.items() if not block.is_known])
def test_an_unknown_operator_runs_whole_or_is_refused(name, banded):
    paddle.seed(0)
    run_within(nn.Sequential(nn.Conv2D(3, 4, 1), BLOCKS[name].build(4), wide(4)), image(499, 96), share=0.3)
    assert banded

    network, x = around(name), image(499, 96)
    with pytest.raises(BudgetError, match=r"at least .* in bands") as caught:
        protect(network, budget="8MiB")(x)
    assert (caught.value.device, caught.value.budget, caught.value.needed > 8 * MIB) == ("cpu", 8 * MIB, True)


def test_the_figure_in_a_refusal_is_enough():
    network, x = around("aligned corners"), image(499, 96)
    with pytest.raises(BudgetError) as caught:
        protect(network, budget="8MiB")(x)
    assert_same(protect(network, budget=int(1.02 * caught.value.needed))(x), network.forward(x))


def page(height, width, batch, seed):
    """White, with a few dark marks."""
    rng, values = np.random.default_rng(seed), np.full((batch, 3, height, width), 2.2, "float32")
    for top, left in zip(rng.integers(0, height, 3), rng.integers(0, width, 3)):
        values[rng.integers(batch), :, top : top + 5, left : left + 9] = -2
    return paddle.to_tensor(values)


@pytest.mark.slow
@settings(max_examples=40)
@given(
    names=st.lists(st.sampled_from(sorted(BLOCKS)), min_size=1, max_size=4),
    size=st.tuples(st.integers(97, 260), st.integers(40, 70)),
    is_wide=st.booleans(),
    batch=st.integers(1, 3),
    is_sparse=st.booleans(),
    share=st.floats(0.02, 0.6),
)
def test_random_networks(names, size, is_wide, batch, is_sparse, share):
    """Where a room is too small, it grows to what the refusal asks for. So every network is compared."""
    paddle.seed(0)
    network = nn.Sequential(conv_bn(3, 4), *(BLOCKS[name].build(4) for name in names), nn.Conv2D(4, 2, 1))
    network.eval()
    size = size[::-1] if is_wide else size
    x = page(*size, batch, seed=len(names)) if is_sparse else image(*size, batch)
    try:
        stock = network(x)
    except ValueError:  # strides have left too few pixels for a kernel
        reject()
    room = int(share * peak_of(lambda: network(x)))
    while True:
        try:
            return assert_same(run_in_bands(network, lambda: network(x), batch, lambda room=room: room), stock)
        except BandsDoNotFit as error:
            assert error.needed > room
            room = error.needed


def test_a_neck_with_several_inputs_and_outputs():
    run_within(Neck(), [image(512 >> level, 64 >> level, channels=4) for level in range(3)], share=0.1)


def test_bands_are_as_tall_as_fit_and_no_row_is_made_twice(banded, monkeypatch):
    network, x, rows = nn.Sequential(nn.Conv2D(3, 8, 3, padding=1), nn.Conv2D(8, 2, 7, padding=3)), image(1000, 64), []
    stock = paddle._C_ops.conv2d

    def counting(*args):
        output = stock(*args)
        rows.append(output.shape[2])
        return output

    steps = []
    for share in (0.012, 0.05):
        paddle_memsafe.disable()
        run_within(network, x, share)
        steps.append(banded[-1].steps)
    assert steps[0] > steps[1] > 1
    monkeypatch.setattr(paddle._C_ops, "conv2d", functools.partial(counting))
    network(x)
    assert (sum(rows), len(rows) > 2) == (2 * 1000, True)


@pytest.mark.parametrize(("share", "times_swept"), [(0.9, 1), (0.1, 2)])
def test_the_budget_decides_whether_a_map_is_kept_or_made_again(banded, share, times_swept):
    network = nn.Sequential(nn.Conv2D(3, 48, 5, padding=2, bias_attr=False), *around("global pooling")[1:])
    run_within(network, image(499, 96), share)
    first = min((node for schedule in banded for node in schedule.made), key=lambda node: node.number)
    assert sum(first in schedule.made for schedule in banded) == times_swept


def test_a_pool_of_a_large_flat_page_rounds_as_stock_does():
    """Stock's own sum is off by far more than float rounding here."""
    network = nn.Sequential(nn.Conv2D(3, 8, 1), nn.AdaptiveAvgPool2D(1))
    network.eval()
    x = page(1400, 1400, 1, seed=0)
    stock, true_mean = network(x).numpy(), network[0](x).numpy().mean((2, 3), np.float64, keepdims=True)
    assert np.abs(stock / true_mean - 1).max() > 1e-3
    np.testing.assert_allclose(protect(network, budget="8MiB")(x).numpy(), stock, rtol=1e-6)


@pytest.mark.parametrize(("size", "height", "share"), [("mobile", 768, 0.2), ("server", 384, 0.04)])
def test_the_real_detectors(size, height, share):
    paddle.seed(0)
    run_within(calibrated(ocr_parts.V5(size), (64, 64)), image(height, 128), share)


@pytest.mark.slow
def test_the_server_detector_in_float64():
    """Untrained, it amplifies float32's rounding. Here only a wrong row could show."""
    paddle.seed(0)
    network, x = calibrated(ocr_parts.V5("server"), (64, 64)), image(288, 64).astype("float64")
    network.to(dtype="float64")
    stock = network(x)["maps"].numpy()
    ours = run_in_bands(network, lambda: network(x), 1, lambda: 24 * MIB)["maps"].numpy()
    np.testing.assert_allclose(ours, stock, rtol=0, atol=1e-7)


def test_a_map_that_the_code_holds_but_never_reads_again_takes_no_memory():
    def forward(x, first, narrow):
        held = first(x)
        small = narrow(held)
        return small * float(small.mean())

    run_within(Lambda(forward, nn.Conv2D(3, 40, 1), nn.Conv2D(40, 1, 1)), image(512, 128), share=0.1)


def with_sizes(x, net):
    y = net(x)
    return y, x.shape[2], y.shape[2:], float(y.mean()), y[0, 0, :, 0].numpy()


def by_value(x, net):
    y = net(x)
    return y / 255 if y.max() > 255 else y


def through_data(x, net):
    y = net(x)
    y.data = y.data.clip(0, 0.1)
    return y, net(x).data.numpy(), paddle.Tensor(net(x)).numpy()


def with_changing_arguments(x, net):
    y, sides, scale = net(x), [1, 1, 1, 1], np.ones((2, 1, 1), "float32")
    first = F.pad(y * scale, sides)
    sides[:], scale[:] = [2, 0, 2, 0], 3
    return first + F.pad(y * scale, sides)


FORWARDS = {
    "aliases of a map": through_data,
    "arguments that change afterwards": with_changing_arguments,
    "an array as tall as the map": lambda x, net: net(x) * np.linspace(0, 1, 600, dtype="float32")[:, None],
    "sizes and numbers beside the map": with_sizes,
    "a branch on the longer side": lambda x, net: net(x) * (2 if max(x.shape[2:]) > 512 else 1),
    "a branch on the shape": lambda x, net: net(x if x.shape[2] > x.shape[3] else x[:, :, ::2]),
    "a branch on a value": by_value,
    "a branch on the input's values": lambda x, net: net(x / 255 if x.max() > 255 else x),
    "a branch on NaN": lambda x, net: net(paddle.zeros_like(x) if paddle.isnan(x * float("inf") * 0).any() else x),
    "a check of the type": lambda x, net: net(x) + isinstance(net(x), paddle.Tensor) + paddle.in_dynamic_mode(),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_the_networks_own_code_sees_the_whole_image(name, banded):
    paddle.seed(0)
    network, x = Lambda(FORWARDS[name], wide(3)), image(600, 64)
    network.eval()
    x[0, :, 300, 30] = paddle.to_tensor([9e4, -9e4, 9e4])
    stock = network(x)
    ours = protect(network, budget="4MiB")(x)
    for mine, theirs in zip(leaves(ours), leaves(stock)):
        np.testing.assert_allclose(np.array(mine), np.array(theirs), rtol=1e-4, atol=1e-5)
    assert banded


def test_a_deformable_convolution_with_long_offsets():
    from ppdet.modeling.layers import DeformableConvV2

    paddle.seed(0)
    deformable = DeformableConvV2(2, 2, 3, padding=1)
    deformable.conv_offset.weight.set_value(paddle.randn(deformable.conv_offset.weight.shape) * 4)
    run_within(nn.Sequential(wide(3), deformable, wide(2)), page(600, 64, 1, seed=3), share=0.6)


def test_weights_that_change_after_the_first_large_input():
    """A gate and a kernel that are zero at first look local to any experiment."""

    def forward(x, net, gate, kernel):
        y = net(x)
        return y + kernel(y) + y * gate(F.adaptive_avg_pool2d(y, 1))

    zeros = {"weight_attr": nn.initializer.Constant(0), "bias_attr": False}
    network = Lambda(forward, wide(3), nn.Conv2D(2, 2, 1, **zeros), nn.Conv2D(2, 2, 9, padding=4, **zeros))
    x = page(600, 64, 1, seed=0)
    run_within(network, x, share=0.2)
    for layer in network.parts[1:]:
        layer.weight.set_value(paddle.ones_like(layer.weight))
    assert_same(network(x), network.forward(x))


def test_hooks_and_stored_maps_see_the_whole_image_once(banded):
    class Remembers(nn.Layer):
        def forward(self, x):
            self.last = x
            return x

    network, x, seen = nn.Sequential(nn.Conv2D(3, 2, 1), Remembers(), wide(2)), image(600, 64), []
    run_within(network, x, share=0.2)
    network[2][2].register_forward_post_hook(lambda layer, inputs, output: seen.append(output.numpy()))
    output = network(x)
    np.testing.assert_array_equal(seen, [output.numpy()])
    assert_same(network[1].last, network[0](x))


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: x.tile([1, 64, 1, 1]).cumsum(1)[:, :1],
        lambda x: paddle.matmul(x.flatten(2)[..., ::8], x.flatten(2)[..., ::8], transpose_x=True).mean(),
    ],
    ids=["large maps", "attention"],
)
def test_a_network_of_unknown_operators_is_held_to_the_budget(forward):
    network = Lambda(forward)
    network.eval()
    with pytest.raises(BudgetError, match="in bands"):
        protect(network, budget="16MiB")(image(600, 64))


def test_a_refusal_leaves_no_placeholder_behind_and_cannot_be_swallowed():
    def forward(x, widen):
        widen.kept = widen(x)
        try:
            return widen.kept.cumsum(2)
        except Exception:
            return x

    network, stock_function = Lambda(forward, nn.Conv2D(3, 64, 1)), paddle._C_ops.relu
    network.eval()
    with pytest.raises(BudgetError):
        protect(network, budget="8MiB")(image(600, 96))
    assert (hasattr(network.parts[0], "kept"), paddle._C_ops.relu) == (False, stock_function)


def test_an_operator_that_is_not_intercepted_gives_an_error_and_no_wrong_result():
    hidden = [paddle._C_ops.tanh]
    network = Lambda(lambda x, net: hidden[0](net(x)), wide(3))
    network.eval()
    with pytest.raises(BudgetError, match="cannot run in bands"):
        protect(network, budget="8MiB")(image(600, 64))


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_under_amp(level, banded):
    with paddle.amp.auto_cast(level=level):
        run_within(nn.Sequential(conv_bn(3, 8), wide(8)), image(400, 64), share=0.3)
    assert banded


def test_an_input_that_fits_costs_nothing():
    heights = []
    network, x = nn.Sequential(Lambda(lambda x: heights.append(x.shape[2]) or x), wide(3)), image(100, 64)
    network.eval()
    stock = network(x).numpy()
    np.testing.assert_array_equal(protect(network, budget="1GiB")(x).numpy(), stock)
    assert heights == [100, 100]


def test_training_and_random_streams_are_untouched():
    def draws_after(network):
        paddle.seed(1)
        np.random.seed(1)
        network(image(600, 64))
        return float(paddle.rand([])), np.random.random()

    network = nn.Sequential(Lambda(lambda x: x + paddle.rand([1])), wide(3))
    network.eval()
    assert draws_after(network) == draws_after(protect(network, budget="8MiB"))
    network.train()
    assert peak_of(lambda: network(image(600, 64))) > 16 * MIB


def test_gradients(capsys):
    network, x = protect(wide(3), budget="8MiB"), image(600, 64)
    network.eval()
    with paddle.set_grad_enabled(True):
        assert network(x).stop_gradient
        x.stop_gradient = False
        network(x).sum().backward()
    assert x.grad is not None
    said = capsys.readouterr().err
    assert ("evaluated without gradients" in said, "needs gradients" in said) == (True, True)


def test_export_copies_and_weights_see_nothing(tmp_path, banded):
    network, x = nn.Sequential(conv_bn(3, 8), wide(8)), image(600, 64)
    network.eval()
    before = pickle.dumps({key: value.numpy() for key, value in network.state_dict().items()}), set(vars(network))
    stock = network(x)
    assert protect(network, budget="16MiB") is network
    network(x)
    count = len(banded)
    assert (
        pickle.dumps({key: value.numpy() for key, value in network.state_dict().items()}),
        set(vars(network)),
    ) == before
    assert_same(copy.deepcopy(network)(x), stock)
    paddle.jit.save(network, str(tmp_path / "m"), [paddle.static.InputSpec([1, 3, None, None])])
    assert_same(paddle.jit.load(str(tmp_path / "m"))(x), stock)
    assert_same(paddle.jit.to_static(network, full_graph=True)(x), stock)
    assert len(banded) == count > 0


def test_a_protected_model_can_be_freed():
    network = protect(wide(3), budget="8MiB")
    network.eval()
    network(image(600, 64))
    reference = weakref.ref(network)
    del network
    gc.collect()
    assert reference() is None


def test_mistakes():
    with pytest.raises(MemSafeError, match="not function"):
        protect(lambda x: x)
    with pytest.raises(MemSafeError, match="always exact"):
        protect(wide(3), oversize="tile")
