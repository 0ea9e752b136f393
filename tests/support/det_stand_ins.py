"""Cases for the two mask heads that PaddleDetection's wheel lacks, and a way to put stand-ins in their place.

`python -m tests.support.det_stand_ins`, with a checkout on PYTHONPATH, runs each case that the checkout has on its real
class. It asserts that the stand-in, and then the toolkit's wrapper around the real class, give the same output.
"""

import importlib.util
import json
import sys
import types
import zlib  # noqa: F401  (Paddle 2.6 crashes if these two load after it)
from dataclasses import dataclass, field
from unittest import mock

import pyclipper  # noqa: F401

# isort: split
import numpy as np
import paddle
from ppdet.modeling import post_process
from ppdet.modeling.layers import MultiClassNMS

import paddle_memsafe

from . import det_stand_in_detr as detr
from . import det_stand_in_ppyoloe as ppyoloe

PPYOLOE_MODULE = "ppdet.modeling.heads.ppyoloe_ins_head"
INPUT = (120, 180)
PADDED = (128, 192)
IMAGE = (301, 449)
CLASSES = 3
INSTANCES = 20


def tensor(values):
    return paddle.to_tensor(np.float32(values))


def shapes(size):
    """`im_shape` and `scale_factor` for an original image of `size`."""
    return tensor([INPUT]), tensor([np.float32(INPUT) / np.float32(size)])


def smooth_logits(rng, count):
    coarse = tensor(rng.normal(0, 3, (1, count, 4, 6)))
    return paddle.nn.functional.interpolate(coarse, [side // 4 for side in PADDED], mode="bicubic")


@dataclass
class DetrCase:
    stand_in: type
    options: dict = field(default_factory=dict)

    def install(self, monkeypatch, kind=None):
        """Put the stand-in, or the class `kind`, where the toolkit looks for the real one."""
        monkeypatch.setattr(post_process, "DETRPostProcess", kind or self.stand_in, raising=False)

    def run(self, kind=None, size=IMAGE):
        """Boxes, counts and masks."""
        rng, queries = np.random.default_rng(0), 3 * INSTANCES
        head = (kind or self.stand_in)(
            **{"num_classes": CLASSES, "num_top_queries": INSTANCES, "use_focal_loss": True, "with_mask": True}
            | self.options
        )
        logits = rng.normal(0, 1, (1, queries, CLASSES if head.use_focal_loss else CLASSES + 1))
        head_out = tensor(rng.uniform(0.1, 0.9, (1, queries, 4))), tensor(logits), smooth_logits(rng, queries)
        return head(head_out, *shapes(size), tensor(PADDED))


@dataclass
class PpyoloeCase:
    stand_in: type
    export_mode: bool = False
    score_threshold: float = 0.1
    custom_devices: tuple = ()
    size: tuple = IMAGE

    def install(self, monkeypatch, kind=None):
        """Put the stand-in, or the class `kind`, where the toolkit looks for the real one."""
        module = types.ModuleType(PPYOLOE_MODULE)
        module.PPYOLOEInsHead = kind or self.stand_in
        monkeypatch.setitem(sys.modules, PPYOLOE_MODULE, module)

    def run(self, kind=None, size=None):
        """Boxes, counts and masks."""
        rng, anchors, prototypes = np.random.default_rng(0), 50, 32
        nms = MultiClassNMS(self.score_threshold, keep_top_k=INSTANCES, nms_threshold=0.9, return_index=True)
        head = (kind or self.stand_in)(nms=nms)
        head.export_mode = self.export_mode
        head_outs = (
            tensor(rng.random((1, CLASSES, anchors))),
            tensor(rng.uniform(1, 6, (1, anchors, 4))),
            tensor(rng.normal(0, 0.3, (1, prototypes, anchors))),
            smooth_logits(rng, prototypes),
            tensor(rng.uniform(0, 1, (anchors, 2)) * INPUT[::-1] / 8),
            tensor(np.full((anchors, 1), 8)),
        )
        with mock.patch("paddle.device.get_all_custom_device_type", return_value=self.custom_devices):
            return head.post_process(head_outs, *shapes(size or self.size), infer_shape=list(PADDED))[:3]


DETR_OPTIONS = {
    "plain": {},
    "padded": {"bbox_decode_type": "pad", "use_avg_mask_score": True},
    "softmax": {"use_focal_loss": False, "mask_threshold": 0.3},
    "dual": {"dual_queries": True, "dual_groups": 1},
}
LOSES_A_ROW = (210, 449)  # in float32, 120 / (120 / 210) is just under 210
CASES = {
    **{f"detr-2.7-{name}": DetrCase(detr.Release27, options) for name, options in DETR_OPTIONS.items()},
    **{f"detr-develop-{name}": DetrCase(detr.Develop, options) for name, options in DETR_OPTIONS.items()},
    "detr-develop-stride": DetrCase(detr.Develop, {"bbox_decode_type": "pad", "mask_stride": 8}),
    "ppyoloe-2.8": PpyoloeCase(ppyoloe.Release28),
    "ppyoloe-2.8-exported": PpyoloeCase(ppyoloe.Release28, export_mode=True),
    "ppyoloe-develop": PpyoloeCase(ppyoloe.Develop),
    "ppyoloe-develop-empty": PpyoloeCase(ppyoloe.Develop, score_threshold=1.0),
    "ppyoloe-develop-truncated": PpyoloeCase(ppyoloe.Develop, size=LOSES_A_ROW),
    "ppyoloe-develop-npu": PpyoloeCase(ppyoloe.Develop, size=LOSES_A_ROW, custom_devices=("npu",)),
    "ppyoloe-develop-exported": PpyoloeCase(ppyoloe.Develop, export_mode=True),
}


def assert_same_output(found, expected, ties=3):
    """The same boxes, counts, shape and dtype, and the same masks but for a few pixels that tie with the threshold."""
    (boxes, counts, masks), (expected_boxes, expected_counts, expected_masks) = (
        [np.asarray(part.numpy()) for part in output] for output in (found, expected)
    )
    np.testing.assert_allclose(boxes, expected_boxes, rtol=1e-5, atol=1e-4)
    np.testing.assert_array_equal(counts, expected_counts)
    assert (masks.shape, masks.dtype) == (expected_masks.shape, expected_masks.dtype)
    assert (masks != expected_masks).sum(axis=(1, 2)).max() <= ties


def real_classes():
    """The imported checkout's classes, by the stand-in for each."""
    real = post_process.DETRPostProcess
    classes = {detr.Develop if hasattr(real(), "mask_stride") else detr.Release27: real}
    if importlib.util.find_spec(PPYOLOE_MODULE):
        real = importlib.import_module(PPYOLOE_MODULE).PPYOLOEInsHead
        classes[ppyoloe.Develop if hasattr(real, "export_post_process") else ppyoloe.Release28] = real
    return classes


def compare_with_checkout():
    classes = real_classes()
    cases = {name: case for name, case in CASES.items() if case.stand_in in classes}
    for case in cases.values():
        stock = case.run(classes[case.stand_in])
        assert_same_output(case.run(), stock, ties=0)
        paddle_memsafe.enable()
        protected = case.run(classes[case.stand_in])
        paddle_memsafe.disable()
        assert isinstance(protected[2], paddle_memsafe.RleMasks)
        assert_same_output(protected, stock)
    print("RESULT", json.dumps(list(cases)))


if __name__ == "__main__":
    compare_with_checkout()
