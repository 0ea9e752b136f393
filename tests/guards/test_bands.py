"""`protect` gives stock's output in less memory, or an error."""

import copy
import gc
import pickle
import weakref

import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from paddle import nn
from paddle.nn import functional as F

import paddle_memsafe
from paddle_memsafe import BudgetError, MemSafeError, protect
from paddle_memsafe.guards.bands import executor
from paddle_memsafe.guards.bands.arguments import leaves
from paddle_memsafe.integrations.paddle.measuring import peak_of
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
    """The layers that have run in bands, each with its plan."""
    calls, run_in_bands = [], executor.run_in_bands

    def noting(backend, plan, layer, *more):
        output = run_in_bands(backend, plan, layer, *more)
        calls.append((layer, plan))
        return output

    monkeypatch.setattr(executor, "run_in_bands", noting)
    return calls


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


@pytest.mark.parametrize("size", [(512, 96), (499, 83)])
@pytest.mark.parametrize("name", [name for name, block in BLOCKS.items() if block.is_local])
def test_a_local_block_runs_in_bands_as_a_whole(name, size, banded):
    """The wide maps exist only inside the network, so nothing less than all of it in bands can fit."""
    paddle.seed(0)
    network = nn.Sequential(nn.Conv2D(3, 48, 1), BLOCKS[name].build(48), nn.Conv2D(48, 1, 1))
    network.eval()
    x = image(*size)
    stock = network(x)
    budget = min(int(0.6 * peak_of(lambda: network(x))), 4 * 48 * size[0] * size[1])
    assert_same(protect(network, budget=budget)(x), stock)
    assert [layer for layer, _ in banded] == [network]


@pytest.mark.parametrize("name", [name for name, block in BLOCKS.items() if not block.is_local])
def test_a_block_that_is_not_local_runs_whole_or_is_refused(name, banded):
    paddle.seed(0)
    block = BLOCKS[name].build(4)
    run_within(nn.Sequential(nn.Conv2D(3, 4, 1), block, wide(4)), image(499, 96), share=0.3)
    assert banded and block not in [layer for layer, _ in banded]

    network = nn.Sequential(nn.Conv2D(3, 48, 1), BLOCKS[name].build(48), nn.Conv2D(48, 1, 1))
    network.eval()
    with pytest.raises(BudgetError, match="in bands") as caught:
        protect(network, budget="8MiB")(image(499, 96))
    assert (caught.value.device, caught.value.budget) == ("cpu", 8 * MIB)
    assert_same(
        protect(network, budget=int(1.02 * caught.value.needed))(image(499, 96)), network.forward(image(499, 96))
    )


@settings(max_examples=15)
@given(
    names=st.lists(st.sampled_from(sorted(BLOCKS)), min_size=1, max_size=4),
    size=st.tuples(st.integers(300, 520), st.integers(64, 90)),
    batch=st.integers(1, 2),
    share=st.floats(0.1, 0.8),
)
def test_random_networks(names, size, batch, share):
    paddle.seed(0)
    network = nn.Sequential(conv_bn(3, 8), *(BLOCKS[name].build(8) for name in names), wide(8))
    try:
        run_within(network, image(*size, batch), share)
    except BudgetError as error:
        assert error.needed > error.budget
        assert share < 0.7


def test_a_neck_with_several_inputs_and_outputs(banded):
    neck, maps = Neck(), [image(512 >> level, 64 >> level, channels=4) for level in range(3)]
    run_within(neck, maps, share=0.1)
    (plan,) = {plan.geometry for layer, plan in banded if layer is neck}
    assert (plan.input_rows, plan.output_rows) == ((4, 2, 1), (4, 1))


def test_bands_are_as_tall_as_fit_and_only_where_needed(banded):
    heavy, light = nn.Conv2D(8, 2, 7, padding=3), nn.Conv2D(3, 8, 3, padding=1)
    network, heights = nn.Sequential(light, heavy), []
    for share in (0.25, 0.5):
        paddle_memsafe.disable()
        run_within(network, image(1000, 64), share)
        heights.append(banded[-1][1].max_kept)
    assert {layer for layer, _ in banded} == {heavy}
    assert 200 < heights[0] < 250 and 450 < heights[1] < 500


@pytest.mark.parametrize(("size", "height", "share"), [("mobile", 768, 0.35), ("server", 512, 0.11)])
def test_the_real_detectors(size, height, share):
    paddle.seed(0)
    run_within(calibrated(ocr_parts.V5(size), (64, 64)), image(height, 128), share)


def test_a_map_that_is_no_longer_needed_is_freed_and_one_that_is_needed_is_kept():
    class Holds(nn.Layer):
        def __init__(self, uses_it_again):
            super().__init__()
            self.first, self.narrow, self.uses_it_again = (
                nn.Conv2D(3, 40, 1, bias_attr=False),
                nn.Conv2D(40, 1, 1),
                uses_it_again,
            )
            self.pool = nn.Sequential(nn.Conv2D(1, 40, 1, bias_attr=False), nn.AdaptiveAvgPool2D(1))

        def forward(self, x):
            first = self.first(x)
            narrow = self.narrow(first)
            pooled = self.pool(narrow).mean()
            return narrow * pooled + (first.max() if self.uses_it_again else 0)

    run_within(Holds(uses_it_again=False), image(512, 128), share=0.6)
    with pytest.raises(BudgetError):
        run_within(Holds(uses_it_again=True), image(512, 128), share=0.6)


def test_a_kernel_that_was_zero_when_it_was_examined(banded):
    class Functional(nn.Layer):
        def __init__(self):
            super().__init__()
            self.weight = self.create_parameter([1, 3, 9, 9], default_initializer=nn.initializer.Constant(0))

        def forward(self, x):
            return F.conv2d(x, self.weight, padding=4) + x[:, :1]

    network, x = Functional(), image(512, 64)
    run_within(network, x, share=0.3)
    network.weight.set_value(np.ones([1, 3, 9, 9], "float32"))
    assert_same(network(x), network.forward(x))
    assert [plan.geometry.above for _, plan in banded] == [0, 0, 4]


def test_hooks_and_stored_maps_see_the_whole_image():
    class Remembers(nn.Layer):
        def forward(self, x):
            self.last = x
            self.first_height = getattr(self, "first_height", x.shape[2])
            return x

    hooked, heights = nn.ReLU(), []
    hooked.register_forward_post_hook(lambda layer, inputs, output: heights.append(output.shape[2]))
    network = nn.Sequential(Remembers(), nn.Sequential(hooked, wide(3)))
    network.eval()
    protect(network, budget="8MiB")(image(600, 64))
    assert (network[0].last.shape[2], network[0].first_height, heights[-1]) == (600, 600, 600)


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
