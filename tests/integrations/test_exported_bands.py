"""Exported models in bands: `.json` on Paddle 3, and `.pdmodel` on Paddle 2 and for the released detector."""

import numpy as np
import pytest

from paddle_memsafe.guards.bands import BandsDoNotFit
from paddle_memsafe.integrations.shared.deployed.exported import Engine, ExportedModel, runners
from paddle_memsafe.sizes import GIB, MIB

paddle = pytest.importorskip("paddle")
nn, F = paddle.nn, paddle.nn.functional
pytestmark = pytest.mark.trainer


class Detector(nn.Layer):
    """The kinds of operator that PP-OCR's detectors have. `middle` works on its map at a quarter of the size."""

    def __init__(self, middle=None):
        super().__init__()
        self.stem, self.norm = nn.Conv2D(3, 16, 3, stride=2, padding=1), nn.BatchNorm2D(16)
        self.even, self.pool = nn.Conv2D(16, 16, 2, padding="SAME"), nn.MaxPool2D(2, 1, "SAME", ceil_mode=True)
        self.deep = nn.Conv2D(16, 16, (5, 3), stride=2, padding=(4, 1), dilation=(2, 1), groups=16)
        self.excite, self.middle = nn.Conv2D(16, 16, 1), middle or nn.Identity()
        self.up = nn.Conv2DTranspose(32, 1, 2, stride=2)

    def forward(self, x):
        half = self.pool(self.even(F.hardswish(self.norm(self.stem(x)))))
        quarter = self.middle(self.deep(half))
        quarter = quarter + quarter * F.hardsigmoid(self.excite(F.adaptive_avg_pool2d(quarter, 1)))
        return self.up(paddle.concat([half, F.interpolate(quarter, scale_factor=2) * 0.5], 1)), quarter


class Unknown(nn.Layer):
    """Each of these reads far from its own row, or gives a value that is not a map."""

    def forward(self, x):
        left, right = paddle.split(F.softmax(x, axis=2) * 50, 2, axis=1)
        x = paddle.concat([paddle.flip(right, [2]), left - x.mean()], 1)
        return F.interpolate(F.adaptive_avg_pool2d(x, 4), size=paddle.shape(x)[2:], mode="bilinear") + x


class Positions(nn.Layer):
    """A weight for each row of the map, which a band must not be given."""

    def __init__(self):
        super().__init__()
        self.rows = self.create_parameter([1, 1, 51, 1])

    def forward(self, x):
        return x + self.rows


class Branch(nn.Layer):
    def forward(self, x):
        return paddle.static.nn.cond(x.mean() > 0, lambda: x * 2, lambda: x * 3)


def new_config(program, weights):
    config = paddle.inference.Config(program, weights)
    config.disable_glog_info()
    config.disable_mkldnn()
    config.delete_pass("self_attention_fuse_pass")  # it crashes Paddle 2.6 on some CPUs
    if program.endswith(".json"):
        config.enable_new_ir()
        config.enable_new_executor()
    return config


def export(folder, middle=None, shape=(None, 3, None, None)):
    paddle.seed(0)
    model = Detector(middle)
    model.eval()
    paddle.jit.save(model, str(folder / "inference"), [paddle.static.InputSpec(list(shape), "float32", "x")])
    (program,) = [*folder.glob("*.json"), *folder.glob("*.pdmodel")]
    return Engine(program, folder / "inference.pdiparams", True, new_config)


def whole(engine, x):
    predictor = paddle.inference.create_predictor(new_config(str(engine.program), str(engine.weights)))
    predictor.get_input_handle("x").copy_from_cpu(x)
    predictor.run()
    return [predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()]


