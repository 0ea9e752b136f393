"""A pipeline file of PaddleX or PaddleOCR 3, held against the folder of pages that it will read."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import NamedTuple

from ....errors import MemSafeError
from ....input_costs import PADDLEX
from ....scan.config import Config
from ....scan.labels import LabelFormat, Source
from ....scan.resize import ResizeRule
from ....scan.spec import Fix, ScanSpec, Split
from ....shell import own_shell
from ...ppocr.frontend.transforms import TRANSFORMS
from .detectors import price_detector

__all__ = ["describe_pipeline"]

_RESIZE_DEFAULTS = {"limit_side_len": 960, "limit_type": "max", "max_side_limit": 4000}


class _Module(NamedTuple):
    key: str
    """Its dotted path in the file."""
    task: str
    model: str


def describe_pipeline(config: Config, spec: ScanSpec) -> None:
    """Only the text detector that reads whole pages is priced. It is the least deeply nested one."""
    if spec.images is None:
        line = own_shell().line(["paddle-memsafe", "scan", "-c", config.path, "--images", "DIR"])
        raise MemSafeError(f"{config.path} is a pipeline file, which names no data. Give the pages too: {line}")
    if not os.path.isdir(spec.images):
        raise MemSafeError(f"{spec.images} is not a folder")
    split = Split("data", [Source(LabelFormat.NONE, spec.images, has_pdfs=True)], is_exported=True, page_costs=PADDLEX)
    spec.splits.append(split)
    spec.model, spec.guard_keys = f"the {config.get('pipeline_name', str)} pipeline", ("oversize",)
    modules = sorted(_modules(config, ""), key=lambda module: module.key.count("."))
    # A seal pipeline has the same kind of detector, but gives it only the seals that it has cut out.
    detectors = (module for module in modules if module.task == "text_detection" and "seal" not in module.model)
    if detector := next(detectors, None):
        _price(config, spec, split, detector)
    if others := dict.fromkeys(module.model for module in modules if module is not detector):
        spec.not_examined.append(f"the memory of {', '.join(others)}")


def _modules(config: Config, prefix: str) -> Iterator[_Module]:
    for name in config.get(f"{prefix}SubModules", dict, {}):
        key = f"{prefix}SubModules.{name}"
        model = config.get(f"{key}.model_name", str, str(name)).strip()
        yield _Module(key, config.get(f"{key}.module_name", str, ""), model)
    for name in config.get(f"{prefix}SubPipelines", dict, {}):
        yield from _modules(config, f"{prefix}SubPipelines.{name}.")


def _price(config: Config, spec: ScanSpec, split: Split, detector: _Module) -> None:
    options = {key: config.get(f"{detector.key}.{key}", default=value) for key, value in _RESIZE_DEFAULTS.items()}
    if shape := config.get(f"{detector.key}.input_shape", list):
        options = {"image_shape": shape[1:]}
    spec.model += f", with {detector.model}, " + ", ".join(f"{key}={value}" for key, value in options.items())
    split.network = price_detector(detector.model, spec)
    split.resize = ResizeRule([("DetResizeForTest", options)], TRANSFORMS, f"{config.path}: {detector.key}")
    split.own_fix = lambda longest_side: Fix(
        "Call paddle_memsafe.enable() before you create the pipeline, or start your script with paddle-memsafe run. "
        f"To scale pages down instead, set limit_side_len: {longest_side} and limit_type: max under {detector.key}."
    )
