"""Small projects for `dry-run`, of the kinds of model that differ from a plain detector."""

import json

import numpy as np
import yaml

from . import ocr_project
from .shapes import write_shapes

_COMMON = """
use_gpu: false
log_iter: 50
save_dir: out
snapshot_epoch: 100
epoch: 1
worker_num: 0
weights: ''
LearningRate: {base_lr: 0.01, schedulers: [!PiecewiseDecay {gamma: 0.1, milestones: [2]}, !LinearWarmup {steps: 2}]}
OptimizerBuilder: {regularizer: false, optimizer: {type: Momentum, momentum: 0.9}}
TestReader: {sample_transforms: []}
"""
_YOLOX = """
metric: COCO
num_classes: 3
architecture: YOLOX
depth_mult: 0.33
width_mult: 0.125
YOLOX: {backbone: CSPDarkNet, neck: YOLOCSPPAN, head: YOLOXHead, input_size: [64, 96], size_range: [2, 6]}
CSPDarkNet: {arch: X, return_idx: [2, 3, 4]}
YOLOXHead: {assigner: {name: SimOTAAssigner, candidate_topk: 10, use_vfl: false}, nms: {name: MultiClassNMS}}
TrainDataset: {name: COCODataSet, dataset_dir: data, image_dir: img, anno_path: ann.json, data_fields: [image, gt_bbox, gt_class]}
TrainReader: {sample_transforms: [Decode: {}, NormalizeImage: {}, Permute: {}], batch_size: 2, collate_batch: false}
"""
_KEYPOINTS = """
metric: KeyPointTopDownCOCOEval
num_classes: 1
num_joints: 17
architecture: TopDownHRNet
TopDownHRNet: {backbone: ResNet, post_process: HRNetPostProcess, flip_perm: [[1, 2]], num_joints: 17, width: 64, loss: KeyPointMSELoss}
ResNet: {depth: 18, norm_type: bn, freeze_at: -1, return_idx: [0], num_stages: 1}
TrainDataset: !KeypointTopDownCocoDataset &people
  {dataset_dir: data, image_dir: img, anno_path: ann.json, num_joints: 17, trainsize: &size [96, 128], use_gt_bbox: true}
EvalDataset: *people
TrainReader:
  sample_transforms: [TopDownAffine: {trainsize: *size}, ToHeatmapsTopDown: {hmsize: [24, 32], sigma: 1}]
  batch_transforms: &last [NormalizeImage: {}, Permute: {}]
  batch_size: 2
EvalReader: {sample_transforms: [TopDownAffine: {trainsize: *size}], batch_transforms: *last, batch_size: 2}
"""

# Prints the size at which each batch reaches the backbone, and a sum of its weights.
_YOLOX_TOOL = """
import det_tool
from ppdet.modeling.backbones import CSPDarkNet

def forward(self, inputs, stock=CSPDarkNet.forward):
    print("BACKBONE", *inputs["image"].shape[2:], "WEIGHTS", float(self.parameters()[0].abs().sum()), flush=True)
    return stock(self, inputs)

CSPDarkNet.forward = forward
det_tool.main()
"""
_OCR_TOOL = """
import os, signal, ocr_parts, ocr_tool

class Model(ocr_parts.InkDetector):
    def forward(self, x, data=None):
        {statement}
        return super().forward(x)

ocr_parts.Model = Model
ocr_tool.main()
"""


def write_yolox(folder):
    write_shapes(folder / "data", [(64, 96)] * 4)
    (folder / "job.yml").write_text(_COMMON + _YOLOX)
    (folder / "tool.py").write_text(_YOLOX_TOOL)


def write_keypoints(folder):
    labels, rng = write_shapes(folder / "data", [(128, 192)] * 3) / "ann.json", np.random.default_rng(0)
    data = json.loads(labels.read_text())
    for person in data["annotations"]:
        points = np.array(person["bbox"][:2]) + rng.random((17, 2)) * person["bbox"][2:]
        person.update(category_id=1, num_keypoints=17, keypoints=np.c_[points, np.full(17, 2)].ravel().tolist())
    labels.write_text(json.dumps({**data, "categories": [{"id": 1, "name": "person"}]}))
    (folder / "job.yml").write_text(_COMMON + _KEYPOINTS)


def write_ocr(folder, statement, **architecture):
    """A PaddleOCR model whose `forward` begins with `statement`. It is evaluated in batches of four."""
    ocr_project.write_config(folder, val=[(256, 256)] * 4, resize={"image_shape": [256, 256]}, net={"name": "Model"})
    config = yaml.safe_load((folder / "job.yml").read_text())
    config["Architecture"].update(architecture)
    config["Eval"]["loader"]["batch_size_per_card"] = 4
    (folder / "job.yml").write_text(yaml.safe_dump(config))
    (folder / "tool.py").write_text(_OCR_TOOL.format(statement=statement))
