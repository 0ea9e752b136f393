"""PaddleOCR's real eval loop, `infer_det.py` and post-processing, on inputs that do not fit."""

import copy
import json
import pickle
import re
import threading

import numpy as np
import paddle
import pytest

import paddle_memsafe
from paddle_memsafe import BudgetError
from paddle_memsafe.integrations.ppocr import oversize
from paddle_memsafe.sizes import GIB
from tests.support import ocr_parts
from tests.support.ocr_inprocess import PAGE, ByRatios, evaluate
from tests.support.ocr_project import PHONE_PHOTO, run_tool, write_config, write_pages
from tests.support.reports import as_json, only
from tests.support.threads import PATIENCE, in_threads

pytestmark = pytest.mark.trainer


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_pages(tmp_path_factory.mktemp("photos"), [PHONE_PHOTO, (20, 4000), (300, 400)])


def test_stock_fails_on_a_photo(photos, tmp_path):
    assert "MemoryError" in run_tool(write_config(tmp_path, photos), "eval", protected=False, cap=4 * GIB).err


@pytest.mark.parametrize(("workers", "start_method"), [(0, "fork"), (1, "fork"), (1, "spawn")])
@pytest.mark.slow
def test_a_photo_and_a_strip_evaluate_under_a_cap(photos, tmp_path, workers, start_method):
    run = run_tool(
        write_config(tmp_path, photos, workers=workers), "eval", cap=4 * GIB, env={"START_METHOD": start_method}
    )
    assert run.result["hmean"] > 0.95
    assert "[memsafe] 3 images: 0 tiled, 1 capped (scaled down), 2 exact (1 in bands)" in run.out
    assert "could not be loaded" not in run.out
    assert not any("warning" in line for line in run.said)


@pytest.mark.slow
def test_infer_det(tmp_path):
    def predictions(*args, **options):
        run = run_tool(tmp_path, "infer_det", *args, **options)
        assert run.status == 0, run.err
        return run, (tmp_path / "out/predicts.txt").read_text()

    write_config(tmp_path, [PAGE, (736, 736)])
    run, tiled = predictions("-o", "memsafe.budget=330MiB", "memsafe.oversize=tile")
    assert tiled == predictions(protected=False)[1]
    assert len(json.loads(tiled.splitlines()[0].split("\t")[1])) > 9
    assert "2 images: 1 tiled, 0 capped" in run.out
    refused = run_tool(tmp_path, "infer_det", settings=["budget=330MiB", "oversize=error"])
    assert f"BudgetError: {tmp_path}/val/0.png (1120x800" in refused.err


def test_training_is_saved_when_nothing_fits(tmp_path):
    write_config(tmp_path)
    run = run_tool(tmp_path, "train", "-o", "memsafe.budget=1MiB")
    assert run.status == 1
    assert "not even a 128x128 tile fits" in run.err
    assert only(as_json("report", tmp_path / "out"), "oom")["sample"].endswith("val/0.png")
    assert pickle.loads((tmp_path / "out/memsafe_rescue.states").read_bytes())["global_step"] == 3
    option = re.search(r"Global\.checkpoints=\S+", run.err.partition("training was saved")[2])[0]
    resumed = run_tool(tmp_path, "train", "-o", option, protected=False)
    assert (resumed.status, "epoch: [2/2]" in resumed.out, "epoch: [1/2]" in resumed.out) == (0, True, False)


@pytest.mark.parametrize(("mode", "line"), [("tile", "2 tiled"), ("auto", "2 in bands")])
@pytest.mark.slow
def test_it_retries_when_the_budget_was_too_hopeful(tmp_path, mode, line):
    write_config(tmp_path, [(1600, 1600)] * 2, net={"name": "InkDetector", "width": 160})
    run = run_tool(tmp_path, "eval", settings=["budget=64GiB", f"oversize={mode}"], cap=3 * GIB)
    assert run.result["hmean"] == 1
    assert sum("ran out of memory" in line for line in run.said) == 1  # the second page does not repeat it
    assert line in run.out


DISTILLED = {
    "net": {"name": "Distilled"},
    "PostProcess": {"name": "DistillationDBPostProcess", "model_name": ["Student"]},
}


@pytest.mark.parametrize(("options", "amp"), [({}, False), (DISTILLED, False), ({}, True)])
@pytest.mark.parametrize(("budget", "tiled"), [("60MiB", 2), ("2GiB", 0)])
def test_the_same_boxes_as_the_native_run(tmp_path, options, amp, budget, tiled):
    write_config(tmp_path, [PAGE] * 2, **copy.deepcopy(options))
    scaler = {"scaler": paddle.amp.GradScaler(), "amp_level": "O1"} if amp else {}
    native, _ = evaluate(tmp_path, **scaler)
    for mode, line in {"tile": f"2 images: {tiled} tiled, 0 capped", "auto": f"2 exact ({tiled} in bands)"}.items():
        paddle_memsafe.enable(budget=budget, oversize=mode)
        metric, lines = evaluate(tmp_path, **scaler)
        assert (metric, line in lines) == (native, True)
    assert native["hmean"] == 1


