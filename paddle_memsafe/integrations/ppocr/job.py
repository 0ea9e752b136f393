"""What PaddleOCR is doing in this process."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ...errors import log, printable
from ...monitor.board import Board
from .. import patching, state
from ..watching import Watch, tell_supervisor
from .coverage import check_model

__all__ = ["Job", "Tally", "job"]

_NAMED = 10
_EVENTS = {
    "replaced": "could not be loaded, so the loader counted another sample twice",
    "cut off": "had more text regions than PostProcess.max_candidates, which drops the rest",
}


@dataclass
class Tally:
    """Whatever could have moved the metric, in one evaluation or one inference run."""

    images: int = 0
    samples: dict[str, dict[str, None]] = field(default_factory=dict)
    """By event, in order: `tiled`, `capped`, `replaced` and `cut off`."""
    board: Board | None = None
    """Where loader workers post theirs."""

    def add(self, event: str, sample: object) -> None:
        self.samples.setdefault(event, {})[f"image {self.images}" if sample is None else str(sample)] = None

    def collect(self) -> None:
        for note in self.board.news() if self.board else ():
            if note["type"] == "tally":
                self.add(note["event"], note["sample"])

    def say(self) -> None:
        """Through the trainer's logger, so that it stands beside the metric in train.log too."""
        self.collect()
        tiled, capped = (len(self.samples.get(event, ())) for event in ("tiled", "capped"))
        lines = [f"{self.images} images: {tiled} tiled, {capped} capped (scaled down)"] if self.images else []
        for event, text in _EVENTS.items():
            if names := list(self.samples.get(event, ())):
                more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
                lines.append(f"{len(names)} sample(s) {text}: {', '.join(names[:_NAMED])}{more}")
        trainers = logging.getLogger("ppocr")
        for line in lines:
            trainers.info("[memsafe] %s", printable(line)) if trainers.handlers else log.info(line)


@dataclass
class Job:
    watch: Watch = field(default_factory=lambda: Watch("PaddleOCR"))
    config: Mapping[str, Any] = field(default_factory=dict)
    training: dict[str, Any] | None = None
    """The arguments of `train`, while it runs."""
    evaluating: bool = False
    inferring: bool = False
    epoch: int | None = None
    tally: Tally = field(default_factory=Tally)

    @property
    def save_dir(self) -> str | None:
        save_dir: str | None = self.config.get("Global", {}).get("save_model_dir")
        return save_dir

    def where(self) -> tuple[str, int | None]:
        return "eval" if self.evaluating else "train", self.epoch

    def configure(self, config: Mapping[str, Any]) -> None:
        self.config = config
        patching.catch_up()
        state.set_config(config.get("memsafe"))
        state.announce("PaddleOCR", "oversize", "targets", "preflight", "monitor")
        tell_supervisor(self.save_dir)
        check_model(config)


job = Job()
state.on_reset.append(job.__init__)  # type: ignore[misc]
