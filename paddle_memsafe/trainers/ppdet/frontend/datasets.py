"""The data sets and readers of a PaddleDetection config."""

from __future__ import annotations

import difflib
import os
from collections.abc import Sequence
from pathlib import Path

from ....errors import MemSafeError
from ....scan.code_page import code_page, in_utf8_mode
from ....scan.command import option
from ....scan.config import Config, Tagged
from ....scan.labels import FileQuirk, LabelFormat, PolygonUse, Source
from ....scan.labels.paths import Detour
from ....scan.resize import ResizeRule, transforms_of
from ....scan.spec import Fix, QuirkEffect, ScanSpec, Split
from ....sizes import GIB
from ....terms import Code, Phase, Severity
from ....text import TextFile
from ..costs import UNKNOWN_DETECTION, UNKNOWN_HEAD
from .assigners import matchings
from .heads import mask_head
from .names import model_name
from .transforms import TRANSFORMS, largest_drawn_size, reaches_a_resize

__all__ = ["QUIRK_EFFECTS", "describe"]

_STOPS = QuirkEffect("PaddleDetection stops with an error.", Severity.ERROR)
_SKIPS = QuirkEffect("PaddleDetection skips those images.", Severity.ERROR)
QUIRK_EFFECTS: dict[FileQuirk | Detour, QuirkEffect] = {
    FileQuirk.BYTE_ORDER_MARK: QuirkEffect("PaddleDetection stops, or skips the first image.", Severity.ERROR),
    FileQuirk.NOT_UTF8: QuirkEffect("On Linux, PaddleDetection stops with an error.", Severity.ERROR),
    FileQuirk.NOT_IN_CODE_PAGE: QuirkEffect(
        "PaddleDetection reads it in this system's code page, so it stops or garbles the names.", Severity.ERROR
    ),
    FileQuirk.BLANK_LINE: _STOPS,
    FileQuirk.SPACE_IN_PATH: _SKIPS,
    FileQuirk.QUOTED_NUMBERS: _STOPS,
    FileQuirk.MISSING_FIELDS: _STOPS,
    FileQuirk.TEXT_IDS: _STOPS,
    FileQuirk.MISSING_ANNOTATION_IDS: _STOPS,
    FileQuirk.REPEATED_ANNOTATION_IDS: QuirkEffect(
        "PaddleDetection silently loads the last of them in place of the others.", Severity.WARNING
    ),
    Detour.BACKSLASHES: _SKIPS,
}
_FORMATS = {
    "COCODataSet": LabelFormat.COCO,
    "COCODetDataset": LabelFormat.COCO,
    "COCOInstSegDataset": LabelFormat.COCO,
    "SemiCOCODataSet": LabelFormat.COCO,
    "VOCDataSet": LabelFormat.VOC_LIST,
}
_VOC_CLASSES = """aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike person
    pottedplant sheep sofa train tvmonitor"""
_READER_KEYS = ("sample_transforms", "batch_transforms", "batch_size", "use_shared_memory", "collate_batch")
_OTHER_DATASETS = ("UnsupTrainDataset", "EvalMOTDataset")


def describe(config: Config, spec: ScanSpec, splits: Sequence[str]) -> None:
    spec.use_gpu = bool(config.get("use_gpu"))
    spec.model = model_name(config)
    spec.guard_keys = ("paste", "targets")
    for name in splits:
        key = f"{name.title()}Dataset"
        kind = config.get(f"{key}.name", str, "COCODataSet")
        if kind not in _FORMATS:
            spec.skip_dataset(key, kind)
        elif config.get(key, dict):
            spec.splits.append(_split(config, spec, name, _source(config, spec, key, _FORMATS[kind])))
            _check_reader_keys(config, spec, f"{name.title()}Reader")
    spec.not_examined += [key for key in _OTHER_DATASETS if config.get(key)]


def _source(config: Config, spec: ScanSpec, key: str, kind: LabelFormat) -> Source:
    root = config.get(f"{key}.dataset_dir", str, "")
    labels = config.get(f"{key}.anno_path", str)
    if not labels:
        raise MemSafeError(f"{config.path}: {key} has no anno_path")
    images = os.path.join(root, str(config.get(f"{key}.image_dir", (str, int), "")))
    source = Source(kind, images, os.path.join(root, labels), code_page=code_page(spec.command))
    source.loads_crowds = bool(config.get(f"{key}.load_crowd"))
    source.needs_boxes = not config.get(f"{key}.allow_empty") and config.get(f"{key}.supervised", default=True)
    source.polygons = PolygonUse.IGNORED
    if "gt_poly" in config.get(f"{key}.data_fields", list, []):
        source.polygons = PolygonUse.REQUIRED
    if kind is LabelFormat.VOC_LIST:
        source.classes = _voc_classes(root, config.get(f"{key}.label_list", str), spec)
    elif not labels.endswith(".json"):
        message = f"The trainer stops unless {key}.anno_path ends in .json."
        spec.add_finding(Code.BAD_CONFIG, Severity.ERROR, message, Fix("Rename the label file."), source.labels)
    return source


