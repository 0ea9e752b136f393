"""PaddleDetection."""

from . import heads, results, targets, trainer

PATCHES = [*heads.PATCHES, *results.PATCHES, *targets.PATCHES, *trainer.PATCHES]
