"""PaddleOCR."""

from . import coverage, loading, oversize, program, targets

PATCHES = [*coverage.PATCHES, *loading.PATCHES, *oversize.PATCHES, *program.PATCHES, *targets.PATCHES]
