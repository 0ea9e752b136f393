"""A fork that changes a trainer's arithmetic keeps its own result, and gets one warning.

Each fork is the installed source with one expression changed, so it keeps the parameters and names that a patch checks.
"""

import random
import types

import numpy as np
import paddle
import pytest
import yaml
from ppdet.data.reader import TrainReader
from ppdet.data.transform import operators
from ppdet.engine import Trainer, export_utils
from ppdet.metrics import json_results
from ppdet.modeling import post_process
from ppdet.modeling.heads.solov2_head import SOLOv2Head
from ppdet.modeling.layers import MaskMatrixNMS

import paddle_memsafe
from paddle_memsafe import RleMasks, paste_masks_rle
from tests.support import det_compat, ocr_parts, ocr_project  # noqa: F401
from tests.support import det_stand_in_detr as detr
from tests.support import det_stand_in_ppyoloe as ppyoloe
from tests.support.det_stand_ins import CASES, tensor
from tests.support.forks import fork

pytestmark = pytest.mark.trainer


def seeded(run):
    """What `run` gives, and then the next number of each random stream."""
    for seed in (random.seed, np.random.seed, paddle.seed):
        seed(0)
    return run(), random.random(), np.random.random(), float(paddle.rand([1]))


def assert_keeps_its_result(monkeypatch, capsys, run, edit, **settings):
    """With the guard on, the original gets no warning. The fork, whose result differs, gets that result and one."""
    original = seeded(run)
    paddle_memsafe.enable(**settings)
    assert seeded(run)[1:] == original[1:]
    assert capsys.readouterr() == ("", "")
    paddle_memsafe.disable()

    fork(monkeypatch, *edit)
    expected = seeded(run)
    with pytest.raises(AssertionError):
        np.testing.assert_equal(expected, original)
    paddle_memsafe.enable(**settings)
    for _ in range(2):
        np.testing.assert_equal(seeded(run), expected)
    assert capsys.readouterr().err.count("warning: unprotected") == 1


def mask_rcnn():
    boxes, masks = tensor([[0, 1, 5, 5, 70, 50]] * 3), tensor(np.random.default_rng(0).random((3, 7, 7)))
    return [post_process.MaskPostProcess()(masks, boxes, paddle.to_tensor([3]), tensor([[60, 80]]))]


def direct_paste():
    masks = tensor(np.random.default_rng(0).random((3, 1, 7, 7)))
    return [post_process.paste_mask(masks, tensor([[5, 5, 70, 50]] * 3), 60, 80) >= 0.5]


def queryinst():
    rng = np.random.default_rng(0)
    corners, size = rng.uniform(0, 30, (1, 6, 2)), paddle.to_tensor([[60, 80]], "int32")
    scores, boxes = tensor(rng.normal(0, 1, (1, 6, 2))), tensor(np.concatenate([corners, corners + 20], axis=2))
    head = post_process.SparsePostProcess(num_proposals=6, num_classes=2)
    return head(scores, boxes, tensor([[1] * 4]), size, tensor(rng.normal(0, 1, (6, 2, 7, 7))))


def solov2():
    rng = np.random.default_rng(0)
    sizes = {"in_channels": 32, "seg_feat_channels": 32, "stacked_convs": 1, "kernel_out_channels": 8}
    head = SOLOv2Head(2, num_grids=[3], segm_strides=[8], mask_nms=MaskMatrixNMS(), **sizes)
    outputs = rng.random((9, 2)), rng.normal(size=(1, 8, 8, 8)), rng.normal(size=(9, 8))
    return head.get_seg_single(*map(tensor, outputs), [8, 8], tensor([30, 32]), tensor([0.5]))


@pytest.fixture
def old_operators(monkeypatch):
    """The wheel's SOLOv2 indexes into 0-D tensors, and compares floats with int32 strides."""
    cast, gather = paddle.cast, paddle.gather
    monkeypatch.setattr(paddle, "cast", lambda x, dtype: cast(x if x.ndim else x.reshape([1]), dtype))
    monkeypatch.setattr(
        paddle, "gather", lambda x, index: gather(x.astype("float32") if x.dtype == paddle.int32 else x, index)
    )


