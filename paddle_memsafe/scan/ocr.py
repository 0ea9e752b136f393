"""A PaddleOCR config as a plan."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

from ..costs import Network, text_detector
from ..findings import Finding
from .config import Config
from .labels import Source
from .plan import Plan, Split, option
from .resize import Transform, resize_rule, transforms_of

__all__ = ["plan_ocr"]

_LISTS = ("SimpleDataSet", "MultiScaleDataSet", "TextDetDataset", "TextRecDataset", "MSTextRecDataset")
_RESIZE_KEYS = ("image_shape", "keep_ratio", "limit_side_len", "limit_type", "resize_long", "max_side_limit")
_OPERATORS = "ppocr/data/imaug/operators.py"


def plan_ocr(config: Config, plan: Plan, splits: Sequence[str]) -> None:
    plan.use_gpu = bool(config.get("Global.use_gpu"))
    distilled = [f"Architecture.Models.{name}" for name in config.get("Architecture.Models", dict, {})]
    models = [
        (config.get(f"{m}.Backbone.name", str, "?"), config.get(f"{m}.Neck.name", str, ""))
        for m in distilled or ["Architecture"]
    ]
    task = config.get("Architecture.model_type", str) or config.get(
        f"{(distilled or ['Architecture'])[0]}.model_type", str
    )
    plan.model = f"{task} model, {' and '.join(dict.fromkeys(backbone for backbone, _ in models))}"
    # Distilled models run one after the other, so the largest sets the peak.
    network = max((text_detector(*model) for model in models), key=lambda net: net.cpu) if task == "det" else None
    if network and not network.known:
        plan.caveat = " This network is not known, so this is the cautious case."
    for name in splits:
        if split := _split(config, plan, name, network):
            plan.splits.append(split)


def _split(config: Config, plan: Plan, name: str, network: Network | None) -> Split | None:
    section = name.title()
    dataset = f"{section}.dataset"
    kind = config.get(f"{dataset}.name", str)
    if kind is None:
        return None
    if kind not in (*_LISTS, "LMDBDataSet"):
        message = f"{dataset} is a {kind}, which is not supported, so it was not scanned."
        plan.findings.append(Finding("unsupported", "info", message, "paddle-memsafe scan --images DIR"))
        return None
    images = str(config.get(f"{dataset}.data_dir", (str, int), ""))
    transforms = transforms_of(config.get(f"{dataset}.transforms", list, []), f"{config.path}: {dataset}.transforms")
    names = {transform for transform, _ in transforms}
    files = config.get(f"{dataset}.label_file_list", (list, str), [])
    form = "ocr-det" if "DetLabelEncode" in names else "ocr-rec"
    delimiter = config.get(f"{dataset}.delimiter", str) or "\t"
    sources = [Source(form, images, str(file), delimiter) for file in ([files] if isinstance(files, str) else files)]
    shared = config.get(f"{section}.loader.use_shared_memory", default=True)
    split = Split(
        name,
        [Source("lmdb", images)] if kind == "LMDBDataSet" else sources,
        labels_key=f"{dataset}.label_file_list",
        images_key=f"{dataset}.data_dir",
        batch=max(1, config.get(f"{section}.loader.batch_size_per_card", int, 1)),
        border_maps="MakeBorderMap" in names,
        workers=config.get(f"{section}.loader.num_workers", int, 0),
        shared_memory_key=f"{section}.loader.use_shared_memory" if shared else None,
        planes=7 if "MakeBorderMap" in names else 3,
    )
    if network or "RecResizeImg" in names:
        effective = [(op, _as_applied(config, plan, op, options)) for op, options in transforms]
        split.resize = resize_rule(effective, True, config.path)
    if network and name == "eval":
        split.network = network
        key = f"{dataset}.transforms"
        split.resize_fix = lambda side: _with_resize(key, transforms, {"limit_side_len": side, "limit_type": "max"})
    _check_resize_keys(config, plan, f"{dataset}.transforms", transforms)
    if name == "train" and config.get("Train.sampler.name") == "MultiScaleSampler":
        _check_sampler(config, plan, split)
    return split


def _as_applied(config: Config, plan: Plan, name: str, options: Mapping[str, Any]) -> Mapping[str, Any]:
    if name != "DetResizeForTest":
        return options
    options = {**options, **config.get("Global", dict, {})}  # the trainer passes Global to every transform
    limits_sides = config.trainer_has(_OPERATORS, "max_side_limit")
    if limits_sides is None:
        plan.caveat += " PaddleOCR's version is unknown, so no max_side_limit is assumed: the cautious case."
    limit = options.pop("max_side_limit", 4000)
    return {**options, "max_side_limit": limit} if limits_sides else options


def _with_resize(key: str, transforms: Sequence[Transform], options: Mapping[str, Any]) -> str:
    """`-o` cannot reach into a list, so the whole list is given."""
    return option(
        key, [{name: dict(options if name == "DetResizeForTest" else own) or None} for name, own in transforms]
    )


def _check_resize_keys(config: Config, plan: Plan, key: str, transforms: Sequence[Transform]) -> None:
    given = dict(transforms).get("DetResizeForTest", {})
    meant, reasons = {}, []
    for name, value in given.items():
        if name in _RESIZE_KEYS:
            meant[name] = value
        elif name not in config.get("Global", dict, {}):
            near = difflib.get_close_matches(str(name), _RESIZE_KEYS, 1, 0.6)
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
        meant = {k: v for k, v in meant.items() if k != rule and (k, rule) != ("limit_type", "limit_side_len")}
    if reasons:
        fix, details = plan.with_options(_with_resize(key, transforms, meant))
        message = f"DetResizeForTest {', and '.join(reasons)}. In the file, its options should be {meant}."
        plan.findings.append(Finding("ignored-setting", "warning", message, fix, details=details))


def _check_sampler(config: Config, plan: Plan, split: Split) -> None:
    first = config.get("Train.sampler.first_bs", int, 128)
    if first > split.batch:
        fix, details = plan.with_options(f"Train.sampler.first_bs={split.batch}")
        message = f"batch_size_per_card is {split.batch}, but the sampler ignores it and uses first_bs, {first}."
        plan.findings.append(Finding("ignored-setting", "warning", message, fix, details=details))
    split.batch = first
    scale = config.get("Train.sampler.scales", list, [[320, 48]])[:1]
    size = [*scale[0]][::-1] if scale and isinstance(scale[0], list) else scale * 2
    split.resize = resize_rule([("RecResizeImg", {"image_shape": [3, *size]})], True, config.path)
