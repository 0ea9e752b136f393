"""What PaddleSeg's transforms do to an image's size. Its options give the width first."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ....errors import MemSafeError
from ....scan.config import Config
from ....scan.resize import Size, Transform, TransformTable, pair, rounded_up

__all__ = ["TRANSFORMS", "transforms_at"]

Options = Mapping[str, Any]


def transforms_at(config: Config, key: str) -> list[Transform]:
    """A config's list of `- {type: Name, ...}`."""
    items = config.get(key, (list, tuple), [])
    if not all(isinstance(item, Mapping) and "type" in item for item in items):
        raise MemSafeError(f"{config.path}: each entry of {key} must have a type")
    return [(str(item["type"]), item) for item in items]


def _height_first(value: Any) -> Size:
    width, height = pair(value)
    return height, width


def _scaled(size: Size, scale: float) -> Size:
    return round(size[0] * scale), round(size[1] * scale)


def _resize(size: Size, options: Options) -> Size:
    target = _height_first(options.get("target_size", 512))
    if options.get("keep_ratio"):
        target = _scaled(size, min(max(target) / max(size), min(target) / min(size)))
    return rounded_up(target, options.get("size_divisor") or 1)


def _resize_by_short(size: Size, options: Options) -> Size:
    short = options["short_size"]
    short = float(max(short) if isinstance(short, list) else short)
    longest = float(options.get("max_size", 1e10))
    if short / min(size) * max(size) > longest:
        short = int(longest / max(size) * min(size))
    return _scaled(size, short / min(size))


def _limit_long(size: Size, options: Options) -> Size:
    side = max(min(max(size), options.get("max_long") or max(size)), options.get("min_long") or 0)
    return _scaled(size, side / max(size))


def _pad_to_ratio(size: Size, options: Options) -> Size:
    ratio = float(options.get("aspect_ratio", 1))
    return max(size[0], int(size[1] / ratio)), max(size[1], int(size[0] * ratio))


TRANSFORMS = TransformTable(
    resizes={
        "Resize": _resize,
        "ResizeByLong": lambda size, options: _scaled(size, float(options["long_size"]) / max(size)),
        "ResizeByShort": _resize_by_short,
        "LimitLong": _limit_long,
        "ResizeRangeScaling": lambda size, options: _scaled(size, float(options.get("max_value", 600)) / max(size)),
        "RandomPaddingCrop": lambda size, options: _height_first(options.get("crop_size", 512)),
        "ScalePadding": lambda size, options: _height_first(options.get("target_size", 512)),
        "RandomAffine": lambda size, options: _height_first(options.get("size", 224)),
        "Padding": lambda size, options: _height_first(options["target_size"]),
    },
    pads={
        "PaddingByAspectRatio": _pad_to_ratio,
        "ResizeStepScaling": lambda size, options: _scaled(size, float(options.get("max_scale_factor", 1.25))),
    },
    never_enlarging=(
        r"Normalize|Random(HorizontalFlip|VerticalFlip|Noise|Blur|Distort|ScaleAspect|CenterCrop)"
        r"|GenerateInstanceTargets|AddMultiLabelAuxiliaryCategory|AddEdgeLabel"
    ),
)