def test_measuring_disturbs_nothing_and_sees_below_an_earlier_peak(tmp_path):
    class Noisy(ocr_parts.InkDetector):
        def forward(self, x):
            sizes.append(x.shape[2] * x.shape[3])
            paddle.rand([1])
            return super().forward(x)

    def after_evaluating():
        paddle.seed(1)
        evaluate(tmp_path, model)
        return float(paddle.rand([])), [value.numpy().tobytes() for value in model.state_dict().values()]

    write_config(tmp_path, [(736, 736)])
    model, sizes = Noisy(), []
    stock = after_evaluating()
    paddle_memsafe.enable(budget="400MiB")
    assert after_evaluating() == stock
    assert len(sizes) == 5  # the stock run, three probes, and the page whole
    paddle_memsafe.enable(budget="200MiB", oversize="error")
    with pytest.raises(BudgetError, match=r"0\.png .* needs an estimated 2[6-9]\d MiB"):
        evaluate(tmp_path, model)


def test_an_npu_is_priced_as_the_heaviest_detector(tmp_path, monkeypatch):
    write_config(tmp_path, [(736, 736)])
    paddle_memsafe.enable(budget="400MiB", oversize="error")
    assert evaluate(tmp_path)[0]["hmean"] == 1
    monkeypatch.setattr(paddle, "get_device", lambda: "npu:0")
    with pytest.raises(BudgetError, match=r"needs an estimated 2\.\d+ GiB"):
        evaluate(tmp_path)


@pytest.mark.parametrize(("mode", "post_process"), [("cap", None), ("tile", ByRatios())])
def test_capped_boxes_are_in_original_coordinates(tmp_path, capsys, mode, post_process):
    paddle_memsafe.enable(budget="150MiB", oversize=mode)
    metric, line = evaluate(write_config(tmp_path, [PAGE]), post_process=post_process)
    assert metric["hmean"] == 1
    assert "0 tiled, 1 capped" in line
    assert ("cannot be stitched" in capsys.readouterr().err) == (mode == "tile")


def test_two_threads_share_one_model_and_keep_their_own_scale(tmp_path):
    class NotesRatios:
        def __call__(self, predictions, shapes):
            return predictions["maps"].shape[2], float(shapes[0, 2])

    def height_and_ratio(side):
        together.wait()
        with paddle.no_grad():
            predictions = model(paddle.ones([1, 3, side, side]))
        together.wait()
        return post_process(predictions, np.array([[side, side, 1.0, 1.0]]))

    model, post_process, together = ocr_parts.InkDetector(), NotesRatios(), threading.Barrier(2, timeout=PATIENCE)
    model.eval()
    paddle_memsafe.enable(budget="150MiB", oversize="cap")
    oversize.guard_model(model, post_process)
    results = in_threads(lambda: height_and_ratio(1024), lambda: height_and_ratio(2048))
    height = results[0][0]
    assert height < 1024
    assert results == [(height, height / 1024), (height, height / 2048)]
    (from_another_thread,) = in_threads(paddle.no_grad()(lambda: model(paddle.ones([1, 3, 1024, 1024]))))
    assert post_process(from_another_thread, shapes=np.array([[1024, 1024, 1.0, 1.0]])) == results[0]


def test_replaced_and_cut_off_pages_are_named(tmp_path):
    write_config(tmp_path, [(736, 736), (300, 400), (100, 400)], PostProcess={"max_candidates": 3})
    (tmp_path / "val/1.png").write_bytes(b"not an image")
    paddle_memsafe.enable()
    _, replaced, cut = evaluate(tmp_path)[1].splitlines()
    assert replaced.endswith(f"counted another sample twice: {tmp_path}/val/1.png")
    assert cut.endswith(f"drops the rest: {tmp_path}/val/0.png")


@pytest.mark.parametrize("box_type", ["quad", "poly"])
def test_contours_are_found_once(monkeypatch, box_type):
    import cv2
    from ppocr.postprocess.db_postprocess import DBPostProcess

    maps, passes, find = np.zeros((1, 1, 64, 64), np.float32), [], cv2.findContours
    maps[..., 10:30, 10:50] = 1
    monkeypatch.setattr(cv2, "findContours", lambda *args: passes.append(1) or find(*args))
    paddle_memsafe.enable()
    (found,) = DBPostProcess(box_type=box_type)({"maps": maps}, np.array([[64, 64, 1.0, 1.0]]))
    assert (len(found["points"]), len(passes)) == (1, 1)


@pytest.mark.parametrize("side", [8, 1024])
def test_a_protected_layers_own_error_comes_out(side):
    class Broken(paddle.nn.Layer):
        def forward(self, x):
            raise RuntimeError("could not create a primitive")

    model = paddle_memsafe.protect(Broken())
    model.eval()
    with paddle.no_grad(), pytest.raises(RuntimeError, match="could not create a primitive") as caught:
        model(paddle.ones([1, 3, side, side]))
    assert caught.traceback[-1].name == "forward"


def test_a_guarded_model_exports_as_stock(tmp_path):
    def exported(name):
        model = ocr_parts.InkDetector()
        evaluate(write_config(tmp_path), model)
        model.eval()
        paddle.jit.save(copy.deepcopy(model), str(tmp_path / name), [paddle.static.InputSpec([1, 3, None, None])])
        return paddle.jit.load(str(tmp_path / name))(paddle.ones([1, 3, 640, 640]))[0].numpy()

    stock = exported("stock")
    paddle_memsafe.enable(budget="60MiB")
    np.testing.assert_array_equal(exported("ours"), stock)
    paddle_memsafe.disable()
    assert "__call__" not in vars(ocr_parts.InkDetector)
