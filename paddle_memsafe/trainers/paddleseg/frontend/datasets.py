"""The model and the data sets of a PaddleSeg config."""

from __future__ import annotations

import os
from collections.abc import Sequence

from ....errors import MemSafeError
from ....scan.code_page import code_page
from ....scan.config import Config
from ....scan.labels import FileQuirk, OwnFormat, Source
from ....scan.labels.paths import Detour
from ....scan.resize import ResizeRule, pair
from ....scan.spec import Fix, QuirkEffect, ScanSpec, Split
from ....terms import Phase, Severity
from ..costs import segmenter
from .evaluation import Evaluation
from .labels import name_list, pair_list, same_names, sorted_files
from .transforms import TRANSFORMS, transforms_at

__all__ = ["QUIRK_EFFECTS", "describe"]

_STOPS = QuirkEffect("PaddleSeg stops with an error.", Severity.ERROR)
QUIRK_EFFECTS: dict[FileQuirk | Detour, QuirkEffect] = dict.fromkeys(
    [
        FileQuirk.BYTE_ORDER_MARK,
        FileQuirk.NOT_UTF8,
        FileQuirk.NOT_IN_CODE_PAGE,
        FileQuirk.BLANK_LINE,
        Detour.BACKSLASHES,
    ],
    _STOPS,
)
_KEYS = {"train": "train_dataset", "eval": "val_dataset"}
_OWN_LISTS = ("Dataset", "SegDataset")
_STOCK_LISTS = {  # the name of each mode's list, and its separator
    **dict.fromkeys(["OpticDiscSeg", "CHASEDB1", "DRIVE", "HRF", "STARE"], ("{}_list.txt", None)),
    "MiniDeepGlobeRoadExtraction": ("{}.txt", "|"),
    "PPHumanSeg14K": ("{}.txt", " "),
}
_STOCK_CLASSES = {
    **dict.fromkeys(_STOCK_LISTS, 2),
    "ADE20K": 150,
    "Cityscapes": 19,
    "CocoStuff": 171,
    "PascalContext": 60,
    "PascalVOC": 21,
}


def describe(config: Config, spec: ScanSpec, splits: Sequence[str]) -> None:
    spec.use_gpu = spec.command.flag_values.get("device", "gpu") == "gpu"
    spec.guard_keys = ("oversize",)
    names = [config.get(key, str, "") for key in ("model.type", "model.backbone.type")]
    spec.model = " on ".join(filter(None, names)) or "an unknown model"
    for name in splits:
        key = _KEYS[name]
        if not config.get(key, dict):
            continue
        kind = config.get(f"{key}.type", str, "data set with no type")
        if kind not in (*_OWN_LISTS, *_STOCK_CLASSES):
            spec.skip_dataset(key, kind)
            continue
        split = Split(name, _sources(config, spec, key, kind), QUIRK_EFFECTS, trains=name == Phase.TRAIN)
        split.resize = ResizeRule(transforms_at(config, f"{key}.transforms"), TRANSFORMS, config.path)
        if name == Phase.EVAL:
            split.judge_step = _evaluation(config, spec, split.resize, *names).judge
        spec.splits.append(split)
    spec.not_examined.append("the class numbers in the label images")


def _sources(config: Config, spec: ScanSpec, key: str, kind: str) -> list[Source]:
    root = str(config.get(f"{key}.dataset_root", (str, int), ""))
    if not root:
        raise MemSafeError(f"{config.path}: {key} has no dataset_root")
    mode = config.get(f"{key}.mode", str, "train").lower()
    if kind in _OWN_LISTS:
        path = config.get(f"{key}.{mode}_path", str)
        if not path:
            raise MemSafeError(f"{config.path}: the mode of {key} is {mode}, but it has no {mode}_path")
        layers = _classes(config, key) if _setting(config, spec, "use_multilabel") else 1
        sources = [pair_list(root, path, config.get(f"{key}.separator", str) or " ", layers)]
    else:
        sources = _stock_sources(kind, root, mode)
    for source in sources:
        if isinstance(source.format, OwnFormat) and source.format.is_text:
            source.code_page = code_page(spec.command)
    return sources


