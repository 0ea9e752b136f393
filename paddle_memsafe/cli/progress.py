"""Shows how far the reading of label files has come."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ..log import log
from ..scan.checks.splits import Progress
from ..scan.labels import LabelFormat, Source

__all__ = ["progress_display"]

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress_display(verb: str) -> Iterator[Progress]:
    """A bar on a terminal. Elsewhere, as in a job's log, a line every ten seconds."""
    if not sys.stderr.isatty():
        yield _progress_lines(verb)
        return
    from rich import progress
    from rich.console import Console

    columns = verb, progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn()
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        tasks: dict[Source | None, progress.TaskID] = {None: bar.add_task("", total=None)}

        def update(source: Source, done: int) -> None:
            if source not in tasks:
                bar.remove_task(tasks.popitem()[1])
                tasks[source] = bar.add_task("", total=_lines_in(source))
            bar.update(tasks[source], completed=done)

        yield update


def _progress_lines(verb: str) -> Progress:
    last_line = time.monotonic()

    def update(source: Source, done: int) -> None:
        nonlocal last_line
        if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            log.info(f"{verb.lower()} {source.labels or source.images}: {done:,} samples so far")

    return update


def _lines_in(source: Source) -> int | None:
    """Other formats are streamed with no total, and their bar pulses."""
    if not source.format.is_one_file or source.format in (LabelFormat.COCO, LabelFormat.MMOCR):
        return None
    with source.text.path.open("rb") as file:
        return sum(block.count(b"\n") for block in iter(lambda: file.read(1 << 20), b""))