ALIGNED = ("align_corners=False", "align_corners=True")
RAISED = (">= self.binary_thresh", ">= self.binary_thresh + 0.01")
NEAREST = ('mode="bilinear"', 'mode="nearest"')
HEADS = {
    "Mask R-CNN's threshold": (mask_rcnn, (post_process.MaskPostProcess, "__call__", *RAISED)),
    "Mask R-CNN's paste": (mask_rcnn, (post_process, "paste_mask", *ALIGNED)),
    "a direct paste": (direct_paste, (post_process, "paste_mask", *ALIGNED)),
    "QueryInst's threshold": (queryinst, (post_process.SparsePostProcess, "__call__", *RAISED)),
    "QueryInst's paste": (queryinst, (post_process, "paste_mask", *ALIGNED)),
    "SOLOv2": (solov2, (SOLOv2Head, "get_seg_single", *ALIGNED)),
    "detr-2.7-plain": (None, (detr.Release27, "__call__", *NEAREST)),
    "detr-develop-padded": (None, (detr._Shared, "_mask_postprocess", "+ 1e-6", "+ 9")),
    "ppyoloe-2.8": (None, (ppyoloe.Release28, "post_process", "(masks >", "(masks**1.1 >")),
    "ppyoloe-develop-exported": (None, (ppyoloe, "_resized", *NEAREST)),
}


@pytest.mark.parametrize("paste", ["rle", "chunk", "cap"])
@pytest.mark.parametrize("name", HEADS)
def test_a_mask_head(monkeypatch, capsys, request, name, paste):
    run, edit = HEADS[name]
    if name in CASES:
        CASES[name].install(monkeypatch)
        run = CASES[name].run
    elif run is solov2:
        request.getfixturevalue("old_operators")
    if run is mask_rcnn and paste == "cap":  # as in a model, where `get_pred` has told the input's size
        monkeypatch.setattr("paddle_memsafe.integrations.ppdet.heads.mask_rcnn.warn_once", lambda message: None)
    assert_keeps_its_result(monkeypatch, capsys, lambda: [np.asarray(x.numpy()) for x in run()], edit, paste=paste)


def model_output(dtype):
    """Compact masks under the guard, and dense ones without it."""
    masks = RleMasks(paste_masks_rle(np.random.default_rng(0).random((3, 7, 7)), [[5, 5, 70, 50]] * 3, (60, 80)), dtype)
    return masks if hasattr(json_results.get_seg_res, "__wrapped__") else np.asarray(masks)


def encode():
    rows = np.float32([[0, score, 5, 5, 70, 50] for score in (0.9, 0.5, 0.01)])
    return json_results.get_seg_res(model_output(np.int32), rows, [3], [[1]], {0: 1})


def encode_solov2():
    results = {"segm": model_output(np.uint8), "cate_label": np.zeros(3), "cate_score": np.ones(3)}
    return json_results.get_solov2_segm_res(results, [[1]], {0: 1})


ENCODERS = {
    "drops low scores": (encode, ("get_seg_res", "label == -1", "label == -1 or score < 0.05")),
    "edits in place": (encode, ("get_seg_res", "k = 0", "k = 0; masks[:, :12] = 0")),
    "keeps the last instance": (encode_solov2, ("get_solov2_segm_res", "lengths - 1", "lengths")),
}


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder(monkeypatch, capsys, name):
    run, edit = ENCODERS[name]
    assert_keeps_its_result(monkeypatch, capsys, run, (json_results, *edit))


def truth_masks():
    sample = {"image": np.zeros((40, 60, 3), np.uint8), "im_shape": np.float32([40, 60])}
    sample["gt_poly"] = [[[5.0, 5.0, 40.0, 9.0, 30.0, 35.0]], [[20.0, 2.0, 55.0, 9.0, 30.0, 30.0]]]
    transforms = [{"Poly2Mask": {}}, {"Pad": {"size": [64, 64], "pad_mode": 1}}]
    reader = TrainReader([*transforms, {"Resize": {"target_size": [32, 32], "keep_ratio": False}}])
    for op in reader._sample_transforms.transforms_cls:
        sample = op(sample)
        sample.pop("gt_poly", None)
    return sample["gt_segm"]