def image(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def least_room(model, x):
    """An unknown operator hides what the operators after it need, so the figure may rise a few times."""
    room = 0
    for _ in range(30):
        try:
            return room, model.run([x], room)
        except BandsDoNotFit as error:
            assert error.needed > room
            room = error.needed
    pytest.fail("no room was enough")


def assert_same(found, expected):
    assert len(found) == len(expected) == 2
    for ours, stock in zip(found, expected):
        np.testing.assert_allclose(ours, stock, atol=1e-5 * np.abs(stock).max())


@pytest.fixture
def band_sizes(monkeypatch):
    """The height and width of each part of the image that the first piece was given."""
    sizes, run = [], runners.Runners.run

    def spy(self, piece, inputs, paddings=None):
        sizes.extend(each.shape[2:] for each in inputs if each.shape[1] == 3)
        return run(self, piece, inputs, paddings)

    monkeypatch.setattr(runners.Runners, "run", spy)
    return sizes


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return export(tmp_path_factory.mktemp("plain"))


@pytest.mark.parametrize(("shape", "axis"), [((1, 3, 203, 151), 0), ((2, 3, 140, 99), 0), ((1, 3, 23, 804), 1)])
def test_the_least_room_gives_the_whole_output(plain, band_sizes, shape, axis):
    x = image(*shape)
    assert_same(least_room(ExportedModel(plain), x)[1], whole(plain, x))
    assert max(size[axis] for size in band_sizes) < shape[2 + axis] / 4


@pytest.mark.parametrize("middle", [Unknown, Positions])
def test_what_is_not_known_runs_whole_and_the_rest_in_bands(tmp_path, band_sizes, middle):
    engine, x = export(tmp_path, middle()), image(1, 3, 204, 152)
    assert_same(least_room(ExportedModel(engine), x)[1], whole(engine, x))
    assert min(height for height, _ in band_sizes) < 204 / 2


@pytest.mark.parametrize("room", [2 * MIB, 64 * MIB])
def test_a_piece_that_writes_to_its_inputs_spoils_nothing(plain, monkeypatch, room):
    """A predictor may compute in the memory that it was given. Here every piece but a global pool does."""
    shared, tensor_over, run = [], runners._tensor_over, runners.Runners.run

    def spoiling_run(self, piece, inputs, paddings=None):
        shared.clear()
        outputs = run(self, piece, inputs, paddings)
        for values in shared if piece.role.name != "GLOBAL_POOL" else ():
            values[...] = np.nan
            spoiled.append(values.size)
        return outputs

    spoiled, x = [], image(1, 3, 203, 151)
    monkeypatch.setattr(runners, "_tensor_over", lambda values: shared.append(values) or tensor_over(values))
    monkeypatch.setattr(runners.Runners, "run", spoiling_run)
    model = ExportedModel(plain)
    found = model.run([x], least_room(model, x)[0] + room)
    np.testing.assert_array_equal(x, image(1, 3, 203, 151))
    assert_same(found, whole(plain, x))
    assert max(spoiled) > 1000


def test_a_model_that_was_exported_for_one_size(tmp_path):
    engine, x = export(tmp_path, shape=(1, 3, 204, 152)), image(1, 3, 204, 152)
    assert_same(least_room(ExportedModel(engine), x)[1], whole(engine, x))


def test_a_program_with_a_branch_is_refused(tmp_path, capsys):
    with pytest.raises(BandsDoNotFit) as caught:
        ExportedModel(export(tmp_path, Branch())).run([image(1, 3, 64, 64)], GIB)
    assert (caught.value.needed, "it has a loop or a branch" in capsys.readouterr().err) == (None, True)


def test_files_that_changed_after_the_load_are_not_used(tmp_path, capsys):
    model = ExportedModel(export(tmp_path))
    export(tmp_path, Positions())
    with pytest.raises(BandsDoNotFit) as caught:
        model.run([image(1, 3, 204, 152)], GIB)
    assert (caught.value.needed, "have been changed or removed" in capsys.readouterr().err) == (None, True)


def test_an_rlimit_counts_beside_the_budget(plain):
    model, x = ExportedModel(plain), image(1, 3, 204, 152)
    assert_same(model.run([x], 64 * MIB, free_in_process=GIB), whole(plain, x))
    with pytest.raises(BandsDoNotFit) as caught:
        model.run([x], 64 * MIB, free_in_process=MIB)
    assert caught.value.needed > 64 * MIB
