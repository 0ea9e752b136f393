"""What PaddleOCR's transforms do to an image's size."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ....scan.resize import Size, TransformTable, pair, rounded_up

__all__ = ["TRANSFORMS", "det_resize_for_test"]

Options = Mapping[str, Any]


def det_resize_for_test(size: Size, options: Options) -> Size:
    """The size that `DetResizeForTest` gives. `max_side_limit` applies only if it is among the options."""
    height, width = (max(32, size[0]), max(32, size[1])) if sum(size) < 64 else size
    if "image_shape" in options:
        new_height, new_width = pair(options["image_shape"])
        if options.get("keep_ratio") is True:
            new_width = math.ceil(width * new_height / height / 32) * 32
        return new_height, new_width
    if "limit_side_len" not in options and "resize_long" in options:
        ratio = float(options["resize_long"]) / max(height, width)
        return rounded_up((int(height * ratio), int(width * ratio)), 128)
    side = float(options.get("limit_side_len", 736))
    limit_type = options.get("limit_type", "min") if "limit_side_len" in options else "min"
    ratio = {
        "max": min(1.0, side / max(height, width)),
        "min": max(1.0, side / min(height, width)),
        "resize_long": side / max(height, width),
    }[limit_type]
    height, width = int(height * ratio), int(width * ratio)
    if max(height, width) > float(options.get("max_side_limit", math.inf)):
        ratio = float(options["max_side_limit"]) / max(height, width)
        height, width = int(height * ratio), int(width * ratio)
    return max(round(height / 32) * 32, 32), max(round(width / 32) * 32, 32)


def _scale_aligned_short(size: Size, options: Options) -> Size:
    scale = float(options.get("short_size", 640)) / min(size)
    return rounded_up((int(size[0] * scale + 0.5), int(size[1] * scale + 0.5)), 32)


def _resize_table(size: Size, options: Options) -> Size:
    ratio = float(options["max_len"]) / max(size)
    return int(size[0] * ratio), int(size[1] * ratio)


def _crop(size: Size, options: Options) -> Size:
    width, height = pair(options.get("size", 640))
    return height, width


def _pad(size: Size, options: Options) -> Size:
    return pair(options["size"]) if options.get("size") else rounded_up(size, options.get("size_div", 32))


TRANSFORMS = TransformTable(
    resizes={
        "DetResizeForTest": det_resize_for_test,
        "ScaleAlignedShort": _scale_aligned_short,
        "EastRandomCropData": _crop,
        "RandomCrop": _crop,
        "RandomCropImgMask": _crop,
        "GroupRandomCropPadding": lambda size, options: pair(options.get("target_size", 640)),
        "SquareResizePad": lambda size, options: pair(options["target_size"]),
        "EASTProcessTrain": lambda size, options: pair(options.get("image_shape", 512)),
        "SASTProcessTrain": lambda size, options: pair(options.get("image_shape", 512)),
        "ResizeTableImage": _resize_table,
        "PaddingTableImage": lambda size, options: pair(options["size"]),
        "RecResizeImg": lambda size, options: pair(options["image_shape"][1:]),
    },
    pads={"Pad": _pad},
    never_enlarging=(
        r"DecodeImage|\w+LabelEncode|NormalizeImage|ToCHWImage|KeepKeys|Make\w+|\w+Targets|CopyPaste|ColorJitter"
        r"|TableBoxEncode|RecAug|\w*HorizontalFlip"
    ),
)
