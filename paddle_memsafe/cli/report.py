"""`paddle-memsafe report`."""

from __future__ import annotations

import argparse
from contextlib import suppress
from pathlib import Path

from ..errors import MemSafeError
from ..log import log
from .flags import add_outputs

SUMMARY = "summarise a recorded run"
EXAMPLE = "report output --html report.html"

_BELOW = ("memsafe/*.jsonl", "*/memsafe/*.jsonl", "*/*/memsafe/*.jsonl", "*/*/*/memsafe/*.jsonl")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "log_dir", metavar="LOG_DIR", help="a folder with records in or below it (the newest is read), or one record"
    )
    add_outputs(parser)


def main(args: argparse.Namespace) -> int:
    from ..diagnose.runs import load_attempts
    from ..report.attempts import attempts_page
    from .output import emit

    attempts = load_attempts(_where_records_are(Path(args.log_dir)))
    return emit(attempts_page(attempts), args, [rank.path for run in attempts for rank in run.ranks])


def _where_records_are(location: Path) -> Path:
    """Trainers record inside their save folders, such as `output/db_mv3/memsafe`.

    A service that cannot write in its working folder records in a temporary one.
    """
    from ..monitor.service_records import spare_folder

    if location.is_file() or any(location.glob("*.jsonl")):
        return location
    with suppress(OSError):
        for spare in map(spare_folder, (location, location / "memsafe")):
            if spare.is_dir() and not any(location.glob("memsafe/*.jsonl")):
                return spare
    if folders := _folders_below(location):
        if len(folders) > 1:
            log.info(f"reading {folders[0]}, the newest of {len(folders)} folders of records in {location}")
        return folders[0]
    if location.name == "memsafe" and not location.exists() and (folders := _folders_below(location.parent)):
        raise MemSafeError(f"{location}: no such folder or file; did you mean {folders[0]}?")
    return location


def _folders_below(location: Path) -> list[Path]:
    """Those that hold records. The one that was last written to comes first."""
    written = {}
    for path in (path for pattern in _BELOW for path in location.glob(pattern)):
        with suppress(OSError):  # a service may have just pruned it
            written[path] = path.stat().st_mtime
    return list(dict.fromkeys(path.parent for path in sorted(written, key=written.__getitem__, reverse=True)))
