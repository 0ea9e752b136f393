"""A wrapper that meets code that works differently inside, or that fails, gives stock's result and one warning.

Each fork below keeps the signature and the names by which a patch recognises its target.
"""

import threading

import numpy as np
import paddle
import pytest
from paddle.nn import functional
from ppdet.modeling import post_process
from ppdet.modeling.heads.solov2_head import SOLOv2Head

import paddle_memsafe
from paddle_memsafe import RleMasks
from paddle_memsafe.integrations.ppdet import pasting
from tests.support import det_stand_in_detr as detr
from tests.support import det_stand_in_ppyoloe as ppyoloe
from tests.support.det_inprocess import assert_same_results, evaluate
from tests.support.det_project import write_config
from tests.support.det_stand_ins import CASES, assert_same_output, tensor
from tests.support.reports import as_json, codes

pytestmark = pytest.mark.trainer

# The forks' own globals, which a wrapper replaces.
paste_mask = post_process.paste_mask
process_mask_upsample = ppyoloe.process_mask_upsample
# Unpatched, since patches are removed after each test.
STOCK_DETR = detr.Develop.__call__
STOCK_PPYOLOE = ppyoloe.Develop.post_process


def assert_falls_back(capsys, run):
    stock = run()
    paddle_memsafe.enable()
    for _ in range(2):
        assert_same_output(run(), stock)
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "Unprotected" in line]
    assert "could not give a checked result" in warning


class PpyoloeThatDelegates(ppyoloe.Release28):
    """Makes its masks in another method, where the wrapper's stand-in is not seen. It also changes an input."""

    def post_process(self, head_outs, im_shape, scale_factor, infer_shape=(640, 640), rescale=True):
        assert process_mask_upsample and self.mask_thr_binary and not self.exclude_post_process
        head_outs[1].scale_(0.5)
        return STOCK_PPYOLOE(self, head_outs, im_shape, scale_factor, infer_shape, rescale)


class PpyoloeThatReorders(ppyoloe.Release28):
    def post_process(self, head_outs, im_shape, scale_factor, infer_shape=(640, 640), rescale=True):
        assert not self.exclude_post_process
        rows, count, kept = self.detect(head_outs)
        coefficients = paddle.gather(head_outs[2][0].T, kept.flatten())
        masks = process_mask_upsample(head_outs[3][0], coefficients, rows[:, 2:], infer_shape)
        rows[:, 2:] /= scale_factor.flip(1).tile([1, 2])
        return rows.flip(0), count, masks.flip(0) > self.mask_thr_binary, kept


class DetrThatRounds(detr.Develop):
    """Returns boxes in whole pixels, from which a query's index cannot be read."""

    def __call__(self, head_out, im_shape, scale_factor, pad_shape):
        assert (self.with_mask, self.bbox_decode_type, functional.interpolate, self._mask_postprocess)[1]
        rows, count, masks = STOCK_DETR(self, head_out, im_shape, scale_factor, pad_shape)
        rows[:, 2:] = rows[:, 2:].round()
        return rows, count, masks


class DetrThatPrefersLargeBoxes(detr.Develop):
    def __call__(self, head_out, im_shape, scale_factor, pad_shape):
        assert (self.with_mask, self.bbox_decode_type, functional.interpolate, self._mask_postprocess)[1]
        boxes, logits, masks = head_out
        return STOCK_DETR(self, (boxes, logits + 5 * boxes[:, :, 2:3], masks), im_shape, scale_factor, pad_shape)


@pytest.mark.parametrize("fork", [PpyoloeThatDelegates, PpyoloeThatReorders, DetrThatRounds, DetrThatPrefersLargeBoxes])
def test_a_fork_of_detr_or_ppyoloe(monkeypatch, capsys, fork):
    case = CASES["detr-develop-plain" if issubclass(fork, detr.Develop) else "ppyoloe-2.8"]
    case.install(monkeypatch, fork)
    assert_falls_back(capsys, lambda: case.run(fork))


def run_queryinst():
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 30, (1, 6, 2))
    return post_process.SparsePostProcess(num_proposals=6, num_classes=2)(
        tensor(rng.normal(0, 1, (1, 6, 2))),
        tensor(np.concatenate([corners, corners + 20], axis=2)),
        tensor([[1, 1, 1, 1]]),
        paddle.to_tensor([[60, 80]], "int32"),
        tensor(rng.normal(0, 1, (6, 2, 7, 7))),
    )


def test_a_fork_of_queryinst(monkeypatch, capsys):
    stock = post_process.SparsePostProcess.__call__

    def delegating(self, scores, bboxes, scale_factor, ori_shape, masks=None):
        assert paste_mask and self.binary_thresh and not self.assign_on_cpu
        return stock(self, scores, bboxes.scale_(0.9), scale_factor, ori_shape, masks)

    monkeypatch.setattr(post_process.SparsePostProcess, "__call__", delegating)
    assert_falls_back(capsys, run_queryinst)


