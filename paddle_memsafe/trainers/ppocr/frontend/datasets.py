"""The network, data sets and loaders of a PaddleOCR config."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

from ....pricing import NetworkCosts
from ....scan.command import option
from ....scan.config import Config
from ....scan.labels import FileQuirk, LabelFormat, Source
from ....scan.labels.paths import Detour
from ....scan.labels.sample import TableRules
from ....scan.resize import ResizeRule, Transform, transforms_of
from ....scan.spec import QuirkEffect, ScanSpec, Split
from ....terms import Code, Phase, Severity
from ..costs import text_detector
from .transforms import TRANSFORMS

__all__ = ["QUIRK_EFFECTS", "describe", "detector_of"]

_REPLACES = QuirkEffect("PaddleOCR replaces each such sample with another.", Severity.WARNING)
QUIRK_EFFECTS: dict[FileQuirk | Detour, QuirkEffect] = {
    FileQuirk.BYTE_ORDER_MARK: _REPLACES,
    FileQuirk.NOT_UTF8: QuirkEffect("PaddleOCR can read only the lines that are also valid UTF-8.", Severity.ERROR),
    FileQuirk.BLANK_LINE: _REPLACES,
    FileQuirk.CARRIAGE_RETURNS: QuirkEffect("PaddleOCR reads none of it.", Severity.ERROR),
    Detour.BACKSLASHES: _REPLACES,
}
_LIST_DATASETS = ("SimpleDataSet", "MultiScaleDataSet", "TextDetDataset", "TextRecDataset", "MSTextRecDataset")
_TABLE_DATASETS = ("PubTabDataSet", "PubTabTableRecDataset")
_RESIZE_KEYS = ("image_shape", "keep_ratio", "limit_side_len", "limit_type", "resize_long", "max_side_limit")
_OPERATORS = "ppocr/data/imaug/operators.py"


def describe(config: Config, spec: ScanSpec, splits: Sequence[str]) -> None:
    spec.use_gpu = bool(config.get("Global.use_gpu"))
    spec.guard_keys = ("oversize", "targets")
    models = _model_keys(config)
    task = config.get("Architecture.model_type", str) or config.get(f"{models[0]}.model_type", str, "unknown")
    backbones = dict.fromkeys(config.get(f"{model}.Backbone.name", str, "?") for model in models)
    spec.model = f"{task} model, {' and '.join(backbones)}"
    network = detector_of(config) if task == "det" else None
    if network and not network.known:
        spec.caveat = " This network is not known, so this is the cautious case."
        if Phase.EVAL in splits:
            spec.not_examined.append(f"this network's own cost in evaluation (it is priced as {network.name})")
    for name in splits:
        kind = config.get(f"{name.title()}.dataset.name", str)
        if kind in (*_LIST_DATASETS, *_TABLE_DATASETS, "LMDBDataSet"):
            spec.splits.append(_split(config, spec, name, network))
        elif kind is not None:
            spec.skip_dataset(f"{name.title()}.dataset", kind)


def detector_of(config: Config) -> NetworkCosts:
    """The costs of a config's text detector. Distilled models run one after the other, so the largest sets the peak."""

    def costs(model: str) -> NetworkCosts:
        keys = ("Backbone.name", "Neck.name", "Backbone.model_size")
        return text_detector(*(str(config.get(f"{model}.{key}", default="")) for key in keys))

    return max(map(costs, _model_keys(config)), key=lambda network: network.cpu)


def _model_keys(config: Config) -> list[str]:
    return [f"Architecture.Models.{name}" for name in config.get("Architecture.Models", dict, {})] or ["Architecture"]


def _split(config: Config, spec: ScanSpec, name: str, network: NetworkCosts | None) -> Split:
    dataset, loader = f"{name.title()}.dataset", f"{name.title()}.loader"
    transforms = transforms_of(config.get(f"{dataset}.transforms", list, []), f"{config.path}: {dataset}.transforms")
    names = {transform for transform, _ in transforms}
    sources = _sources(config, dataset, transforms)
    uses_shared_memory = config.get(f"{loader}.use_shared_memory", default=True)

    def labels_option(replaced: Source, path: str) -> str:
        return option(f"{dataset}.label_file_list", [path if one is replaced else one.labels for one in sources])

    split = Split(
        name,
        sources,
        QUIRK_EFFECTS,
        labels_option,
        images_option=lambda path: option(f"{dataset}.data_dir", path),
        batch_size=max(1, config.get(f"{loader}.batch_size_per_card", int, 1)),
        trains=name == Phase.TRAIN,
        draws_border_maps="MakeBorderMap" in names,
        workers=config.get(f"{loader}.num_workers", int, 0),
        uses_shared_memory=bool(uses_shared_memory),
        planes=7 if "MakeBorderMap" in names else 3,  # the image, and DB's four target maps
    )
    if network or names & {"RecResizeImg", "ResizeTableImage"}:
        as_applied = [(op, _as_applied(config, spec, op, options)) for op, options in transforms]
        split.resize = ResizeRule(as_applied, TRANSFORMS, config.path)
    if network and name == Phase.EVAL:
        split.network = network
    _check_resize_keys(config, spec, f"{dataset}.transforms", transforms)
    if name == Phase.TRAIN and config.get("Train.sampler.name") == "MultiScaleSampler":
        _apply_sampler(config, spec, split)
    return split


