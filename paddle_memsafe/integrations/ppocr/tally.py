"""Counts whatever could have moved a metric, for the line beside it."""

from __future__ import annotations

import logging
from collections import defaultdict

from ...log import log, printable
from ...sizes import counted
from ...terms import SampleName, Term

__all__ = ["Event", "Tally"]

_MAX_NAMED = 10


class Event(Term):
    TILED = "tiled"
    CAPPED = "capped"
    REPLACED = "replaced"
    CUT_OFF = "cut off"


_EXPLANATIONS = {
    Event.REPLACED: "could not be loaded, so the loader counted another sample twice",
    Event.CUT_OFF: "had more text regions than PostProcess.max_candidates, which drops the rest",
}


class Tally:
    """For one evaluation or one inference run. It is only written and printed: no decision depends on it."""

    def __init__(self) -> None:
        self.images = 0
        self._samples: dict[Event, dict[str, None]] = defaultdict(dict)

    def add(self, event: Event, sample: SampleName | None) -> None:
        self._samples[event][f"image {self.images}" if sample is None else str(sample)] = None

    def lines(self) -> list[str]:
        capped = self._samples[Event.CAPPED].keys()
        tiled = self._samples[Event.TILED].keys() - capped  # an image that was both counts as capped
        lines = []
        if self.images:
            lines.append(f"{counted(self.images, 'image')}: {len(tiled)} tiled, {len(capped)} capped (scaled down)")
        for event, explanation in _EXPLANATIONS.items():
            if names := list(self._samples[event]):
                more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
                lines.append(f"{counted(len(names), 'sample')} {explanation}: {', '.join(names[:_MAX_NAMED])}{more}")
        return lines

    def log(self) -> None:
        """Through the trainer's logger if it has one, so that the lines stand beside the metric in train.log too."""
        trainer_log = logging.getLogger("ppocr")
        for line in self.lines():
            if trainer_log.handlers:
                trainer_log.info("[memsafe] %s", printable(line))
            else:
                log.info(line)
