"""The name by which users know a PaddleDetection model. Several families share one `architecture`."""

from __future__ import annotations

from ....scan.config import Config

__all__ = ["model_name"]

_BY_PART = {  # of a model that has several of these parts, the first gives the name
    "PPYOLOERHead": "PP-YOLOE-R",
    "PPYOLOEInsHead": "PP-YOLOE",
    "PPYOLOEHead": "PP-YOLOE",
    "PPYOLOEContrastHead": "PP-YOLOE",
    "FCOSRHead": "FCOSR",
    "PPYOLOPAN": "PP-YOLOv2",
    "PPYOLOTinyFPN": "PP-YOLO tiny",
    "PPYOLOFPN": "PP-YOLO",
    "MaskRTDETR": "Mask RT-DETR",
    "RTDETRTransformer": "RT-DETR",
    "RTDETRTransformerv2": "RT-DETRv2",
    "MaskDINO": "Mask DINO",
    "GroupDINOTransformer": "Group DINO",
    "DINOTransformer": "DINO",
    "DeformableTransformer": "Deformable DETR",
    "QRDeformableTransformer": "Deformable DETR",
}


def model_name(config: Config) -> str:
    architecture = config.get("architecture", str, "unknown architecture")
    block = config.values.get(architecture)
    parts = list(block.values()) if isinstance(block, dict) else []
    names = [part.get("name") if isinstance(part, dict) else part for part in parts]
    if architecture == "CascadeRCNN" and "MaskHead" in names:
        return "Cascade Mask R-CNN"
    return next((name for part, name in _BY_PART.items() if part in names), architecture)
