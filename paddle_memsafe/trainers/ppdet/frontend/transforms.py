"""What PaddleDetection's transforms do to an image's size."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ....errors import MemSafeError
from ....scan.resize import ResizeRule, Size, Transform, TransformTable, largest, pair, rounded_up, transforms_of

__all__ = ["TRANSFORMS", "largest_drawn_size", "reaches_a_resize"]

Options = Mapping[str, Any]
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


def reaches_a_resize(transforms: Sequence[Transform]) -> bool:
    """Whether masks that are not yet drawn can pass through these transforms as far as one that makes them small."""
    for name, options in transforms:
        if name == "RandomSelect":
            return all(map(reaches_a_resize, _branches(options)))
        if name not in _PASS_MASKS_ON:
            return name in _RESIZE_MASKS
    return False


def largest_drawn_size(options: Options, where: str) -> Size:
    """YOLOX resizes each training batch inside the model, to a random multiple of its stride. `options` are its own."""
    try:
        height, width = pair(options.get("input_size", 640))
        stride, factor = int(options.get("size_stride", 32)), pair(options.get("size_range", (15, 25)))[1]
        return stride * factor, stride * int(factor * (width / height))
    except (ArithmeticError, TypeError, ValueError):
        raise MemSafeError(f"{where}: input_size, size_stride and size_range do not give a size") from None


def _branches(options: Options) -> list[list[Transform]]:
    return [transforms_of(options.get(key, []), "RandomSelect") for key in ("transforms1", "transforms2")]


def _scaled(size: Size, target: Any, keep_ratio: Any) -> Size:
    target = pair(target)
    if not keep_ratio:
        return int(target[0]), int(target[1])
    scale = min(min(target) / min(size), max(target) / max(size))
    return int(scale * size[0] + 0.5), int(scale * size[1] + 0.5)


def _resize(size: Size, options: Options) -> Size:
    return _scaled(size, options["target_size"], options["keep_ratio"])


def _random_resize(size: Size, options: Options) -> Size:
    targets = options["target_size"] if options.get("random_size", True) else [options["target_size"]]
    return largest(_scaled(size, target, options.get("keep_ratio", True)) for target in targets)


def _short_side_resize(size: Size, options: Options) -> Size:
    return _scaled(size, (max(options["short_side_sizes"]), options.get("max_size") or 1 << 40), True)


def _random_select(size: Size, options: Options) -> Size:
    return largest(ResizeRule(branch, TRANSFORMS, "RandomSelect")(size) for branch in _branches(options))


def _multiscale_resize(size: Size, options: Options) -> Size:
    targets = [options.get("origin_target_size", [800, 1333]), *options.get("target_size", [])]
    return largest(_scaled(size, target if isinstance(target, list) else [target, 2000], True) for target in targets)


def _warp_affine(size: Size, options: Options) -> Size:
    """With `keep_res`, as CenterNet evaluates, the image keeps its size."""
    if options.get("keep_res"):
        return (size[0] | int(options.get("pad", 31))) + 1, (size[1] | int(options.get("pad", 31))) + 1
    return pair([options.get("input_h", 512), options.get("input_w", 512)])


def _pad(size: Size, options: Options) -> Size:
    return pair(options["size"]) if options.get("size") else rounded_up(size, options.get("size_divisor", 32))


def _pad_batch(size: Size, options: Options) -> Size:
    return rounded_up(size, options.get("pad_to_stride") or 1)


TRANSFORMS = TransformTable(
    resizes={
        "Resize": _resize,
        "RResize": _resize,
        "RandomResize": _random_resize,
        "BatchRandomResize": _random_resize,
        "BatchRandomResizeForSSOD": _random_resize,
        "RandomShortSideResize": _short_side_resize,
        "RandomSelect": _random_select,
        "MultiscaleTestResize": _multiscale_resize,
        "LetterBoxResize": lambda size, options: pair(options["target_size"]),
        "PadResize": lambda size, options: pair(options["target_size"]),
        "Mosaic": lambda size, options: pair(options.get("input_dim", 640)),
        "WarpAffine": _warp_affine,
        "FlipWarpAffine": _warp_affine,
    },
    pads={"Pad": _pad, "PadBatch": _pad_batch, "PadMaskBatch": _pad_batch},
    never_enlarging=(
        r"Decode\w*|Normalize\w+|Permute|Gt2\w+|Poly2\w+|Bbox\w+|Pad(GT|RGT|Box)|Random(R?Flip|Distort|Shift|RRotate)"
        r"|Random(Size)?Crop|RandomErasing\w*|AugmentHSV|RGBReverse|Lighting|CenterRandColor|GridMask|AutoAugment"
    ),
)
