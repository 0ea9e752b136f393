"""What a deployed pipeline holds in host memory for one page, outside its networks. docs/images.md gives the method."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

__all__ = ["DECODED", "PADDLEOCR_2", "PADDLEX", "Page", "PageCosts", "Size", "mupdf_page", "pdfium_page", "pillow_page"]

Size = tuple[int, int]
"""Height and width."""

DECODED = 3
"""Bytes a pixel of one copy of a page."""
_BLENDING = 28  # a pixel, beside the image, while PaddleOCR 2 blends transparency with the background, in float64
_MUPDF_COPIES = 13  # a pixel: the pixmap, Pillow's image, an array, and that array in BGR order
_PILLOW_COPIES = 11  # a pixel, at the least: the frame, that frame in RGB, and two arrays
_MUPDF_LONGEST_SIDE = 2000
_PDFIUM_MOST_PIXELS = 178_956_970


class Page(NamedTuple):
    """An image or a page of a document, at the size that it has once it is decoded."""

    size: Size
    decoding: int = 0
    """The peak of the decoding, where that is more than the decoded page."""
    is_decoded: bool = False
    has_alpha: bool = False

    @property
    def pixels(self) -> int:
        return self.size[0] * self.size[1]


@dataclass(frozen=True)
class PageCosts:
    """How a pipeline treats a page. Its prices are low rather than high, since a page can be refused for them."""

    copies: int = 1
    """Of the whole page, at one time. The decoded page is one of them."""
    resize: Callable[[Size], Size] | None = None
    """From the page's size to that of the detector's input."""
    normalising: int = 38
    """Bytes a pixel of that input. In PaddleOCR 2 they are the resized page, and three copies in float32."""

    def without_resizing(self, page: Page) -> int:
        copies = DECODED * (self.copies - page.is_decoded)
        return max(page.decoding, max(copies, _BLENDING * page.has_alpha) * page.pixels)

    def price(self, page: Page, may_enlarge: bool = True) -> int:
        """Without `may_enlarge`, the detector's input counts as no larger than the page."""
        resized = math.prod(self.resize(page.size)) if self.resize and page.pixels else 0
        resized = resized if may_enlarge else min(resized, page.pixels)
        copies = DECODED * (self.copies - page.is_decoded) * page.pixels
        return max(self.without_resizing(page), copies + self.normalising * resized)


PADDLEOCR_2 = PageCosts(copies=3)
PADDLEX = PageCosts(copies=1, normalising=40)


def mupdf_page(height: float, width: float) -> Page:
    """From a size in points. PaddleOCR 2 renders at twice that size, and if that is large, again at the size itself."""
    doubled = math.ceil(2 * height), math.ceil(2 * width)
    if max(doubled) <= _MUPDF_LONGEST_SIDE:
        return Page(doubled, _MUPDF_COPIES * math.prod(doubled))
    size = math.ceil(height), math.ceil(width)
    return Page(size, DECODED * (math.prod(doubled) + math.prod(size)))


def pdfium_page(height: float, width: float, scale: float = 2, most_pixels: int | None = _PDFIUM_MOST_PIXELS) -> Page:
    """From a size in points. The defaults are PaddleX's, which lowers the scale of a page that would be too large."""
    if most_pixels and height * width * scale**2 > most_pixels:
        scale = math.sqrt(most_pixels / (height * width))
    return Page((math.ceil(height * scale), math.ceil(width * scale)))


def pillow_page(height: int, width: int) -> Page:
    """A page of a TIFF, which PaddleX reads with Pillow."""
    return Page((height, width), _PILLOW_COPIES * height * width)
