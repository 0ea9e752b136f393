"""The real Mask R-CNN of PaddleDetection, with and without the toolkit."""

import numpy as np
import paddle
import pycocotools.mask as coco
import pytest
from ppdet.modeling import post_process

import paddle_memsafe
from paddle_memsafe.sizes import GIB
from tests.support.blobs import blob_masks, log_uniform_boxes
from tests.support.det_inprocess import assert_same_results, evaluate, trainer_for
from tests.support.det_project import HUNDRED_DETECTIONS, PHOTO, run_tool, write_config
from tests.support.process import CLI, ROOT, python
from tests.support.shapes import write_shapes

pytestmark = pytest.mark.trainer


def test_same_mask_ap(project, tmp_path):
    write_config(project, tmp_path)
    stock, protected = run_tool(tmp_path, "eval", protected=False), run_tool(tmp_path, "eval")
    assert stock.result["mask_ap"] > 0.4
    assert protected.result["mask_ap"] == pytest.approx(stock.result["mask_ap"], abs=1e-6)
    assert [line for line in protected.said if "paste=rle" in line] == protected.said[:1]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("photos"), [PHOTO] * 2, seed=1)


@pytest.mark.slow
def test_photos_evaluate_under_a_cap_that_kills_stock(project, photos, tmp_path):
    write_config(project, tmp_path, photos, **HUNDRED_DETECTIONS)
    assert "MemoryError" in run_tool(tmp_path, "eval", protected=False, cap=3 * GIB).err
    assert run_tool(tmp_path, "eval", cap=3 * GIB).result["mask_ap"] > 0.2
    assert (tmp_path / "out/mask.json").read_text().count("[2848, 4288]") == 200


def test_base_config_protects_validation_under_plain_python(project, photos, tmp_path):
    train = {"dataset_dir": str(project / "data/train"), "sample_num": 4}
    write_config(project, tmp_path, photos, [ROOT / "configs/memsafe.yml"], TrainDataset=train, **HUNDRED_DETECTIONS)
    run = run_tool(tmp_path, "train", "--eval", "-o", "epoch=1", protected=False, cap=3 * GIB)
    assert run.result["mask_ap"] > 0.2


def test_chunk_that_cannot_fit_points_to_rle(project, photos, tmp_path):
    write_config(project, tmp_path, photos, memsafe={"paste": "cap"}, **HUNDRED_DETECTIONS)
    run = run_tool(tmp_path, "eval", "-o", "memsafe.paste=chunk", cap=3 * GIB)
    assert run.status == 1
    assert "BudgetError: 100 dense masks of 2848x4288 take 4.55 GiB" in run.err
    assert "memsafe.paste=rle" in run.err


def test_mistyped_config_key_is_one_line(project, tmp_path):
    run = run_tool(write_config(project, tmp_path, memsafe={"pase": "cap"}), "eval")
    assert run.status != 0
    assert "Traceback" not in run.err
    assert "unknown setting 'pase' in memsafe; did you mean 'paste'?" in run.err


def test_launcher_survives_the_import_order_crash(tmp_path):
    (tmp_path / "s.py").write_text("import paddle\nimport pyclipper, pycocotools.mask, sklearn\nprint('RESULT 1')")
    assert python(*CLI, "run", tmp_path / "s.py").result == 1


@pytest.mark.parametrize("mode", ["rle", "chunk"])
def test_batches_of_mixed_sizes_with_an_empty_image(project, tmp_path, mode):
    sizes = [(128, 192), (64, 96), (256, 384), (192, 288), (128, 192), (64, 96), (96, 144)]
    val = write_shapes(tmp_path / "val", sizes, seed=2, blank=(1, 6))
    write_config(project, tmp_path, val, BBoxPostProcess={"nms": {"score_threshold": 0.5}})
    one_by_one = evaluate(tmp_path)
    assert [r["image_id"] for r in one_by_one if r["score"] == 0] == [2, 7]
    with pytest.raises((ValueError, IndexError, RuntimeError, OSError)):
        evaluate(tmp_path, EvalReader={"batch_size": 3})
    paddle_memsafe.enable(paste=mode)
    assert_same_results(evaluate(tmp_path, EvalReader={"batch_size": 3}), one_by_one)


def test_cap_gives_masks_of_the_original_size_close_to_exact(project, tmp_path):
    write_config(project, tmp_path, write_shapes(tmp_path / "val", [(300, 450)] * 2, seed=1))
    stock = [result["segmentation"] for result in evaluate(tmp_path)]
    paddle_memsafe.enable()
    capped = [result["segmentation"] for result in evaluate(tmp_path, memsafe={"paste": "cap"})]
    assert all(rle["size"] == [300, 450] for rle in capped)
    assert 0.8 < np.median(coco.iou(capped, stock, [0] * len(stock)).diagonal()) < 1


def inputs(count=5, size=(60, 80)):
    rng = np.random.default_rng(0)
    boxes = np.c_[np.zeros((count, 2), np.float32), log_uniform_boxes(rng, count, size)]
    return [paddle.to_tensor(x) for x in (blob_masks(rng, count), boxes, [2, count - 2], [size, (50, 90)])]


def test_chunk_is_the_stock_tensor():
    stock = post_process.MaskPostProcess()(*inputs())
    paddle_memsafe.enable(paste="chunk", budget="4KiB")
    ours = post_process.MaskPostProcess()(*inputs())
    assert isinstance(ours, paddle.Tensor)
    assert set(np.unique(stock.numpy())) == {-1, 0, 1}
    np.testing.assert_array_equal(ours.numpy(), stock.numpy(), strict=True)


@pytest.mark.parametrize("settings", [{"enable": False}, {"paste": "off"}])
def test_switched_off(settings):
    paddle_memsafe.enable()
    assert isinstance(post_process.MaskPostProcess()(*inputs()), paddle_memsafe.RleMasks)
    paddle_memsafe.enable(**settings)
    assert isinstance(post_process.MaskPostProcess()(*inputs()), paddle.Tensor)


def test_paste_mask_called_directly_is_bounded():
    code = """
import sys, zlib, paddle, paddle_memsafe
from ppdet.modeling.post_process import paste_mask
def paste():
    return float(paste_mask(paddle.ones([4, 1, 28, 28]), paddle.to_tensor([[8., 8, 36, 36]] * 4), 2848, 4288).sum())
try:
    paste()
except MemoryError:
    paddle_memsafe.enable()
    print("RESULT", paste())
"""
    assert python("-c", code, cap=2 * GIB).result == pytest.approx(4 * 28 * 28)


def test_nan_in_an_evaluation(project, tmp_path, capsys):
    paddle_memsafe.enable()
    with trainer_for(write_config(project, tmp_path), "eval") as trainer:
        bias = trainer.model.mask_head.mask_fcn_logits.bias
        bias.set_value(np.full(bias.shape, np.nan, np.float32))
        trainer.evaluate()
    assert capsys.readouterr().err.count("NaN") == 1
    assert '"segmentation"' in (tmp_path / "mask.json").read_text()
