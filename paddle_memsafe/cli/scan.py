"""`paddle-memsafe scan`."""

from __future__ import annotations

import argparse
from dataclasses import replace

from ..report.scans import scan_page
from ..scan.scanner import find_limits, make_spec, run_scan
from ..terms import Code, Severity
from .output import emit
from .progress import progress_display


def main(args: argparse.Namespace) -> int:
    *dropped, options = args.opt or [[]]
    spec = make_spec(
        args.config,
        options,
        images=args.images,
        labels=args.labels,
        split=args.split,
        encoding=args.encoding,
        trainer_words=args.other_words,
    )
    if dropped:
        words = [word for group in dropped for word in group]
        message = f"The trainer keeps only the last -o, so it ignores {' '.join(words)}."
        joined = replace(spec, command=replace(spec.command, options=words))
        spec.add_finding(Code.IGNORED_SETTING, Severity.WARNING, message, joined.fix_with(*options))
    limits = find_limits(spec, args.budget, args.device)
    with progress_display("Scanning") as progress:
        scan = run_scan(spec, limits, progress)
    inputs = [args.config, *(source.labels for split in spec.splits for source in split.sources)]
    return emit(scan_page(scan), args, filter(None, inputs))
