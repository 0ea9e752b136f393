"""What every label format is reduced to: a `Source` that yields `Sample`s."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from ...text import TextFile
from .paths import PathFinder

__all__ = [
    "BAD_ENTRY",
    "FileQuirk",
    "LabelFormat",
    "OwnFormat",
    "Polygon",
    "PolygonUse",
    "Sample",
    "Source",
    "TableRules",
    "declared_size",
    "polygon_of",
    "reason_for",
]

BAD_ENTRY = (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError)
"""What reading an entry raises when it is not laid out as its format requires."""


class LabelFormat(Enum):
    NONE = auto()
    """A folder of images, with no labels."""
    COCO = auto()
    VOC_LIST = auto()
    OCR_DETECTION = auto()
    OCR_RECOGNITION = auto()
    PUBTAB = auto()
    LMDB = auto()
    MMOCR = auto()
    MMOCR_LINES = auto()
    VOC_FOLDER = auto()
    ICDAR_FOLDER = auto()
    LABELME_FOLDER = auto()

    @property
    def is_one_file(self) -> bool:
        """Whether one text file labels all the images, so that `mend` can write a copy of it."""
        return self not in (self.NONE, self.LMDB, self.VOC_FOLDER, self.ICDAR_FOLDER, self.LABELME_FOLDER)


@dataclass(frozen=True)
class OwnFormat:
    """A format that only one trainer reads. Its frontend brings the reader."""

    read: Callable[[Source], Iterator[Sample]]
    remedy: str
    """The fix for a bad sample, such as "Correct this line, or remove it."."""
    if_missing: str
    """What the trainer does when a sample's file is missing, as a sentence."""
    is_text: bool = True
    """Whether the source's `labels` is a text file."""
    is_one_file = False
    """As for `LabelFormat`: `mend` cannot write a copy of it."""


class FileQuirk(Enum):
    """A way of saving a whole label file that the scanner reads without trouble, but a trainer may not."""

    BYTE_ORDER_MARK = auto()
    NOT_UTF8 = auto()
    NOT_IN_CODE_PAGE = auto()
    """In place of `NOT_UTF8`, for a source that has a `code_page`."""
    BLANK_LINE = auto()
    CARRIAGE_RETURNS = auto()
    SPACE_IN_PATH = auto()
    QUOTED_NUMBERS = auto()
    MISSING_FIELDS = auto()
    TEXT_IDS = auto()
    MISSING_ANNOTATION_IDS = auto()
    REPEATED_ANNOTATION_IDS = auto()


class PolygonUse(Enum):
    """What the model does with a COCO file's `segmentation`."""

    REQUIRED = auto()
    IGNORED = auto()
    UNKNOWN = auto()
    """Well-formed polygons are checked, and anything else there is left alone."""


class TableRules(NamedTuple):
    """What a config demands of a table's label. None where it does not say."""

    max_tokens: int | None = None
    merges_cells: bool = False
    """Whether `<td>` and `</td>` count as one token."""
    box_numbers: int | None = None


@dataclass(eq=False)
class Source:
    """One label file (or folder of them), its images, and the options with which the trainer reads it."""

    format: LabelFormat | OwnFormat
    images: str
    labels: str | None = None
    delimiter: str = "\t"
    encoding: str | None = None
    """None lets the file's bytes decide."""
    code_page: str | None = None
    """The encoding in which the trainer reads the file, if that is not UTF-8."""
    polygons: PolygonUse = PolygonUse.UNKNOWN
    loads_crowds: bool = False
    classes: Sequence[str] | None = None
    """The class names that VOC objects may have, where a config says."""
    needs_boxes: bool = False
    """Whether the trainer skips an image that has no usable box."""
    has_pdfs: bool = False
    """Whether the PDFs of a folder with no labels are read too."""
    table_rules: TableRules = field(default_factory=TableRules)
    open_lmdbs: dict[str, Any] = field(default_factory=dict)
    """LMDBs that this process has open, by real path. One cannot be opened twice."""
    quirks: dict[FileQuirk, int | None] = field(default_factory=dict)
    """Filled in by reading, with the first line that shows each."""

    @functools.cached_property
    def text(self) -> TextFile:
        """The label file. Its encoding is decided here, once."""
        return TextFile(self.labels or "", self.encoding)

    @functools.cached_property
    def paths(self) -> PathFinder:
        return PathFinder(self.images)


class Polygon(NamedTuple):
    xs: Sequence[float]
    ys: Sequence[float]

    def is_far_outside(self, size: Sequence[int]) -> bool:
        """Whether it reaches beyond an image of this `(height, width)` by more than the image's longer side."""
        margin = max(size)
        return (
            max(self.xs) > size[1] + margin
            or max(self.ys) > size[0] + margin
            or min(min(self.xs), min(self.ys)) < -margin
        )


@dataclass
class Sample:
    name: str | None
    """The image's path as the labels give it."""
    line: int | None = None
    key: Any = None
    """In a JSON file, which image this is: its id, or its index."""
    declared: tuple[int, int] | None = None
    """The image's height and width according to the labels."""
    instances: int | None = None
    polygons: Sequence[Polygon] = ()
    problem: str | None = None
    """Why the label is bad."""
    tolerated: bool = False
    """Whether the trainer loads every image in spite of `problem`."""
    advice: str | None = None
    """The fix for `problem`, where leaving the sample out would be the wrong one."""
    label_file: str | None = None
    """Where each image has a label file of its own."""
    mask: str | None = None
    """The path of a label that is itself an image, with a class for each pixel."""
    mask_layers: int = 1
    """How many maps of the image's size that file may hold, side by side or one below the other."""
    data: Any = None
    """The encoded image, where it is no file."""


def polygon_of(points: Any) -> Polygon:
    """From `[[x, y], ...]` or `[x, y, x, y, ...]`. Raises ValueError with the reason."""
    xs: Sequence[float]
    ys: Sequence[float]
    try:
        if isinstance(points[0], list):
            xs, ys = zip(*points)
            if sum(map(len, points)) != 2 * len(xs):
                raise TypeError
        elif isinstance(points, list):
            xs, ys = points[0::2], points[1::2]
        else:
            raise TypeError
        try:
            total = float(sum(xs) + sum(ys))
        except TypeError:  # numbers written as strings
            xs, ys = tuple(map(float, xs)), tuple(map(float, ys))
            total = sum(xs) + sum(ys)
    except (TypeError, ValueError, LookupError, OverflowError):
        raise ValueError(f"{points!r:.60} is not a list of x, y points") from None
    if not math.isfinite(total):
        raise ValueError("a polygon holds NaN or infinity")
    if len(xs) < 3 or len(xs) != len(ys):
        raise ValueError(f"{points!r:.60} is not a polygon of three or more points")
    return Polygon(xs, ys)


def declared_size(height: Any, width: Any) -> tuple[int, int]:
    """Raises ValueError with the reason."""
    try:
        return round(float(height)), round(float(width))
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"its size, {width!r:.20} x {height!r:.20}, is not two numbers") from None


def reason_for(error: Exception) -> str:
    """One of `BAD_ENTRY`, as a sample's `problem`."""
    if isinstance(error, KeyError):
        return f"an entry has no {error}"
    return str(error) if type(error) is ValueError else "an entry is not laid out as the format requires"
