"""PaddleDetection."""

from . import heads, mask_rcnn, results, targets, trainer

PATCHES = [*heads.PATCHES, *mask_rcnn.PATCHES, *results.PATCHES, *targets.PATCHES, *trainer.PATCHES]
