"""Readers of label files. Each streams `Sample`s, and none opens an image."""

from .formats import detect_format, read_samples
from .sample import FileQuirk, LabelFormat, OwnFormat, Polygon, PolygonUse, Sample, Source

__all__ = [
    "FileQuirk",
    "LabelFormat",
    "OwnFormat",
    "Polygon",
    "PolygonUse",
    "Sample",
    "Source",
    "detect_format",
    "read_samples",
]
