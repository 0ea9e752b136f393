"""Readers of label files. Each streams `Sample`s, and none touches an image."""

from .sample import Polygon, Sample, Source
from .sources import detect_format, read_samples

__all__ = ["Polygon", "Sample", "Source", "detect_format", "read_samples"]
