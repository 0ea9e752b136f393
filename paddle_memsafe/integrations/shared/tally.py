"""Counts whatever could have moved a metric, for the line beside it."""

from __future__ import annotations

import logging
from collections import defaultdict

from ...guards.oversize import Adjustment
from ...log import log, printable
from ...sizes import counted
from ...terms import SampleName, Term

__all__ = ["Event", "Tally"]

_MAX_NAMED = 10


class Event(Term):
    BANDED = Adjustment.BANDED.value
    TILED = Adjustment.TILED.value
    CAPPED = Adjustment.CAPPED.value
    REPLACED = "replaced"
    CUT_OFF = "cut off"


_EXPLANATIONS = {
    Event.TILED: "ran in tiles, which is not exact",
    Event.CAPPED: "ran scaled down, which is not exact",
    Event.REPLACED: "could not be loaded, so the loader counted another sample twice",
    Event.CUT_OFF: "had more text regions than PostProcess.max_candidates, which drops the rest",
}


class Tally:
    """For one evaluation or one inference run. It is only written and printed: no decision depends on it."""

    def __init__(self) -> None:
        self._images = 0
        self._batch = 1
        self._samples: dict[Event, dict[str, int]] = defaultdict(dict)
        """For each event, the images that it stands for, by the name of the first."""

    @property
    def has_events(self) -> bool:
        return any(self._samples.values())

    def count_batch(self, images: int) -> None:
        self._images += images
        self._batch = images

    def add(self, event: Event, sample: SampleName | None, images: int = 1) -> None:
        self._samples[event][f"image {self._images}" if sample is None else str(sample)] = images

    def add_adjustment(self, adjustment: Adjustment, sample: SampleName | None) -> None:
        """For the batch that was last counted."""
        if adjustment is not Adjustment.NONE:
            self.add(Event(adjustment.value), sample, self._batch)

    def lines(self) -> list[str]:
        samples = dict(self._samples)
        for event in (Event.BANDED, Event.TILED):  # an image that the loader had capped counts as capped
            capped = samples.get(Event.CAPPED, {})
            samples[event] = {name: count for name, count in samples.get(event, {}).items() if name not in capped}
        counts = {event: sum(samples.get(event, {}).values()) for event in Event}
        tiled, capped_count = counts[Event.TILED], counts[Event.CAPPED]
        lines = []
        if self._images:
            lines.append(
                f"{counted(self._images, 'image')}: {tiled} tiled, {capped_count} capped (scaled down), "
                f"{max(0, self._images - tiled - capped_count)} exact ({counts[Event.BANDED]} in bands)"
            )
        for event, explanation in _EXPLANATIONS.items():
            if names := list(samples.get(event, ()))[:_MAX_NAMED]:
                more = f" and {counts[event] - len(names)} more" if counts[event] > len(names) else ""
                lines.append(f"{counted(counts[event], 'sample')} {explanation}: {', '.join(names)}{more}")
        return lines

    def log(self, logger_name: str) -> None:
        """Through the trainer's logger if it has one, so that the lines stand beside the metric in its log file too."""
        trainer_log = logging.getLogger(logger_name)
        for line in self.lines():
            if trainer_log.handlers:
                trainer_log.info("[memsafe] %s", printable(line))
            else:
                log.info(line)
