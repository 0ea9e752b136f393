"""`paddle-memsafe report`."""

from __future__ import annotations

import argparse
from contextlib import suppress
from pathlib import Path

from .flags import add_outputs

SUMMARY = "summarise a recorded run"
EXAMPLE = "report output/memsafe --html report.html"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "log_dir", metavar="LOG_DIR", help="a folder of records (its newest run or service), or one record"
    )
    add_outputs(parser)


def main(args: argparse.Namespace) -> int:
    from ..diagnose.runs import load_attempts
    from ..report.attempts import attempts_page
    from .output import emit

    attempts = load_attempts(_where_records_are(Path(args.log_dir)))
    return emit(attempts_page(attempts), args, [rank.path for run in attempts for rank in run.ranks])


def _where_records_are(location: Path) -> Path:
    """A service that cannot write in its working folder records in a temporary one."""
    from ..monitor.service_records import spare_folder

    if location.is_file() or any(location.glob("*.jsonl")) or any(location.glob("memsafe/*.jsonl")):
        return location
    with suppress(OSError):
        for spare in map(spare_folder, (location, location / "memsafe")):
            if spare.is_dir():
                return spare
    return location
