"""Makes a plan from a config, or from a folder with none."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence

from ..costs import MASK_HEADS, text_detector
from ..errors import MemSafeError
from ..findings import Finding
from ..settings import Settings
from .config import Config
from .detection import plan_detection
from .labels import Source, detect_format
from .ocr import plan_ocr
from .plan import Plan, Split
from .resize import resize_rule

__all__ = ["plan_for_config", "plan_for_folder"]


def plan_for_config(config: Config, splits: Sequence[str], settings: Settings | None = None) -> Plan:
    """`settings` are those of a running trainer; otherwise the config's `memsafe` block decides."""
    if settings is None and ("memsafe" in config.values or "memsafe_hook" in config.values):
        try:
            settings = Settings.of(config.values.get("memsafe"))
        except MemSafeError as error:
            raise MemSafeError(f"{config.path}: {error}") from None
    command = ["-c", config.path, *(["-o", *config.options] if config.options else [])]
    plan = Plan("PaddleOCR" if config.is_ocr else "PaddleDetection", "", [], settings, command=command)
    (plan_ocr if config.is_ocr else plan_detection)(config, plan, splits)
    if not plan.splits:
        reasons = [finding.message for finding in plan.findings if finding.code == "unsupported"]
        nothing = f"it names no {' or '.join(splits)} data set of PaddleDetection or PaddleOCR"
        raise MemSafeError(f"{config.path}: {' '.join(reasons) or nothing}")
    for path, habits in config.habits.items():
        for habit in habits:
            if habit == "GBK" or (habit == "UTF-16" and not config.is_ocr):
                name = shlex.quote(str(path))
                fix = f"iconv -f {habit} -t UTF-8 {name} > {name}.utf8 && mv {name}.utf8 {name}"
                message = f"This config is saved as {habit}, which {plan.trainer} cannot read on Linux."
                plan.findings.append(Finding("bad-config", "warning", message, fix, str(path)))
    return plan


def plan_for_folder(images: str, labels: str | None) -> Plan:
    """With no config the model is unknown, so the data is held against the heaviest stock model that fits its labels."""
    if not os.path.isdir(images):
        raise MemSafeError(f"{images} is not a folder")
    form = detect_format(images, labels)
    split = Split("data", [Source(form, images, labels)])
    models = []
    if form in ("folder", "coco"):
        split.head = MASK_HEADS["MaskPostProcess"]
        models.append("Mask R-CNN")
    if form in ("folder", "ocr-det", "mmocr", "mmocr-lines"):
        split.network, split.resize = text_detector("", ""), resize_rule([("DetResizeForTest", {})], True, "")
        models.append("PP-OCR's server detector")
    split.border_maps = form in ("coco", "ocr-det", "mmocr", "mmocr-lines")
    model = f"unknown; the cautious case is {' or '.join(models)}" if models else "unknown; only the files are checked"
    return Plan(None, model, [split], caveat=" With no config the model is unknown, so this is the cautious case.")