def _stock_sources(kind: str, root: str, mode: str) -> list[Source]:
    def at(*parts: str) -> str:
        return os.path.join(root, *parts)

    if kind in _STOCK_LISTS:
        name, separator = _STOCK_LISTS[kind]
        return [pair_list(root, at(name.format(mode)), separator)]
    if kind == "Cityscapes":
        images, masks = at("leftImg8bit", mode), at("gtFine", mode)
        return [sorted_files(images, "_leftImg8bit.png", masks, "_gtFine_labelTrainIds.png", depth=1)]
    if kind == "CocoStuff":
        return [sorted_files(at("images", f"{mode}2017"), ".jpg", at("annotations", f"{mode}2017"), ".png")]
    if kind == "ADE20K":
        folder = "training" if mode == "train" else "validation"
        return [same_names(at("images", folder), at("annotations", folder))]
    if kind == "PascalContext":
        return [name_list(at("JPEGImages"), at("Context"), at("ImageSets", "Segmentation", f"{mode}_context.txt"))]
    lists = {mode: "SegmentationClass"}
    if mode == "trainaug":
        lists = {"train": "SegmentationClass", "aug": "SegmentationClassAug"}
    images, sets = at("VOC2012", "JPEGImages"), at("VOC2012", "ImageSets", "Segmentation")
    return [name_list(images, at("VOC2012", masks), os.path.join(sets, f"{name}.txt")) for name, masks in lists.items()]


def _classes(config: Config, key: str) -> int:
    stock = _STOCK_CLASSES.get(config.get(f"{key}.type"))
    classes = config.get("model.num_classes", int) or config.get(f"{key}.num_classes", int) or stock
    if not classes or classes < 1:
        raise MemSafeError(f"{config.path}: {key} needs a num_classes of 1 or more")
    return int(classes)


def _setting(config: Config, spec: ScanSpec, key: str, switch: str | None = None) -> object:
    """A key of `test_config`. The flag of the same name beats it, if `switch` or the flag itself is given."""
    flags = spec.command.flag_values
    return flags.get(key) if flags.get(switch or key) else config.get(f"test_config.{key}")


def _evaluation(config: Config, spec: ScanSpec, resize: ResizeRule, model: str, backbone: str) -> Evaluation:
    costs = segmenter(model, backbone)
    if not costs.network.known:
        spec.not_examined.append(f"this network's own cost in evaluation (it is priced as {costs.network.name})")
    transforms = {name for name, _ in transforms_at(config, "val_dataset.transforms")}
    evaluation = Evaluation(spec, costs, _classes(config, "val_dataset"), lambda side: _windows_fix(config, spec, side))
    evaluation.unknown_transforms = resize.unknown
    evaluation.restores_size = bool(transforms & (TRANSFORMS.resizes.keys() - {"Padding"}))
    evaluation.needs_all_logits = any(_setting(config, spec, key) for key in ("use_multilabel", "auc_roc"))
    try:
        if _setting(config, spec, "is_slide"):
            width, height = pair(_setting(config, spec, "crop_size", "is_slide"))
            evaluation.window = max(1, height), max(1, width)
    except (TypeError, ValueError, OverflowError):
        raise MemSafeError(f"{config.path}: is_slide needs a crop_size of two numbers") from None
    if _setting(config, spec, "aug_eval"):
        scales = _setting(config, spec, "scales", "aug_eval") or 1
        try:
            evaluation.largest_scale = max(map(float, scales if isinstance(scales, (list, tuple)) else [str(scales)]))
        except (TypeError, ValueError):
            evaluation.largest_scale = 0
        if not 0 < evaluation.largest_scale < 1000:
            raise MemSafeError(f"{config.path}: the scales of aug_eval must be positive numbers, not {scales!r:.80}")
    return evaluation


def _windows_fix(config: Config, spec: ScanSpec, side: int) -> Fix:
    """`val.py` and `predict.py` have flags for sliding windows. `train.py` reads them only from `test_config`."""
    stride = side * 3 // 4
    if os.path.basename(spec.command.script) in ("val.py", "predict.py"):
        flags = {"--is_slide": [], "--crop_size": [str(side)] * 2, "--stride": [str(stride)] * 2}
        return Fix(spec.command.with_flags(flags).line([], spec.is_protected))
    block = [] if isinstance(config.values.get("test_config"), dict) else ["test_config={}"]  # --opts adds no block
    values = ["is_slide=True", f"crop_size={side},{side}", f"stride={stride},{stride}"]
    return spec.fix_with(*block, *(f"test_config.{value}" for value in values))
