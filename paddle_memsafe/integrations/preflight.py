"""The `preflight` setting: scans a running trainer's data before its first step."""

from __future__ import annotations

import os
import sys
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import MemSafeError, log, warn_once
from ..findings import config_in
from ..scan.config import Config
from ..scan.labels import Source
from ..scan.planning import plan_for_config
from ..scan.scanner import find_limits, run_plan
from . import state, watching

__all__ = ["preflight"]

_SHOWN = 3
_MOST_SECONDS = 120  # for each label file: training should not wait on millions of samples at every start


def preflight(values: dict[str, Any], package: str, splits: Sequence[str], datasets: Sequence[Any] = ()) -> None:
    """Scan on rank 0. What the active guards handle is not reported."""
    if not state.active("preflight")() or int(os.environ.get("PADDLE_TRAINER_ID") or 0):
        return
    settings, path = state.settings(), config_in(sys.argv)
    log.info("preflight: scanning the data (memsafe.preflight=off skips this)")
    started: dict[Source, float] = {}

    def out_of_time(source: Source, done: int) -> bool:
        late = time.monotonic() - started.setdefault(source, time.monotonic()) > _MOST_SECONDS
        if late:
            log.info(f"preflight: only the first {done:,} samples of {source.labels or source.images} were scanned")
        return late

    try:
        root = Path(next(iter(sys.modules[package].__path__))).parent
        plan = plan_for_config(Config(values, path, trainer_root=root), splits, settings)
        device = "gpu" if sys.modules["paddle"].get_device().startswith("gpu") else "cpu"
        lmdbs = [entry for dataset in datasets for entry in getattr(dataset, "lmdb_sets", {}).values()]
        for source in (source for split in plan.splits for source in split.sources):
            source.stores.update({os.path.realpath(entry["dirpath"]): entry["env"] for entry in lmdbs})
        scan = run_plan(plan, find_limits(plan, None, device), out_of_time)
    except Exception as error:  # whatever the scanner makes of it, the trainer may still be able to run
        warn_once(f"preflight was skipped: {error}")
        return
    counts: Counter[str] = Counter()
    for finding in scan.findings:
        counts[finding.code] += 1
        if counts[finding.code] <= _SHOWN:
            stops = settings.preflight == "error" or finding.severity != "error"
            watching.report(finding if stops else replace(finding, severity="warning"))
    tally = ", ".join(f"{count:,} {code}" for code, count in counts.items())
    result = (
        f"{tally}; paddle-memsafe scan -c {path} lists them" if tally else "no problem that the guards do not handle"
    )
    log.info(f"preflight: {sum(split.samples for split in scan.splits):,} samples, {result}")
    if settings.preflight == "error" and any(finding.severity == "error" for finding in scan.findings):
        raise MemSafeError(f"preflight found errors ({tally}); mend them, or set memsafe.preflight=warn")
