"""What PaddleOCR is doing: its config, which belongs to the process, and its loops, which belong to a thread."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any

from ...monitor.channel import Channel
from ...monitor.messages import InputCapped, SampleReplaced
from ...runtime import current
from ...runtime.layers import ConfigBlock
from ...runtime.loop import Loop, Position, announce_trainer
from ...terms import Phase
from ...trainers.ppocr import TRAINER
from ..shared.tally import Event, Tally
from ..shared.trainer_loops import loop_for
from .coverage import check_model

__all__ = ["OcrRun", "configure", "ocr_run"]


class _Process:
    def __init__(self) -> None:
        self.config: Mapping[str, Any] = {}
        """The last one that PaddleOCR has read."""


class OcrRun(threading.local):
    """Each thread sees its own attributes."""

    def __init__(self) -> None:
        self.phase: Phase | None = None
        """Of the innermost loop that is running."""
        self.training_config: Mapping[str, Any] | None = None
        """Set while `train` runs."""
        self.epoch: int | None = None
        self.tally = Tally()
        self.capped_by_loader: dict[str, InputCapped] = {}
        """The samples that the loader has already scaled down, by name."""
        self.cap_scale: tuple[float, float] | None = None
        """By how much the network's last input was scaled down. The post-processing takes it."""
        self._channel: Channel | None = None

    @property
    def config(self) -> Mapping[str, Any]:
        return self.training_config or current().state(_Process).config

    @property
    def save_dir(self) -> str | None:
        save_dir: str | None = self.config.get("Global", {}).get("save_model_dir")
        return save_dir

    @property
    def loop(self) -> Loop:
        return loop_for(TRAINER)

    def position(self) -> Position:
        return Position(self.phase or Phase.TRAIN, self.epoch)

    def start_tally(self) -> None:
        self.tally, self.capped_by_loader = Tally(), {}
        self._channel = self._channel or Channel.shared()
        self._channel.receive()  # what was sent during earlier evaluations

    def read_loader_messages(self) -> None:
        for message in self._channel.receive() if self._channel else ():
            if isinstance(message, InputCapped) and message.origin == current().origin():
                self.capped_by_loader[message.sample] = message
                self.tally.add(Event.CAPPED, message.sample)
            elif isinstance(message, SampleReplaced) and message.origin == current().origin():
                self.tally.add(Event.REPLACED, message.sample)


def ocr_run() -> OcrRun:
    return current().state(OcrRun)


def configure(config: Mapping[str, Any]) -> None:
    """Take the `memsafe` block of a config that PaddleOCR has read."""
    runtime = current()
    runtime.state(_Process).config = config
    runtime.patcher.apply_pending()
    runtime.layers.set_config(ConfigBlock(config.get("memsafe")))
    announce_trainer(
        TRAINER.name, ("oversize", "targets", "preflight", "monitor"), ocr_run().save_dir, _keys_for_fixes(config)
    )
    check_model(config)


def _keys_for_fixes(config: Mapping[str, Any]) -> dict[str, object]:
    training = config.get("Train") or {}
    loader = training.get("loader") or {}
    return {
        "batch_size": loader.get("batch_size_per_card"),
        "first_bs": (training.get("sampler") or {}).get("first_bs"),
        "workers": loader.get("num_workers"),
        "use_amp": (config.get("Global") or {}).get("use_amp"),
    }
