"""What is to be scanned, and the model that it is scanned against."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import yaml

from ..costs import MaskHead, Network
from ..findings import Finding
from ..settings import Settings
from .labels import Source
from .resize import Size

__all__ = ["Plan", "Split", "option"]


@dataclass
class Split:
    """One data set and its loader. Checks whose fields are unset do not apply to it."""

    name: str
    sources: Sequence[Source]
    labels_key: str | None = None
    """The config key that names the label files."""
    images_key: str | None = None
    resize: Callable[[Size], Size] | None = None
    resize_fix: Callable[[int], str] | None = None
    """The `-o` word that limits the input's long side."""
    batch: int = 1
    network: Network | None = None
    head: MaskHead | None = None
    instances: int = 100
    border_maps: bool = False
    mask_size: Callable[[Size], Size] | None = None
    """The size at which `Poly2Mask` draws, if it is used."""
    masks_boundable: bool = False
    workers: int = 0
    shared_memory_key: str | None = None
    """Set if batches travel through /dev/shm."""
    planes: int = 3
    """Float32 values that a sample carries for each input pixel."""


@dataclass
class Plan:
    trainer: str | None
    model: str
    splits: list[Split]
    settings: Settings | None = None
    """None for a stock run."""
    use_gpu: bool | None = None
    command: Sequence[str] = ("-c", "CONFIG")
    findings: list[Finding] = field(default_factory=list)
    caveat: str = ""
    """Said after each prediction that rests on the cautious case."""

    def guard(self, key: str) -> str:
        """The value of a setting in this run."""
        return str(getattr(self.settings, key)) if self.settings and self.settings.enable else "off"

    def with_options(self, *options: str, protected: bool = False) -> tuple[str, dict[str, Any]]:
        """A fix that adds `-o` words to the training command, and its details."""
        if protected and self.settings and not self.settings.enable:
            options = ("memsafe.enable=true", *options)
        words = [*self.command, *([] if "-o" in self.command else ["-o"]), *options]
        launcher = "paddle-memsafe run" if protected or self.guard("enable") != "off" else "python"
        evaluate = " --eval" if self.trainer == "PaddleDetection" else ""
        return f"{launcher} tools/train.py{evaluate} {shlex.join(words)}", {"options": list(options)}


def option(key: str, value: Any) -> str:
    """A `-o` word."""
    text = yaml.safe_dump([_plain(value)], default_flow_style=True, width=1 << 30, sort_keys=False, allow_unicode=True)
    return f"{key}={text.strip()[1:-1]}"


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, (list, tuple)) else value
