"""What PaddleSeg's networks cost in evaluation, without the logits of many classes. docs/scan.md gives the methods."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from ...pricing import NetworkCosts, derived_costs

__all__ = ["Segmenter", "segmenter"]


@dataclass(frozen=True)
class Segmenter:
    network: NetworkCosts
    logits_stride: int = 1
    """How many times the network's last step enlarges its logits."""
    runs_in_bands: bool = True
    attention: float = 0
    """Bytes for each squared pixel of the input: three copies of its largest attention matrix. Derived."""

    def peak(self, device: str, pixels: int) -> int:
        return self.network.peak(device, pixels) + int(self.attention * pixels**2)


def _row(name: str, cpu: int, alive: int, largest: int) -> NetworkCosts:
    """The figures are measured on a CPU. Bands are taken to need two of the largest activation."""
    return replace(derived_costs(name, cpu, alive * 5 // 4, largest), banded=min(cpu, 2 * largest))


def _segformer(name: str, cpu: int, largest: int) -> Segmenter:
    # In its first stage, every 16th pixel attends to every 1,024th.
    return Segmenter(_row(name, cpu, cpu, largest), 4, runs_in_bands=False, attention=12 / (16 * 1024))


_UNET = Segmenter(_row("UNet", 5930, 1830, 256))
_SEGMENTERS = {  # by the model's type, and the start of the backbone's
    ("UNet", ""): _UNET,
    ("PPLiteSeg", "STDC"): Segmenter(_row("PP-LiteSeg", 228, 112, 32), 8),
    ("BiSeNetV2", ""): Segmenter(_row("BiSeNetV2", 704, 192, 64), 8),
    ("FastSCNN", ""): Segmenter(_row("Fast-SCNN", 64, 64, 32), 8),
    ("OCRNet", "HRNet_W18"): Segmenter(_row("OCRNet on HRNet-W18", 836, 836, 128), 4),
    ("OCRNet", "HRNet_W48"): Segmenter(_row("OCRNet on HRNet-W48", 1930, 948, 180), 4),
    ("FCN", "HRNet_W18"): Segmenter(_row("FCN on HRNet-W18", 724, 368, 67), 4),
    ("DeepLabV3P", "ResNet"): Segmenter(_row("DeepLabV3+ on ResNet-50", 768, 768, 128), 4),
    ("DeepLabV3", "ResNet"): Segmenter(_row("DeepLabV3 on ResNet-50", 1570, 768, 128), 8),
    ("PSPNet", "ResNet"): Segmenter(_row("PSPNet on ResNet-50", 3100, 864, 128), 8),
    ("SegFormer", "MixVisionTransformer_B0"): _segformer("SegFormer-B0", 655, 64),
    ("SegFormer", "MixVisionTransformer"): _segformer("SegFormer-B2", 1950, 192),
}
_UNKNOWN = replace(_UNET, network=replace(_UNET.network, known=False))
_FULL_ATTENTION = re.compile(r"ViT|VisionTransformer|CAE|DANet|DNLNet")
_OTHER_TRANSFORMER = re.compile(r"(?i)former|PPMobileSeg|SegNeXt|KNet")


def segmenter(model: str, backbone: str) -> Segmenter:
    """The figures for a config's `model.type` and `model.backbone.type`; the heaviest ones if they are not known."""
    for (known_model, backbone_start), costs in _SEGMENTERS.items():
        if model == known_model and backbone.startswith(backbone_start):
            return costs
    if _FULL_ATTENTION.search(f"{model} {backbone}"):
        # 16 heads over every 256th pixel, or one head over every 64th.
        return replace(_UNKNOWN, runs_in_bands=False, attention=12 / 64**2)
    return replace(_UNKNOWN, runs_in_bands=not _OTHER_TRANSFORMER.search(f"{model} {backbone}"))