@pytest.mark.parametrize(
    "edit",
    [
        (operators.Poly2Mask, "apply", "np.asarray(masks)", "(np.cumsum(masks, axis=0) * masks == 1)"),
        (operators.Pad, "apply", "return sample", "return {**sample, 'gt_segm': np.roll(sample['gt_segm'], 2, 2)}"),
    ],
    ids=["Poly2Mask removes overlaps", "Pad shifts the masks"],
)
def test_ground_truth_masks(monkeypatch, capsys, edit):
    assert_keeps_its_result(monkeypatch, capsys, truth_masks, edit)


def border_map():
    from ppocr.data.imaug import MakeBorderMap

    polygons = np.float32([ocr_project.rectangle(8, 8, 110, 70)])
    data = MakeBorderMap()({"image": np.zeros((96, 128, 3)), "polys": polygons, "ignore_tags": [False]})
    return data["threshold_map"], data["threshold_mask"]


@pytest.mark.parametrize(
    "edit",
    [
        ("draw_border_map", "absolute_distance / distance", "(absolute_distance / distance) ** 2"),
        ("draw_border_map", "np.power(self.shrink_ratio, 2)", "self.shrink_ratio"),
        ("draw_border_map", "np.int32)], 1.0)", "np.int32)], 0.5)"),
        ("draw_border_map", "subject = [", "distance = min(distance, 12); subject = ["),
        ("draw_border_map", "subject = [", "distance *= np.random.uniform(0.8, 1.2); subject = ["),
        ("_distance", "cosin < 0] =", "cosin < 0] = 2 *"),
    ],
    ids=["falloff", "reach", "mask", "a limit", "jitter", "distance"],
)
def test_paddleocrs_border_map(monkeypatch, capsys, edit):
    from ppocr.data.imaug import MakeBorderMap

    assert_keeps_its_result(monkeypatch, capsys, border_map, (MakeBorderMap, *edit))


def test_copy_paste_that_shrinks_text_to_fit(monkeypatch, capsys):
    from ppocr.data.imaug import CopyPaste

    def sample(width):
        polygons = np.float32([ocr_project.rectangle(1, 1, width, 9)])
        image = np.random.default_rng(width).integers(0, 255, (100, 120, 3), np.uint8)
        return {"image": image, "polys": polygons, "texts": ["a"], "ignore_tags": np.zeros(1, bool)}

    def run():
        data = CopyPaste()({**sample(4), "ext_data": [sample(400)]})
        return data["image"], data["polys"]

    shrunk = "box_img = cv2.resize(box_img, (20, 5)); box_img_pil = Image.fromarray(box_img)"
    assert_keeps_its_result(
        monkeypatch, capsys, run, (CopyPaste, "paste_img", "box_img_pil = Image.fromarray(box_img)", shrunk)
    )


@pytest.mark.parametrize("is_forked", [False, True])
def test_the_export_of_small_masks(monkeypatch, capsys, tmp_path, is_forked):
    """The wheel cannot export Mask R-CNN, so this runs the head and writes the config where an export would."""

    def export(self):
        export_utils._dump_infer_config(None, tmp_path / "infer_cfg.yml", None, self.model)
        return mask_rcnn()[0].shape

    def dump(config, path, image_shape, model):
        path.write_text("mask: true")

    monkeypatch.setattr(Trainer, "export", export)
    monkeypatch.setattr(export_utils, "_dump_infer_config", dump)
    if is_forked:
        fork(monkeypatch, post_process.MaskPostProcess, "__call__", *RAISED)
    paddle_memsafe.enable(export="small-masks", paste="off")
    model = types.SimpleNamespace(mask_post_process=post_process.MaskPostProcess())
    assert list(Trainer.export(types.SimpleNamespace(model=model))) == ([3, 60, 80] if is_forked else [3, 7, 7])
    assert yaml.safe_load((tmp_path / "infer_cfg.yml").read_text()) == {"mask": is_forked}
    assert capsys.readouterr().err.count("warning: unprotected") == is_forked
