"""The `preflight` setting: scans a running trainer's data before its first step."""

from __future__ import annotations

import os
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from ...errors import MemSafeError
from ...log import log, warn_once
from ...monitor.command import run_command
from ...runtime import current, is_on
from ...scan.command import TrainerCommand
from ...scan.config import Config
from ...scan.frontends import describe, syntax_of
from ...scan.labels import Source
from ...scan.launch import Launch
from ...scan.scanner import Scan, find_limits, run_scan
from ...scan.spec import ScanSpec
from ...settings import Preflight
from ...sizes import counted
from ...terms import Severity
from ...trainers import Trainer
from ..frameworks.paddle.measuring import current_memory

__all__ = ["preflight", "scan_live"]

_SHOWN_PER_CODE = 3
_MAX_SECONDS = 120  # for each label file: training should not wait on millions of samples at every start


def preflight(trainer: Trainer, values: dict[str, Any], splits: Sequence[str], datasets: Sequence[Any] = ()) -> None:
    """Scan on rank 0, with the live config `values`. What the active guards handle is not reported.

    `datasets` may hold open LMDBs.
    """
    if not is_on("preflight") or int(os.environ.get("PADDLE_TRAINER_ID") or 0):
        return
    settings = current().layers.settings()
    log.info("preflight: scanning the data (the setting preflight=off skips this)")
    try:
        scan = scan_live(trainer, values, splits, datasets)
    except Exception as error:  # whatever the scanner makes of it, the trainer may still be able to run
        warn_once(f"preflight was skipped: {error}")
        return

    counts: Counter[str] = Counter()
    for finding in scan.findings:
        counts[finding.code] += 1
        if counts[finding.code] <= _SHOWN_PER_CODE:
            goes_on = finding.severity == Severity.ERROR and settings.preflight is not Preflight.ERROR
            current().reporter.report(replace(finding, severity=Severity.WARNING) if goes_on else finding)
    summary = ", ".join(f"{count:,} {code}" for code, count in counts.items())
    if summary:
        result = f"{summary}; {scan.spec.command.scan_line()} lists them"
    else:
        result = "no problem that the guards do not handle"
    samples = counted(sum(split.samples for split in scan.splits), "sample")
    log.info(f"preflight: {samples}, {result}. Not estimated or read: {'; '.join(scan.not_examined)}.")
    if settings.preflight is Preflight.ERROR and any(finding.severity == Severity.ERROR for finding in scan.findings):
        raise MemSafeError(f"preflight found errors ({summary}); mend them, or set memsafe.preflight=warn")


def scan_live(trainer: Trainer, values: dict[str, Any], splits: Sequence[str], datasets: Sequence[Any] = ()) -> Scan:
    """Scan the data of a trainer that is running. The arguments are those of `preflight`."""
    command = TrainerCommand.from_words(sys.argv, _own_launch(), syntax_of(trainer))
    spec = ScanSpec(trainer.name, settings=current().layers.settings(), command=command)
    root = Path(next(iter(sys.modules[str(trainer.package)].__path__))).parent  # its source tells its version
    describe(trainer, Config(values, spec.command.config, trainer_root=root), spec, splits)
    lmdbs = [entry for dataset in datasets for entry in getattr(dataset, "lmdb_sets", {}).values()]
    for split in spec.splits:
        for source in split.sources:
            source.open_lmdbs.update({os.path.realpath(entry["dirpath"]): entry["env"] for entry in lmdbs})
    started: dict[Source, float] = {}

    def is_out_of_time(source: Source, done: int) -> bool:
        return time.monotonic() - started.setdefault(source, time.monotonic()) > _MAX_SECONDS

    return run_scan(spec, find_limits(spec, None, None, current_memory()), is_out_of_time)


def _own_launch() -> Launch:
    """What the user typed before the script. Without `run`, only the launcher's own process knows that."""
    supervised = run_command()
    words = list(supervised.words) if supervised else []
    if not supervised and "PADDLE_TRAINER_ID" in os.environ:
        with suppress(psutil.Error):
            words = psutil.Process(os.getppid()).cmdline()[1:]
    script = next((index for index, word in enumerate(words) if [word] == sys.argv[:1]), 0)
    return Launch(
        python_words=words[:script] if words[:1] == ["-m"] else [],
        is_supervised=supervised is not None,
        settings=supervised.settings if supervised else {},
        keywords=list(current().layers.keywords()),
    )