def solov2_fork(keep):
    """A `get_seg_single` that returns only the first `keep` of the instances that NMS leaves."""

    def get_seg_single(self, cate_preds, seg_preds, kernel_preds, featmap_size, im_shape, scale_factor):
        masks = functional.sigmoid(functional.conv2d(seg_preds, kernel_preds[:5].unsqueeze([2, 3])))[0]
        masks, scores, labels = self.mask_nms(masks, cate_preds[:5].max(axis=1), cate_preds[:5].argmax(axis=1))
        height, width = im_shape.astype("int32").tolist()
        masks = functional.interpolate(masks.unsqueeze(0), scale_factor=4, mode="bilinear")[0, :, :height, :width]
        size = (im_shape / scale_factor + 0.5).astype("int32").tolist()
        masks = functional.interpolate(masks[:keep].unsqueeze(0), size, mode="bilinear")[0]
        return (masks > self.mask_threshold).astype("uint8"), labels[:keep], scores[:keep]

    return get_seg_single


def solov2_head(mask_nms=lambda *inputs: inputs):
    return SOLOv2Head(in_channels=32, seg_feat_channels=32, stacked_convs=1, mask_nms=mask_nms)


def run_solov2(head):
    rng = np.random.default_rng(0)
    outputs = rng.random((9, 2)), rng.normal(size=(1, 4, 8, 8)), rng.normal(size=(9, 4))
    masks, labels, scores = head.get_seg_single(*map(tensor, outputs), [8, 8], tensor([32, 32]), tensor([1]))
    return scores, labels, masks


def test_a_fork_of_solov2(monkeypatch, capsys):
    monkeypatch.setattr(SOLOv2Head, "get_seg_single", solov2_fork(keep=3))
    assert_falls_back(capsys, lambda: run_solov2(solov2_head()))


def test_two_threads_share_a_solov2_head(monkeypatch):
    both_inside, results = threading.Barrier(2, timeout=10), []

    def mask_nms(*inputs):
        assert head.mask_nms is mask_nms
        both_inside.wait()
        return inputs

    monkeypatch.setattr(SOLOv2Head, "get_seg_single", solov2_fork(keep=5))
    head, stock = solov2_head(mask_nms), run_solov2(solov2_head())
    paddle_memsafe.enable()
    run_solov2(solov2_head())  # the comparison with stock, which would pass the barrier more often
    threads = [threading.Thread(target=lambda: results.append(run_solov2(head))) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [type(masks) for _, _, masks in results] == [RleMasks, RleMasks]
    for result in results:
        assert_same_output(result, stock)


def run_mask_rcnn():
    boxes, counts = tensor([[0, 1, 5, 5, 40, 30]] * 3), paddle.to_tensor([3])
    masks = tensor(np.random.default_rng(0).random((3, 7, 7)))
    return boxes, counts, post_process.MaskPostProcess()(masks, boxes, counts, tensor([[60, 80]]))


PASTE = pasting.paste_masks_rle
FAULTY_PASTES = {
    "raises": lambda *args: 1 / 0,
    "loses a mask": lambda *args: PASTE(*args)[1:],
    "wrong size": lambda masks, boxes, size, threshold: PASTE(masks, boxes, (size[0] - 1, size[1]), threshold),
}


@pytest.mark.parametrize("fault", FAULTY_PASTES)
@pytest.mark.parametrize("head", ["mask_rcnn", "queryinst", "solov2", "detr-develop-padded", "ppyoloe-develop"])
def test_a_fault_in_the_toolkits_own_paste(monkeypatch, capsys, head, fault):
    runs = {"mask_rcnn": run_mask_rcnn, "queryinst": run_queryinst, "solov2": lambda: run_solov2(solov2_head())}
    monkeypatch.setattr(SOLOv2Head, "get_seg_single", solov2_fork(keep=5))
    if head in CASES:
        CASES[head].install(monkeypatch)
    monkeypatch.setattr(pasting, "paste_masks_rle", FAULTY_PASTES[fault])
    assert_falls_back(capsys, runs.get(head) or CASES[head].run)


def test_a_fallback_in_an_evaluation_is_recorded_once(project, tmp_path, monkeypatch):
    stock = evaluate(write_config(project, tmp_path))
    monkeypatch.setattr(pasting, "paste_masks_rle", FAULTY_PASTES["loses a mask"])
    paddle_memsafe.enable()
    assert_same_results(evaluate(tmp_path), stock)
    assert codes(as_json("report", tmp_path / "memsafe")) == ["unprotected"]
