"""`oversize: auto` and `band` in the real evaluation loops."""

import json

import numpy as np
import paddle
import pytest
from PIL import Image

import paddle_memsafe
from paddle_memsafe import BudgetError
from paddle_memsafe.integrations.frameworks.paddle import networks
from paddle_memsafe.integrations.frameworks.paddle.bands import tracer
from paddle_memsafe.integrations.shared.tally import Tally
from paddle_memsafe.probes.readings import LimitKind
from paddle_memsafe.sizes import MIB
from paddle_memsafe.terms import DeviceKind
from tests.support import det_inprocess, det_project, ocr_parts
from tests.support.devices import FakeMemory
from tests.support.ocr_inprocess import PAGE, ByRatios, evaluate
from tests.support.ocr_project import text_page, write_config, write_pages
from tests.support.shapes import write_shapes

pytestmark = pytest.mark.trainer
EXACT = "[memsafe] 1 image: 0 tiled, 0 capped (scaled down), 1 exact (1 in bands)"


@pytest.mark.skipif(not paddle.__version__.startswith("2"), reason="only Paddle 2 reads the trained weights")
def test_the_trained_detector_finds_the_boxes_of_the_exported_one(tmp_path):
    write_config(tmp_path, write_pages(tmp_path / "pages", [(960, 736)], text_page))
    native, _ = evaluate(tmp_path, ocr_parts.TrainedMobile())
    paddle_memsafe.enable(budget="110MiB")
    assert evaluate(tmp_path, ocr_parts.TrainedLayers()) == (native, EXACT)
    assert native["hmean"] > 0.9


def test_a_barely_trained_detector_keeps_its_boxes_in_bands_but_not_in_tiles(tmp_path):
    paddle.seed(0)
    write_config(tmp_path, [(736, 736)], PostProcess={"box_thresh": 0.3})
    model = ocr_parts.GatedInk()
    optimizer = paddle.optimizer.SGD(0.01, parameters=model.parameters())
    for _ in range(3):
        page = paddle.randn([2, 3, 64, 64])
        ((model(page)["maps"] - (page[:, :1] < 0).astype("float32")) ** 2).mean().backward()
        optimizer.step()
        optimizer.clear_grad()
    native, _ = evaluate(tmp_path, model)
    paddle_memsafe.enable(budget="40MiB")
    assert evaluate(tmp_path, model) == (native, EXACT)
    paddle_memsafe.enable(oversize="tile")
    assert evaluate(tmp_path, model)[0] != native


def test_any_head_is_exact(tmp_path):
    native, _ = evaluate(write_config(tmp_path, [PAGE]), post_process=ByRatios())
    paddle_memsafe.enable(budget="60MiB")
    assert evaluate(tmp_path, post_process=ByRatios()) == (native, EXACT)


def test_when_bands_do_not_fit(tmp_path):
    class Normalised(ocr_parts.InkDetector):
        def __init__(self):
            super().__init__()
            self.narrow = paddle.nn.Sequential(paddle.nn.GroupNorm(1, 64), self.narrow)

    write_config(tmp_path, [PAGE])
    paddle_memsafe.enable(budget="200MiB")
    assert evaluate(tmp_path, Normalised())[1].splitlines() == [
        "[memsafe] 1 image: 1 tiled, 0 capped (scaled down), 0 exact (0 in bands)",
        f"[memsafe] 1 sample ran in tiles, which is not exact: {tmp_path}/val/0.png",
    ]
    paddle_memsafe.enable(oversize="band")
    with pytest.raises(BudgetError, match=r"0\.png .* in bands, and the budget is 200 MiB; set memsafe.oversize=auto"):
        evaluate(tmp_path, Normalised())


def write_large_detection(project, folder, size=(640, 960), scale=1):
    """The trained model sees a small scene in the corner of a large image, at its native size."""
    images = write_shapes(folder / "val", [(64, 96)], seed=1)
    large = Image.new("RGB", size[::-1])
    large.paste(Image.open(images / "img/0.jpg").resize((96 * scale, 64 * scale)))
    large.save(images / "img/0.jpg")
    labels = json.loads((images / "ann.json").read_text())
    labels["images"][0].update(height=size[0], width=size[1])
    (images / "ann.json").write_text(json.dumps(labels))
    normalise = {"NormalizeImage": {"is_scale": True, "mean": [0.3] * 3, "std": [0.25] * 3}}
    reader = {"sample_transforms": [{"Decode": {}}, normalise, {"Permute": {}}]}
    det_project.write_config(project, folder, images, EvalReader=reader)


@pytest.mark.slow
def test_paddledetection_gives_the_same_results_in_bands(project, tmp_path, capsys):
    write_large_detection(project, tmp_path)
    stock = det_inprocess.evaluate(tmp_path, "bbox.json")
    paddle_memsafe.enable(budget="70MiB", oversize="band")
    assert det_inprocess.evaluate(tmp_path, "bbox.json") == stock != []
    paddle_memsafe.enable(budget="5MiB")  # less than the maps that the heads read
    with pytest.raises(BudgetError, match="in bands"):
        det_inprocess.evaluate(tmp_path)
    paddle_memsafe.enable(oversize="auto")
    assert det_inprocess.evaluate(tmp_path, "bbox.json") == stock
    assert "may use whatever memory is free" in capsys.readouterr().err


@pytest.mark.parametrize(("free", "line"), [(100, "1 exact (1 in bands)"), (25, "1 capped")])
def test_paddledetection_caps_only_when_memory_is_really_short(project, tmp_path, monkeypatch, free, line):
    def best_box():
        return max(det_inprocess.evaluate(tmp_path, "bbox.json"), key=lambda result: result["score"])["bbox"]

    write_large_detection(project, tmp_path, scale=2 if free == 25 else 1)
    lines = []
    if free == 25:  # as for a network of unknown operators, whose maps must all exist whole
        monkeypatch.setattr(tracer, "spatial_operator", lambda *call: None)
    monkeypatch.setattr(networks, "current_memory", lambda: FakeMemory(free * MIB, DeviceKind.CPU, LimitKind.CONTAINER))
    monkeypatch.setattr(Tally, "log", lambda tally, name: lines.extend(tally.lines()))
    paddle_memsafe.enable()
    left, top, width, height = best_box()
    assert line in lines[0]
    truths = [entry["bbox"] for entry in json.loads((tmp_path / "val/ann.json").read_text())["annotations"]]
    scale = 2 if free == 25 else 1
    assert (
        min(np.abs(np.subtract([left, top, width, height], np.multiply(truth, scale))).max() for truth in truths)
        < 8 * scale
    )
