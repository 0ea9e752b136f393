"""A training config of PaddleX. It names only a model and a folder, whose layout depends on the model's task."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from ....errors import MemSafeError
from ....scan.config import Config
from ....scan.labels import LabelFormat, PolygonUse, Source
from ....scan.resize import ResizeRule
from ....scan.spec import Fix, ScanSpec, Split
from ....shell import own_shell
from ....terms import Phase
from ...paddleseg.costs import segmenter
from ...paddleseg.frontend import datasets as paddleseg
from ...paddleseg.frontend.evaluation import Evaluation
from ...paddleseg.frontend.labels import pair_list
from ...ppdet.costs import MASK_HEADS
from ...ppdet.frontend import datasets as ppdet
from ...ppocr.frontend import datasets as ppocr
from ...ppocr.frontend.transforms import TRANSFORMS
from .detectors import price_detector

__all__ = ["describe_training"]

_FILE_NAMES = {"train": "train", "eval": "val"}
_MASK_HEADS = {  # by a part of the model's name
    "MaskRCNN": "MaskPostProcess",
    "Mask-RT-DETR": "DETRPostProcess",
    "SOLOv2": "SOLOv2Head",
    "PP-YOLOE_seg": "PPYOLOEInsHead",
}
_SEGMENTERS = {  # by the start of the model's name: its type and its backbone in PaddleSeg
    "Deeplabv3_Plus": ("DeepLabV3P", "ResNet50_vd"),
    "Deeplabv3": ("DeepLabV3", "ResNet50_vd"),
    "OCRNet_HRNet-W18": ("OCRNet", "HRNet_W18"),
    "OCRNet_HRNet-W48": ("OCRNet", "HRNet_W48"),
    "PP-LiteSeg": ("PPLiteSeg", "STDC2"),
    "SegFormer-B0": ("SegFormer", "MixVisionTransformer_B0"),
    "SegFormer": ("SegFormer", "MixVisionTransformer_B2"),
    "SeaFormer": ("SeaFormerSeg", "SeaFormer"),
    "MaskFormer": ("MaskFormer", "SwinTransformer"),
}
_USUAL_CLASSES = 19  # of Cityscapes, on which its segmentation models were trained


def describe_training(config: Config, spec: ScanSpec, splits: Sequence[str]) -> None:
    spec.model = config.get("Global.model", str)
    spec.use_gpu = config.get("Global.device", str, "gpu").startswith("gpu")
    if not spec.command.is_pasted and config.get("Global.mode") not in ("train", "evaluate"):
        options = [word for word in spec.command.options if not word.startswith("Global.mode=")]
        spec.command = replace(spec.command, options=[*options, "Global.mode=train"])
    root = str(config.get("Global.dataset_dir", (str, int), ""))
    if not root:
        raise MemSafeError(f"{config.path} has no Global.dataset_dir")
    make_split = _task_of(config, spec.model, root)
    for name in splits:
        split = make_split(config, spec, name, root)
        split.trains, split.has_fixed_label_names = name == Phase.TRAIN, True
        spec.splits.append(split)
    if own := config.get("Train.basic_config_path") or config.get("Evaluate.basic_config_path"):
        spec.not_examined.append(f"{own} (the model is taken to be as PaddleX ships it)")


def _task_of(config: Config, model: str, root: str) -> Callable[[Config, ScanSpec, str, str], Split]:
    if re.fullmatch(r"PP-OCRv\d+_\w+_det", model):
        return _text_detection
    if re.search(r"(PP-OCRv\d|SVTR).*_rec", model):
        return _text_recognition
    if model.startswith("SLANe"):
        return _tables
    if model.startswith(tuple(_SEGMENTERS)):
        return _segmentation
    has_coco = any(os.path.exists(_coco_path(root, name)) for name in _FILE_NAMES)
    if has_coco or any(part in model for part in _MASK_HEADS):
        return _objects
    line = own_shell().line(["paddle-memsafe", "scan", "--images", root])
    raise MemSafeError(
        f"{config.path}: {model} is not a PaddleX model for text, tables or segmentation, and there is no "
        f"{_coco_path(root, Phase.EVAL)}, as a detector would have. Its image files can be checked with: {line}"
    )


def _list_path(root: str, name: str) -> str:
    return os.path.join(root, f"{_FILE_NAMES[name]}.txt")


def _coco_path(root: str, name: str) -> str:
    return os.path.join(root, "annotations", f"instance_{_FILE_NAMES[name]}.json")


def _ocr_split(kind: LabelFormat, name: str, root: str) -> Split:
    return Split(name, [Source(kind, root, _list_path(root, name))], ppocr.QUIRK_EFFECTS)


def _text_detection(config: Config, spec: ScanSpec, name: str, root: str) -> Split:
    spec.guard_keys = ("oversize", "targets")
    split = _ocr_split(LabelFormat.OCR_DETECTION, name, root)
    split.draws_border_maps = name == Phase.TRAIN
    if name == Phase.EVAL:
        options = {"resize_long": 736} if "_seal_" in spec.model else {"max_side_limit": 4000}
        split.resize = ResizeRule([("DetResizeForTest", options)], TRANSFORMS, config.path)
        split.network = price_detector(spec.model, spec)
    return split


def _text_recognition(config: Config, spec: ScanSpec, name: str, root: str) -> Split:
    return _ocr_split(LabelFormat.OCR_RECOGNITION, name, root)


def _tables(config: Config, spec: ScanSpec, name: str, root: str) -> Split:
    return _ocr_split(LabelFormat.PUBTAB, name, root)


def _objects(config: Config, spec: ScanSpec, name: str, root: str) -> Split:
    spec.guard_keys = ("paste", "targets")
    head = next((MASK_HEADS[head] for part, head in _MASK_HEADS.items() if part in spec.model), None)
    source = Source(LabelFormat.COCO, os.path.join(root, "images"), _coco_path(root, name))
    source.polygons = PolygonUse.REQUIRED if head else PolygonUse.IGNORED
    split = Split(name, [source], ppdet.QUIRK_EFFECTS)
    if head and name == Phase.EVAL:
        split.mask_head = head
        spec.not_examined.append("the network's own memory in evaluation")
    return split


def _segmentation(config: Config, spec: ScanSpec, name: str, root: str) -> Split:
    spec.guard_keys = ("oversize",)
    spec.not_examined.append("the class numbers in the label images")
    split = Split(name, [pair_list(root, _list_path(root, name), " ")], paddleseg.QUIRK_EFFECTS)
    if name == Phase.EVAL:
        costs = segmenter(*next(parts for start, parts in _SEGMENTERS.items() if spec.model.startswith(start)))
        classes = max(1, config.get("Train.num_classes", int, _USUAL_CLASSES))
        evaluation = Evaluation(spec, costs, classes, _windows_fix)
        evaluation.unknown_transforms = ["the model's own config, which is inside PaddleX,"]
        split.resize, split.judge_step = ResizeRule([], TRANSFORMS, config.path), evaluation.judge
        spec.not_examined.append("the model's own transforms (images are taken to be evaluated whole)")
    return split


def _windows_fix(side: int) -> Fix:
    stride = side * 3 // 4
    return Fix(
        "Copy the config.yaml that PaddleX writes into its output folder, and give the copy as Train.basic_config_path. "
        f"Add to it: test_config: {{is_slide: true, crop_size: [{side}, {side}], stride: [{stride}, {stride}]}}"
    )
