"""PaddleOCR."""

from . import loading, oversize, program, targets

PATCHES = [*loading.PATCHES, *oversize.PATCHES, *program.PATCHES, *targets.PATCHES]
