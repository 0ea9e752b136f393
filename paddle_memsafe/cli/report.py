"""`paddle-memsafe report`."""

from __future__ import annotations

import argparse
from pathlib import Path

from ..diagnose.runs import load_run
from ..report.runs import run_page
from .output import emit


def main(args: argparse.Namespace) -> int:
    run = load_run(Path(args.log_dir))
    return emit(run_page(run), args, [rank.path for rank in run.ranks])
