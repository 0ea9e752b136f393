"""Configs of tools that have no frontend. They are named, with what to scan in their place."""

from __future__ import annotations

import os

from ...errors import MemSafeError
from ...shell import own_shell
from ..config import Config

__all__ = ["refuse_foreign_config"]


def refuse_foreign_config(config: Config) -> None:
    if config.get("Global.mode") and config.get("Global.model") and not config.get("Architecture"):
        root = str(config.get("Global.dataset_dir", default="DIR"))
        if "OCR" in str(config.get("Global.model")):
            images, labels = root, os.path.join(root, "val.txt")
        else:
            images, labels = os.path.join(root, "images"), os.path.join(root, "annotations", "instance_val.json")
        raise MemSafeError(
            f"{config.path} is a PaddleX config, which holds no network or transforms. Give -c the config.yaml that "
            f"PaddleX writes into its output folder, or scan the data alone: {_scan(images, '--labels', labels)}"
        )
    if config.values.keys() & {"_base_", "train_dataset", "val_dataset"}:
        root = config.get("val_dataset.dataset_root") or config.get("train_dataset.dataset_root") or "DIR"
        raise MemSafeError(
            f"{config.path} is a PaddleSeg config, whose models are not estimated. "
            f"Its image files can be checked with: {_scan(str(root))}"
        )


def _scan(images: str, *more: str) -> str:
    return own_shell().line(["paddle-memsafe", "scan", "--images", images, *more])
