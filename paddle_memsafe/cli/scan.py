"""`paddle-memsafe scan`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ..report.scans import scan_page
from ..scan.labels import Source
from ..scan.scanner import find_limits, make_plan, run_plan
from .output import emit


def main(args: argparse.Namespace) -> int:
    plan = make_plan(args.config, args.opt, args.images, args.labels, args.split)
    limits = find_limits(plan, args.budget, args.device)
    with _progress_bar() as progress:
        scan = run_plan(plan, limits, progress)
    inputs = [args.config, *(source.labels for split in plan.splits for source in split.sources)]
    return emit(scan_page(scan), args, filter(None, inputs))


@contextmanager
def _progress_bar() -> Iterator[Callable[[Source, int], None]]:
    if not sys.stderr.isatty():
        yield lambda *_: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = "Scanning", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        tasks: dict[Source | None, Any] = {None: bar.add_task("", total=None)}

        def update(source: Source, done: int) -> None:
            if source not in tasks:
                bar.remove_task(tasks.popitem()[1])
                tasks[source] = bar.add_task("", total=_lines_in(source))
            bar.update(tasks[source], completed=done)

        yield update


def _lines_in(source: Source) -> int | None:
    """Other formats are streamed with no total, and their bar pulses."""
    if not source.labels or source.format in ("coco", "mmocr", "lmdb"):
        return None
    with open(source.labels, "rb") as file:
        return sum(block.count(b"\n") for block in iter(lambda: file.read(1 << 20), b""))
