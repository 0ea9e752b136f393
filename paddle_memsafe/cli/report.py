"""`paddle-memsafe report`."""

from __future__ import annotations

import argparse
from pathlib import Path

from .flags import add_outputs

SUMMARY = "summarise a recorded run"
EXAMPLE = "report output/memsafe --html report.html"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log_dir", metavar="LOG_DIR", help="a folder of records (its newest run), or one record")
    add_outputs(parser)


def main(args: argparse.Namespace) -> int:
    from ..diagnose.runs import load_attempts
    from ..report.attempts import attempts_page
    from .output import emit

    attempts = load_attempts(Path(args.log_dir))
    return emit(attempts_page(attempts), args, [rank.path for run in attempts for rank in run.ranks])
