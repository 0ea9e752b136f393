"""PaddleOCR."""

from . import program

PATCHES = [*program.PATCHES]
