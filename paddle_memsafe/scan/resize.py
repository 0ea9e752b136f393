"""The trainers' resize and pad rules, as arithmetic on `(height, width)`. A random rule gives its largest outcome."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..errors import MemSafeError

__all__ = ["Size", "Transform", "reaches_a_resize", "resize_rule", "transforms_of"]

Size = tuple[int, int]
Transform = tuple[str, Mapping[str, Any]]
_Rule = Callable[[Size, Mapping[str, Any]], Size]
# Rules that are not modelled, but always give a small input whatever the image.
_FIXED = ("WarpAffine", "FlipWarpAffine", "TopDownAffine", "Mosaic", "RandomResizeCrop", "SniperDecodeCrop")
_PASS_MASKS_ON = (
    "RandomFlip",
    "RandomDistort",
    "RandomCrop",
    "RandomExpand",
    "Pad",
    "RandomSizeCrop",
    "NormalizeImage",
)
_RESIZE_MASKS = ("Resize", "RandomResize", "BatchRandomResize", "RandomShortSideResize")


def transforms_of(items: Any, where: str) -> list[Transform]:
    """A config's list of `- Name: {options}`."""
    if not isinstance(items, (list, tuple)) or not all(isinstance(item, Mapping) for item in items):
        raise MemSafeError(f"{where} must be a list of NAME: OPTIONS entries")
    transforms = [(str(name), options or {}) for item in items for name, options in item.items()]
    for name, options in transforms:
        if not isinstance(options, Mapping):
            raise MemSafeError(f"{where}: the options of {name} must be KEY: VALUE pairs, not {options!r:.80}")
    return transforms


def resize_rule(transforms: Sequence[Transform], ocr: bool, where: str) -> Callable[[Size], Size]:
    """The network's input size for an image size. Transforms that are not known here leave the size alone."""
    rules = _OCR if ocr else _DETECTION

    @functools.lru_cache(maxsize=4096)
    def resized(size: Size) -> Size:
        for name, options in transforms:
            try:
                size = rules[name](size, options) if name in rules else size
                size = max(1, int(size[0])), max(1, int(size[1]))
            except (ArithmeticError, LookupError, TypeError, ValueError):
                raise MemSafeError(f"{where}: {name} cannot work with the options {dict(options)!r:.200}") from None
            if max(size) > 1 << 48:
                raise MemSafeError(f"{where}: the options of {name} give an impossible size")
        return size

    resized((480, 640))  # so that bad options are refused before any image is read
    return resized


def reaches_a_resize(transforms: Sequence[Transform]) -> bool:
    """Whether masks that are not yet drawn can pass through these transforms as far as one that makes them small."""
    for name, options in transforms:
        if name == "RandomSelect":
            branches = (transforms_of(options.get(key, []), name) for key in ("transforms1", "transforms2"))
            return all(map(reaches_a_resize, branches))
        if name not in _PASS_MASKS_ON:
            return name in _RESIZE_MASKS
    return False


def _pair(value: Any) -> tuple[float, float]:
    first, second = (value, value) if isinstance(value, (int, float, str)) else value
    return float(first), float(second)


def _up(size: Size, stride: Any) -> Size:
    return math.ceil(size[0] / int(stride)) * int(stride), math.ceil(size[1] / int(stride)) * int(stride)


def _largest(sizes: Any) -> Size:
    largest: Size = max(sizes, key=math.prod)
    return largest


def _resize(size: Size, target: Any, keep_ratio: Any) -> Size:
    target = _pair(target)
    if not keep_ratio:
        return int(target[0]), int(target[1])
    scale = min(min(target) / min(size), max(target) / max(size))
    return int(scale * size[0] + 0.5), int(scale * size[1] + 0.5)


def _random_resize(size: Size, options: Mapping[str, Any]) -> Size:
    targets = options["target_size"] if options.get("random_size", True) else [options["target_size"]]
    return _largest(_resize(size, target, options.get("keep_ratio", True)) for target in targets)


def _short_side(size: Size, options: Mapping[str, Any]) -> Size:
    return _resize(size, (max(options["short_side_sizes"]), options.get("max_size") or 1 << 40), True)


def _select(size: Size, options: Mapping[str, Any]) -> Size:
    branches = (transforms_of(options[key], "RandomSelect") for key in ("transforms1", "transforms2"))
    return _largest(resize_rule(branch, False, "RandomSelect")(size) for branch in branches)


def _multiscale(size: Size, options: Mapping[str, Any]) -> Size:
    targets = [options.get("origin_target_size", [800, 1333]), *options.get("target_size", [])]
    return _largest(_resize(size, target if isinstance(target, list) else [target, 2000], True) for target in targets)


def _fixed(size: Size, options: Mapping[str, Any]) -> Size:
    return _resize(size, options["target_size"], False)


_DETECTION: dict[str, _Rule] = {
    "Resize": lambda size, options: _resize(size, options["target_size"], options["keep_ratio"]),
    "RResize": lambda size, options: _resize(size, options["target_size"], options["keep_ratio"]),
    "RandomResize": _random_resize,
    "BatchRandomResize": _random_resize,
    "RandomShortSideResize": _short_side,
    "RandomSelect": _select,
    "MultiscaleTestResize": _multiscale,
    "LetterBoxResize": _fixed,
    "PadResize": _fixed,
    "Pad": lambda size, o: _resize(size, o["size"], False) if o.get("size") else _up(size, o.get("size_divisor", 32)),
    "PadBatch": lambda size, options: _up(size, options.get("pad_to_stride") or 1),
    "PadMaskBatch": lambda size, options: _up(size, options.get("pad_to_stride") or 1),
    **dict.fromkeys(_FIXED, lambda size, options: (1024, 1024)),
}


def _det_resize(size: Size, options: Mapping[str, Any]) -> Size:
    height, width = (max(32, size[0]), max(32, size[1])) if sum(size) < 64 else size
    if "image_shape" in options:
        new_height, new_width = _pair(options["image_shape"])
        if options.get("keep_ratio") is True:
            new_width = math.ceil(width * new_height / height / 32) * 32
        return int(new_height), int(new_width)
    if "limit_side_len" not in options and "resize_long" in options:
        ratio = float(options["resize_long"]) / max(height, width)
        return _up((int(height * ratio), int(width * ratio)), 128)
    side = float(options.get("limit_side_len", 736))
    kind = options.get("limit_type", "min") if "limit_side_len" in options else "min"
    long_ratio = side / max(height, width)
    ratio = {"max": min(1.0, long_ratio), "min": max(1.0, side / min(height, width)), "resize_long": long_ratio}[kind]
    height, width = int(height * ratio), int(width * ratio)
    if max(height, width) > float(options.get("max_side_limit", math.inf)):
        ratio = float(options["max_side_limit"]) / max(height, width)
        height, width = int(height * ratio), int(width * ratio)
    return max(round(height / 32) * 32, 32), max(round(width / 32) * 32, 32)


def _aligned_short(size: Size, options: Mapping[str, Any]) -> Size:
    scale = float(options.get("short_size", 640)) / min(size)
    return _up((int(size[0] * scale + 0.5), int(size[1] * scale + 0.5)), 32)


_OCR: dict[str, _Rule] = {
    "DetResizeForTest": _det_resize,
    "ScaleAlignedShort": _aligned_short,
    "Pad": lambda size, o: _resize(size, o["size"], False) if o.get("size") else _up(size, o.get("size_div", 32)),
    "EastRandomCropData": lambda size, options: _resize(size, options.get("size", (640, 640)), False)[::-1],
    "RecResizeImg": lambda size, options: _resize(size, options["image_shape"][1:], False),
}
