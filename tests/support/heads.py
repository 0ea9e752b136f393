"""Small, real, untrained models for each mask head.

`heads.py NAME HEIGHT WIDTH stock|rle|chunk ...` evaluates one on a generated image in each mode, in the current
folder. PADDLEDETECTION_PATH, if set, is a checkout to use instead of the wheel.
"""

# ruff: noqa: E402
import importlib
import json
import os
import sys
import time
from pathlib import Path

if os.environ.get("PADDLEDETECTION_PATH"):
    sys.path.insert(0, os.environ["PADDLEDETECTION_PATH"])

importlib.import_module("pyclipper")  # Paddle 2.6 crashes if this loads after it

import det_compat  # noqa: F401
import numpy as np
import paddle
from ppdet.core.workspace import create, merge_config
from ppdet.metrics import coco_utils

import paddle_memsafe
from paddle_memsafe.probes.process import peak_rss

BACKBONE = {"depth": 18, "norm_type": "bn", "freeze_at": -1, "return_idx": [0, 1, 2, 3], "num_stages": 4}
DETR = {
    "architecture": "DETR",
    "with_mask": True,
    "use_focal_loss": True,
    "DETR": {
        "backbone": "ResNet",
        "transformer": "MaskDINO",
        "detr_head": "MaskDINOHead",
        "post_process": "DETRPostProcess",
    },
    "MaskDINO": {"num_queries": 120, "num_encoder_layers": 1, "num_decoder_layers": 1},
    "MaskDINOHead": {"loss": {"name": "MaskDINOLoss", "matcher": {"name": "HungarianMatcher"}}},
    "DETRPostProcess": {"num_top_queries": 100, "use_avg_mask_score": True, "bbox_decode_type": "pad"},
}
MODELS = {
    "cascade": {
        "architecture": "CascadeRCNN",
        "CascadeRCNN": {
            "backbone": "ResNet",
            "neck": "FPN",
            "rpn_head": "RPNHead",
            "bbox_head": "CascadeHead",
            "mask_head": "MaskHead",
            "bbox_post_process": "BBoxPostProcess",
            "mask_post_process": "MaskPostProcess",
        },
        "RPNHead": {
            "anchor_generator": {"anchor_sizes": [[8], [16], [32], [48], [64]], "strides": [4, 8, 16, 32, 64]},
            "test_proposal": {"pre_nms_top_n": 100, "post_nms_top_n": 100},
        },
        "CascadeHead": {
            "head": "CascadeTwoFCHead",
            "roi_extractor": {"resolution": 7},
            "bbox_assigner": "BBoxAssigner",
        },
        "CascadeTwoFCHead": {"out_channel": 32},
        "BBoxPostProcess": {"decode": "RCNNBox", "nms": {"name": "MultiClassNMS", "nms_threshold": 0.9}},
        "MaskHead": {"head": "MaskFeat", "roi_extractor": {"resolution": 14}},
        "MaskFeat": {"num_convs": 1, "out_channel": 16},
    },
    "queryinst": {
        "architecture": "QueryInst",
        "proposal_embedding_dim": 32,
        "QueryInst": {"backbone": "ResNet", "neck": "FPN", "rpn_head": "EmbeddingRPNHead", "roi_head": "SparseRoIHead"},
        "FPN": {"extra_stage": 0},
        "EmbeddingRPNHead": {"num_proposals": 100},
        "SparseRoIHead": {
            "num_stages": 1,
            "bbox_roi_extractor": {"resolution": 7},
            "mask_roi_extractor": {"resolution": 14},
        },
        "DIIHead": {"feedforward_channels": 32},
        "DynamicMaskHead": {"num_convs": 1, "conv_channels": 32},
        "SparsePostProcess": {"num_proposals": 100},
    },
    "solov2": {
        "architecture": "SOLOv2",
        "SOLOv2": {"backbone": "ResNet", "neck": "FPN", "solov2_head": "SOLOv2Head", "mask_head": "SOLOv2MaskHead"},
        "SOLOv2Head": {
            "in_channels": 32,
            "seg_feat_channels": 32,
            "stacked_convs": 1,
            "num_grids": [10, 8, 6, 4, 2],
            "kernel_out_channels": 32,
            "score_threshold": 0.0,
            "mask_nms": "MaskMatrixNMS",
        },
        "SOLOv2MaskHead": {"in_channels": 32, "mid_channels": 32, "out_channels": 32},
        "MaskMatrixNMS": {"update_threshold": 0.0, "post_nms_top_n": 100},
    },
    "mask-dino": DETR,
    "mask-rtdetr": {
        **DETR,
        "DETR": {**DETR["DETR"], "neck": "MaskHybridEncoder", "transformer": "MaskRTDETR"},
        "MaskHybridEncoder": {
            "use_encoder_idx": [3],
            "expansion": 0.125,
            "encoder_layer": {"name": "TransformerLayer", "d_model": 256, "nhead": 4, "dim_feedforward": 32},
        },
        "MaskRTDETR": {"num_queries": 120, "dim_feedforward": 32, "num_decoder_layers": 1},
        "DETRPostProcess": {"num_top_queries": 100, "use_avg_mask_score": True},
    },
    "ppyoloe": {
        "architecture": "PPYOLOE",
        "with_mask": True,
        "ResNet": {"return_idx": [1, 2, 3]},
        "PPYOLOE": {
            "backbone": "ResNet",
            "neck": "CustomCSPPAN",
            "yolo_head": "PPYOLOEInsHead",
            "with_mask": True,
            "post_process": None,
        },
        "CustomCSPPAN": {"out_channels": [64, 32, 32], "block_num": 1, "act": "swish"},
        "PPYOLOEInsHead": {
            "nms": {"name": "MultiClassNMS", "score_threshold": 0.0, "return_index": True, "nms_threshold": 0.9},
        },
    },
}
MODELS["ppyoloe-exported"] = MODELS["ppyoloe"]


