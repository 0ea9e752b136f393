"""The memory arithmetic: what each known site allocates, and where each figure comes from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

__all__ = [
    "DENSE_TRUTH",
    "MASK_HEADS",
    "SERVER_DETECTOR",
    "UNKNOWN_DETECTION",
    "MaskHead",
    "Network",
    "border_map_bytes",
    "is_blown_up",
    "paste_bytes",
    "rle_bytes",
    "text_detector",
]


@dataclass(frozen=True)
class MaskHead:
    """A place where stock PaddleDetection holds instances x original pixels."""

    name: str
    frames: tuple[str, ...]
    """What shows in a traceback that passes through it."""
    cpu: int
    """Peak bytes per instance and original pixel, measured."""
    gpu: int
    """The same on a GPU, derived from the source."""
    output: int
    """Bytes per instance and pixel of the dense result."""


MASK_HEADS = {
    head.name: head
    for head in (
        MaskHead("SparsePostProcess", ("queryinst.py",), 80, 20, 1),
        MaskHead("MaskPostProcess", ("paste_mask", "mask_post_process"), 80, 24, 4),
        MaskHead("DETRPostProcess", ("_mask_postprocess", "detr.py"), 16, 16, 4),
        MaskHead("SOLOv2Head", ("get_seg_single",), 9, 9, 1),
        MaskHead("PPYOLOEInsHead", ("ppyoloe_ins_head.py",), 9, 9, 4),
    )
}


def paste_bytes(head: MaskHead, device: str, instances: int, pixels: int, batch: int = 1) -> int:
    """Stock's peak for one image of a batch. The whole batch's result is held meanwhile; on a GPU, the last one's too."""
    held = head.output * (batch - 1 + (batch if device == "gpu" else 0))
    return instances * pixels * ((head.gpu if device == "gpu" else head.cpu) + held)


def rle_bytes(instances: int, width: int) -> int:
    """A generous figure for the paste to RLE: working memory, and a few characters per column and instance."""
    return (4 << 20) + 8 * instances * width


@dataclass(frozen=True)
class Network:
    """Peak bytes per input pixel of one evaluation step. docs/scan.md gives the method."""

    name: str
    cpu: int
    """Measured."""
    gpu: int
    """Derived: the tensors alive at once, without the CPU's convolution buffers, plus a quarter for cuDNN's."""
    largest: int
    """The largest single activation, which is what a failed request shows."""
    known: bool = True

    def peak(self, device: str, pixels: int) -> int:
        return pixels * (self.gpu if device == "gpu" else self.cpu)

    def basis(self, device: str) -> str:
        source = "derived" if device == "gpu" else "measured"
        return f"{self.peak(device, 1):,} bytes a pixel, {source} for {self.name}"


SERVER_DETECTOR = Network("PP-OCR's server detectors", 5500, 1600, 256)
UNKNOWN_DETECTION = Network("ResNet-50 with FPN", 930, 460, 64, known=False)
_MOBILE = Network("PP-OCR's mobile detectors", 330, 175, 32)
_TEXT_DETECTORS = {  # by the start of the backbone's name, and the neck
    ("PPHGNet", "LKPAN"): SERVER_DETECTOR,
    ("PPLCNetV3", "RSEFPN"): _MOBILE,
    ("RepSVTR", "RSEFPN"): _MOBILE,
    ("MobileNetV3", "RSEFPN"): _MOBILE,
    ("MobileNetV3", "DBFPN"): _MOBILE,
    ("MobileNetV3", "EASTFPN"): Network("EAST on MobileNetV3", 260, 115, 32),
    ("MobileNetV3", "FPN"): Network("PSE on MobileNetV3", 1010, 235, 96),
    ("ResNet", "LKPAN"): Network("DB on ResNet with LKPAN", 5500, 435, 64),
    ("ResNet", "DBFPN"): Network("DB on ResNet", 920, 620, 64),
    ("ResNet", "FPN"): Network("PSE on ResNet", 2760, 725, 256),
    ("ResNet", "CTFPN"): Network("CT", 1360, 335, 128),
    ("ResNet", "FCEFPN"): Network("FCE", 400, 315, 64),
    ("ResNet", "EASTFPN"): Network("EAST on ResNet", 1160, 405, 64),
    ("ResNet", "SASTFPN"): Network("SAST", 1190, 890, 128),
}


def text_detector(backbone: str, neck: str) -> Network:
    """The figures for a PaddleOCR detector; the heaviest known ones for a detector that is not known."""
    known = (network for (start, own), network in _TEXT_DETECTORS.items() if backbone.startswith(start) and neck == own)
    return next(known, replace(SERVER_DETECTOR, known=False))


def is_blown_up(source: Sequence[int], resized: Sequence[int]) -> bool:
    """Whether a rule for the short side has made a thin image enormous."""
    return math.prod(resized) > max(8_000_000, 8 * math.prod(source))


DENSE_TRUTH = 3
"""Bytes per instance and pixel while `Poly2Mask` stacks its masks, derived from the source."""


def border_map_bytes(xs: Sequence[float], ys: Sequence[float], shrink_ratio: float = 0.4) -> int:
    """What stock `MakeBorderMap` takes for one polygon: it works over the padded polygon's whole bounding box."""
    points = [(max(-1e12, min(x, 1e12)), max(-1e12, min(y, 1e12))) for x, y in zip(xs, ys)]
    edges = list(zip(points, points[1:] + points[:1]))
    area = abs(sum(a[0] * b[1] - a[1] * b[0] for a, b in edges)) / 2
    padding = 2 * area * (1 - shrink_ratio**2) / (sum(math.dist(a, b) for a, b in edges) or 1)
    width, height = (max(side) - min(side) + padding + 1 for side in zip(*points))
    return int((4 * len(points) + 65) * width * height)