def _sources(config: Config, dataset: str, transforms: Sequence[Transform]) -> list[Source]:
    images = str(config.get(f"{dataset}.data_dir", (str, int), ""))
    if config.get(f"{dataset}.name") == "LMDBDataSet":
        return [Source(LabelFormat.LMDB, images)]
    files = config.get(f"{dataset}.label_file_list", (list, str), [])
    files = [files] if isinstance(files, str) else files
    if config.get(f"{dataset}.name") in _TABLE_DATASETS:
        rules = _table_rules(config, transforms)
        return [Source(LabelFormat.PUBTAB, images, str(file), table_rules=rules) for file in files]
    kind = LabelFormat.OCR_DETECTION if "DetLabelEncode" in dict(transforms) else LabelFormat.OCR_RECOGNITION
    delimiter = config.get(f"{dataset}.delimiter", str) or "\t"
    return [Source(kind, images, str(file), delimiter) for file in files]


def _table_rules(config: Config, transforms: Sequence[Transform]) -> TableRules:
    for name, own in transforms:
        if name in ("TableLabelEncode", "TableMasterLabelEncode"):
            options = Config({**own, **config.get("Global", dict, {})}, config.path)  # Global beats its own options
            merges_cells = bool(options.get("merge_no_span_structure"))
            return TableRules(options.get("max_text_length", int), merges_cells, options.get("loc_reg_num", int, 4))
    return TableRules()


def _as_applied(config: Config, spec: ScanSpec, name: str, options: Mapping[str, Any]) -> Mapping[str, Any]:
    if name != "DetResizeForTest":
        return options
    options = {**options, **config.get("Global", dict, {})}  # the trainer passes Global to every transform
    limits_sides = config.trainer_has(_OPERATORS, "max_side_limit")
    if limits_sides is None:
        spec.caveat += " PaddleOCR's version is unknown, so no max_side_limit is assumed: the cautious case."
    limit = options.pop("max_side_limit", 4000)
    return {**options, "max_side_limit": limit} if limits_sides else options


def _check_resize_keys(config: Config, spec: ScanSpec, key: str, transforms: Sequence[Transform]) -> None:
    given = dict(transforms).get("DetResizeForTest", {})
    meant, reasons = {}, []
    for name, value in given.items():
        if name in _RESIZE_KEYS:
            meant[name] = value
        elif name not in config.get("Global", dict, {}):
            near = difflib.get_close_matches(str(name), _RESIZE_KEYS, n=1, cutoff=0.6)
            meant.update(dict.fromkeys(near, value))
            reasons.append(f"has no key {name}" + (f" (did you mean {near[0]}?)" if near else ""))
    if "max_side_limit" in meant and config.trainer_has(_OPERATORS, "max_side_limit") is False:
        reasons.append("has no max_side_limit in this version of PaddleOCR")
        meant.update(limit_side_len=meant.pop("max_side_limit"), limit_type="max")
    if "limit_type" in meant and "limit_side_len" not in meant:
        reasons.append("ignores limit_type unless limit_side_len is given")
        meant["limit_side_len"] = 960 if meant["limit_type"] == "max" else 736
    rules = [rule for rule in ("image_shape", "limit_side_len", "resize_long") if rule in meant]
    for rule in rules[1:]:
        reasons.append(f"ignores {rule} when {rules[0]} is given")
        del meant[rule]
        if rule == "limit_side_len":
            meant.pop("limit_type", None)
    if reasons:
        # `-o` cannot reach into a list, so the whole list is given.
        whole = [{name: dict(meant if name == "DetResizeForTest" else own) or None} for name, own in transforms]
        message = f"DetResizeForTest {', and '.join(reasons)}. In the file, its options should be {meant}."
        spec.add_finding(Code.IGNORED_SETTING, Severity.WARNING, message, spec.fix_with(option(key, whole)))


def _apply_sampler(config: Config, spec: ScanSpec, split: Split) -> None:
    """`MultiScaleSampler` sets the batch size and the input size, whatever the loader says."""
    first_bs = config.get("Train.sampler.first_bs", int, 128)
    if first_bs > split.batch_size:
        message = (
            f"batch_size_per_card is {split.batch_size}, but the sampler ignores it and uses first_bs, {first_bs}."
        )
        fix = spec.fix_with(f"Train.sampler.first_bs={split.batch_size}")
        spec.add_finding(Code.IGNORED_SETTING, Severity.WARNING, message, fix)
    split.batch_size = first_bs
    first_scale = (config.get("Train.sampler.scales", list) or [[320, 48]])[0]
    size = first_scale[::-1] if isinstance(first_scale, list) else [first_scale] * 2
    split.resize = ResizeRule([("RecResizeImg", {"image_shape": [3, *size]})], TRANSFORMS, config.path)
