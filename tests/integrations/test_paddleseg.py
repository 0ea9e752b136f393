"""PaddleSeg's evaluation and prediction, on the real package."""

import json
import re
import shlex

import numpy as np
import pytest
from PIL import Image

import paddle_memsafe
from paddle_memsafe.sizes import MIB
from tests.support.process import CLI, SUPPORT, python
from tests.support.seg_project import write_project

pytestmark = pytest.mark.trainer
CLASSES = 40


@pytest.fixture
def seg():
    import paddle

    import tests.support.det_compat  # noqa: F401

    paddleseg = pytest.importorskip("paddleseg")
    import paddleseg.core  # noqa: F811

    paddle.seed(0)
    with paddle.no_grad():
        yield paddleseg


def network(kind):
    """One ends by enlarging its logits, as most do. The other makes them at full size, as UNet does."""
    import paddle

    class Network(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.conv = paddle.nn.Conv2D(3, CLASSES, 1, stride=4 if kind == "enlarges" else 1)

        def forward(self, x):
            logits = self.conv(x).tanh().clip(-0.9, 0.9)  # with many ties
            if kind == "enlarges":
                logits = paddle.nn.functional.interpolate(logits, x.shape[2:], mode="bilinear", align_corners=True)
            return [logits]

    model = Network()
    model.eval()
    return model


def image(height=301, width=403):
    import paddle

    return paddle.to_tensor(np.random.default_rng(0).normal(size=(1, 3, height, width)).astype("float32"))


def plain_classes(seg, *args, **options):
    pred, _ = seg.core.infer.inference(*args, **options)
    return pred.numpy()


def augmented_classes(seg, *args, **options):
    pred, _ = seg.core.infer.aug_inference(*args, **options)
    return pred.numpy()


WINDOWS = {"is_slide": True, "crop_size": (256, 200), "stride": (160, 150)}


@pytest.mark.parametrize(
    ("kind", "run", "steps", "options"),
    [
        ("enlarges", plain_classes, [], {}),
        ("enlarges", plain_classes, [("resize", (333, 450)), ("padding", (290, 400))], {}),
        ("enlarges", plain_classes, [], WINDOWS),
        ("enlarges", augmented_classes, [], {"scales": [0.75, 1.0], "flip_horizontal": True}),
        ("full size", plain_classes, [("padding", (290, 400))], {}),
    ],
)
def test_the_classes_are_stocks_in_less_memory_than_the_logits(seg, kind, run, steps, options):
    model, photo = network(kind), image()
    expected = run(seg, model, photo, steps, **options)
    paddle_memsafe.enable(budget="14MiB")  # the logits take 18.5 MiB
    found = run(seg, model, photo, steps, **options)
    assert found.dtype == expected.dtype
    assert np.array_equal(found, expected)
    assert len(np.unique(found)) > 10
    paddle_memsafe.enable(oversize="error")
    with pytest.raises(paddle_memsafe.BudgetError):
        run(seg, model, photo, steps, **options)


def test_a_small_input_whose_logits_are_enlarged_to_a_large_image_is_priced_by_that(seg):
    paddle_memsafe.enable(budget="80MiB", oversize="error")
    with pytest.raises(paddle_memsafe.BudgetError):
        plain_classes(seg, network("enlarges"), image(32, 32), [("resize", (1000, 1000))])


@pytest.mark.parametrize(
    ("size", "steps", "options"),
    [
        ((64, 64), [("resize", (900, 900))], {}),
        ((400, 1200), [], {**WINDOWS, "crop_size": (400, 400), "stride": (400, 400)}),
    ],
)
def test_a_heavy_network_that_sees_few_pixels_of_the_output_fits(seg, size, steps, options):
    import paddle

    model = network("full size")
    model.conv = paddle.nn.Sequential(paddle.nn.Conv2D(3, 30, 1), paddle.nn.Conv2D(30, 3, 1))
    model.eval()
    expected = plain_classes(seg, model, image(*size), steps, **options)
    paddle_memsafe.enable(budget="100MiB", oversize="error")
    assert np.array_equal(plain_classes(seg, model, image(*size), steps, **options), expected)


def test_an_augmentation_that_enlarges_is_priced_at_its_scale(seg):
    """The image alone takes 12.5 MiB at this scale, and its flipped copy as much."""
    model = network("enlarges")
    model.conv._stride = [16, 16]
    paddle_memsafe.enable(budget="20MiB")
    with pytest.raises(paddle_memsafe.BudgetError):
        augmented_classes(seg, model, image(), [], scales=[3.0], flip_horizontal=True)


def test_stock_evaluate_needs_the_logits_only_for_auc_roc(seg, monkeypatch, tmp_path):
    import paddle

    monkeypatch.chdir(tmp_path)

    class Photos(paddle.io.Dataset):
        num_classes, ignore_index = CLASSES, 255

        def __len__(self):
            return 1

        def __getitem__(self, index):
            label = np.random.default_rng(0).integers(CLASSES, size=(1, 400, 500))
            return {"img": image(64, 64).numpy()[0], "label": label, "trans_info": [("resize", (400, 500))]}

    model = network("enlarges")
    expected = seg.core.val.evaluate(model, Photos(), print_detail=False)[:2]
    paddle_memsafe.enable(budget="14MiB")
    assert seg.core.val.evaluate(model, Photos(), print_detail=False)[:2] == expected
    with pytest.raises(paddle_memsafe.BudgetError, match="auc_roc"):
        seg.core.val.evaluate(model, Photos(), auc_roc=True)


def test_a_caller_that_reads_the_logits_gets_them(seg):
    def evaluate(model, photo, auc_roc):
        pred, logits = seg.core.infer.inference(model, photo, [])
        if auc_roc:
            return logits
        return pred

    def returns_both(model, photo):
        return seg.core.infer.inference(model, photo, [])

    def also_by_another_name(model, photo, infer=seg.core.infer.inference):
        _, _ = seg.core.infer.inference(model, photo, [])
        _, logits = infer(model, photo, [])
        return logits

    def fills_its_switch_later(model, photo, found):
        pred, logits = seg.core.infer.inference(model, photo, [])
        found.append(pred)
        if found:
            return logits
        return pred

    model, photo = network("enlarges"), image(64, 64)
    paddle_memsafe.enable()
    assert also_by_another_name(model, photo).shape[1] == fills_its_switch_later(model, photo, []).shape[1] == CLASSES
    assert evaluate(model, photo, True).shape == returns_both(model, photo)[1].shape == [1, CLASSES, 64, 64]


def test_logits_that_are_read_and_cannot_fit_are_refused(seg):
    paddle_memsafe.enable(budget="20MiB")
    with pytest.raises(paddle_memsafe.BudgetError, match="logits of 40 classes"):
        seg.core.infer.inference(network("enlarges"), image(32, 32), [("resize", (500, 500))])


def test_a_fork_that_mixes_the_classes_runs_as_it_is(seg, monkeypatch, capfd):
    import paddle

    model, photo, stock = network("enlarges"), image(64, 64), seg.core.infer.tensor_flip
    monkeypatch.setattr(seg.core.infer, "tensor_flip", lambda x, flip: paddle.nn.functional.softmax(stock(x, flip), 1))
    expected = augmented_classes(seg, model, photo, [], scales=[0.5, 1.0])
    paddle_memsafe.enable()
    assert np.array_equal(augmented_classes(seg, model, photo, [], scales=[0.5, 1.0]), expected)
    assert "does not treat each class" in capfd.readouterr().err


@pytest.mark.parametrize("ignored", [255, 0])
def test_the_metrics_areas_are_stocks(seg, ignored, capfd):
    import paddle

    random = np.random.default_rng(1)
    pred = paddle.to_tensor(random.integers(5, size=(1, 1, 900, 700)), "int32")
    label = paddle.to_tensor(random.choice([0, 1, 2, 3, 4, 7, 255], (1, 1, 900, 700)), "int64")
    expected = [area.tolist() for area in seg.utils.metrics.calculate_area(pred, label, 5, ignored)]
    paddle_memsafe.enable()
    assert [area.tolist() for area in seg.utils.metrics.calculate_area(pred, label, 5, ignored)] == expected
    assert "Unprotected" not in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "size"),
    [("UNet", (141, 203)), ("DeepLabV3P", (301, 403)), ("OCRNet", (401, 503)), ("PPLiteSeg", (401, 503))],
)
def test_stock_models_give_stocks_results_where_stock_fails(tmp_path, model, size):
    found = python(SUPPORT / "seg_jobs.py", 100, cwd=write_project(tmp_path, model, [size], classes=150)).result
    assert found["limited"] == "MemoryError"
    ours, stock = (
        np.array(Image.open(tmp_path / name / "pseudo_color_prediction/0.png")) for name in ("protected", "stock")
    )
    assert len(np.unique(stock)) > 5
    # A convolution rounds differently on a band, which can turn a pixel whose two best classes tie.
    assert np.count_nonzero(ours != stock) <= 3
    assert found["protected"] == pytest.approx(found["stock"], abs=1e-5)
    (record,) = tmp_path.glob("protected/memsafe/*.jsonl")
    steps = [line for line in map(json.loads, record.read_text().splitlines()) if line["type"] == "step"]
    assert [(step["phase"], step["samples"]) for step in steps] == [("predict", ["data/val/0.png"])]


@pytest.mark.slow
def test_a_transformer_is_refused_with_a_fix_that_works(tmp_path):
    write_project(tmp_path, "SegFormer", [(700, 900)])
    (tmp_path / "val.py").write_text("import seg_tool, sys; print('RESULT', seg_tool.main(['val', *sys.argv[1:]]))")
    refused = python(*CLI, "run", "--set=budget=120MiB", "val.py", "--config", "job.yml", cwd=tmp_path, cap=2000 * MIB)
    assert refused.status
    assert "data/val/0.png" in refused.err
    fix = shlex.split(re.search(r"paddle-memsafe (run .*--is_slide.*)", refused.err)[1])
    assert python(*CLI, *fix, cwd=tmp_path, cap=2000 * MIB).result
