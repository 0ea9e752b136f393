"""PaddleDetection."""

from . import mask_rcnn, results, trainer

PATCHES = [*mask_rcnn.PATCHES, *results.PATCHES, *trainer.PATCHES]