def build(name):
    merge_config({"num_classes": 3, "ResNet": BACKBONE, "FPN": {"out_channel": 32}})
    merge_config(MODELS[name])
    if name == "solov2" and not os.environ.get("PADDLEDETECTION_PATH"):
        # The wheel's code indexes into 0-D tensors, and compares floats with int32 strides.
        cast, gather = paddle.cast, paddle.gather
        paddle.gather = lambda x, index: gather(x.astype("float32") if x.dtype == paddle.int32 else x, index)
        paddle.cast = lambda x, dtype: cast(x if x.ndim else x.reshape([1]), dtype)
    paddle.seed(0)
    np.random.seed(0)
    model = create(MODELS[name]["architecture"])
    model.eval()
    if name == "ppyoloe-exported":  # what `Trainer.export` leaves behind on the live model
        for layer in model.sublayers(include_self=True):
            layer.export_mode = True
    for key, value in model.state_dict().items():  # some layers start at or near zero, which would give blank masks
        if value.ndim > 1 and key.endswith("weight") and float(value.std()) < 0.02:
            value.set_value(paddle.randn(value.shape) * 0.05)
        elif key.endswith("bias") and not value.numpy().any():
            value.set_value(paddle.randn(value.shape) * 0.1)
    return model


def batch(size, input_size=(120, 180), padded=(128, 192)):
    scale = np.float32(input_size) / np.float32(size)
    image = paddle.nn.functional.interpolate(paddle.randn([1, 3, 6, 9]), padded, mode="bilinear")
    values = {"im_shape": input_size, "scale_factor": scale, "img_whwh": input_size[::-1] * 2}
    values["scale_factor_whwh"] = np.tile(scale[::-1], 2)
    data = {key: paddle.to_tensor(np.float32([value])) for key, value in values.items()}
    return {**data, "image": image, "ori_shape": paddle.to_tensor([size], "int32")}


def results_of(model, data):
    with paddle.no_grad():
        outputs = model(dict(data))
    outputs = {key: value.numpy() if isinstance(value, paddle.Tensor) else value for key, value in outputs.items()}
    kind = "segm" if "segm" in outputs else "mask"
    results = coco_utils.get_infer_results({**outputs, "im_id": np.array([[1]])}, {0: 1, 1: 2, 2: 3})[kind]
    return {"results": results, "shape": list(outputs[kind].shape), "dtype": str(outputs[kind].dtype)}


def main(name, height, width, *modes):
    model, size = build(name), (int(height), int(width))
    data = batch(size, *([(800, 1200), (800, 1216)] if os.environ.get("FULL_INPUT") else []))
    report = {}
    for mode in modes:
        paddle_memsafe.enable(paste="off" if mode.startswith("stock") else mode)
        if name.startswith("ppyoloe"):  # `stock+1e-4` is stock with its threshold moved by that much
            model.yolo_head.mask_thr_binary = 0.5 + float(mode.partition("stock")[2] or 0)
        if os.environ.get("FULL_INPUT"):  # the same input from a tiny original shows what the network alone takes
            tiny = {**batch((16, 24), (800, 1200), (800, 1216)), "image": data["image"]}
            results_of(model, tiny)
        before, start = peak_rss(), time.perf_counter()
        report[mode] = results_of(model, data)
        report[mode].update(seconds=time.perf_counter() - start, added=peak_rss() - before)
        Path("heads.json").write_text(json.dumps(report))
    print("RESULT", json.dumps(str(Path("heads.json").absolute())))


if __name__ == "__main__":
    main(*sys.argv[1:])