def _voc_classes(root: str, label_list: str | None, spec: ScanSpec) -> list[str] | None:
    """The trainer's own reading, in which a byte order mark is part of the first name."""
    if not label_list:
        return _VOC_CLASSES.split()
    path = os.path.join(root, label_list)
    encoding = code_page(spec.command) or "utf-8"
    try:
        if encoding != "utf-8" and _is_garbled_utf8(path, encoding):
            message = f"This label_list is saved as UTF-8, but the trainer reads it as {encoding}."
            fix = Fix(in_utf8_mode(spec.command).line([], spec.is_protected))
            spec.add_finding(Code.BAD_LABEL, Severity.ERROR, message, fix, path)
            encoding = "utf-8"
        return [line.strip() for line in Path(path).read_text(encoding=encoding).splitlines()]
    except (OSError, ValueError, MemSafeError) as error:
        code = Code.BAD_LABEL if os.path.exists(path) else Code.MISSING_FILE
        message = f"The trainer cannot read this label_list: {getattr(error, 'strerror', None) or error}."
        fix = Fix(f"Write one class name a line there, as {encoding.upper()}.")
        spec.add_finding(code, Severity.ERROR, message, fix, path)
        return None


def _is_garbled_utf8(path: str, encoding: str) -> bool:
    file = TextFile(path)
    return file.encoding.name == "utf-8" and not file.reads_the_same_in(encoding)


def _split(config: Config, spec: ScanSpec, name: str, source: Source) -> Split:
    dataset, reader = f"{name.title()}Dataset", f"{name.title()}Reader"
    transforms = []
    for key in (f"{reader}.sample_transforms", f"{reader}.batch_transforms"):
        transforms += transforms_of(config.get(key, list, []), f"{config.path}: {key}")
    split = Split(
        name,
        [source],
        QUIRK_EFFECTS,
        labels_option=lambda _, path: _dataset_option(config, dataset, "anno_path", path),
        images_option=lambda path: _dataset_option(config, dataset, "image_dir", path),
        resize=ResizeRule(transforms, TRANSFORMS, config.path),
        batch_size=max(1, config.get(f"{reader}.batch_size", int, 1)),
        trains=name == Phase.TRAIN,
        workers=config.get("worker_num", int, 0),
        uses_shared_memory=bool(config.get(f"{reader}.use_shared_memory")),
        least_shared_memory=GIB,
    )
    if split.trains:
        split.matchings = matchings(config, split.batch_size)
        if config.get("architecture") == "YOLOX":
            split.drawn_size = largest_drawn_size(config.get("YOLOX", dict, {}), f"{config.path}: YOLOX")
    if name == Phase.EVAL:
        split.network = UNKNOWN_DETECTION
        spec.not_examined.append(f"this network's own cost in evaluation (it is priced as {UNKNOWN_DETECTION.name})")
        split.mask_head, split.max_instances = mask_head(config, spec)
        split.resize_option = lambda side: _resize_option(config, f"{reader}.sample_transforms", side)
        if split.mask_head:  # the metric reads the polygons
            source.polygons = PolygonUse.REQUIRED
        if split.mask_head is UNKNOWN_HEAD:
            message = "This model's mask head is not known, so no guard bounds its masks."
            spec.add_finding(Code.UNPROTECTED, Severity.INFO, message, Fix("Keep the evaluation images small."))
    names = [transform for transform, _ in transforms]
    if "Poly2Mask" in names:
        position = names.index("Poly2Mask")
        split.mask_size = ResizeRule(transforms[:position], TRANSFORMS, config.path)
        split.masks_boundable = reaches_a_resize(transforms[position + 1 :])
    return split


def _dataset_option(config: Config, dataset: str, key: str, value: str) -> str:
    """`-o` cannot reach into a tagged data set, so that is given whole."""
    if isinstance(values := config.get(dataset), Tagged):
        return option(dataset, Tagged(values, **{key: value}))
    return option(f"{dataset}.{key}", value)


def _resize_option(config: Config, key: str, side: int) -> str:
    """`-o` cannot reach into a list either. A transform that keeps the native size gets a resize before it."""
    others = [item for item in config.get(key, list, []) if "Resize" not in item]
    return option(key, [*others[:1], {"Resize": {"target_size": [side, side], "keep_ratio": True}}, *others[1:]])


def _check_reader_keys(config: Config, spec: ScanSpec, reader: str) -> None:
    for key, value in config.get(reader, dict, {}).items():
        near = difflib.get_close_matches(str(key), _READER_KEYS, n=1, cutoff=0.8)
        if near and key not in _READER_KEYS and value != config.get(f"{reader}.{near[0]}"):
            message = f"{reader}.{key} is silently ignored; did you mean {near[0]}?"
            fix = spec.fix_with(option(f"{reader}.{near[0]}", value))
            spec.add_finding(Code.IGNORED_SETTING, Severity.WARNING, message, fix)
