"""A scan as a page."""

from __future__ import annotations

from collections import Counter

import numpy as np

from ..scan.scanner import Scan
from ..sizes import format_bytes
from .page import Chart, Page

__all__ = ["scan_page"]


def scan_page(scan: Scan) -> Page:
    plan, limits = scan.plan, scan.limits
    facts = [("Model", f"{plan.trainer}, {plan.model}" if plan.trainer else plan.model)]
    if plan.trainer:
        guards = ", ".join(
            f"{key}={plan.guard(key)}" for key in ("paste" if "Det" in plan.trainer else "oversize", "targets")
        )
        protected = f"{guards}, once started by paddle-memsafe run, enable() or memsafe.yml"
        facts.append(
            ("Guards", protected if plan.guard("enable") != "off" else "none: the config has no active memsafe block")
        )
    facts.append(("Budget", f"{format_bytes(limits.budget)} on the {limits.device.upper()} ({limits.origin})"))
    charts, splits = [], []
    for split in scan.splits:
        peaks = np.sort(split.memory.peaks)[::-1]
        peak = int(peaks[0]) if len(peaks) else 0
        guarded = +split.memory.guarded
        height, width = split.memory.largest
        text = f"{split.samples:,} samples" + (f", up to {width}x{height}" if width else "")
        text += f"; estimated peak {format_bytes(peak)}" if peak else ""
        text += "".join(f"; {count:,} fit thanks to {key}={plan.guard(key)}" for key, count in guarded.items())
        facts.append((split.name.title(), text))
        splits.append({"name": split.name, "samples": split.samples, "peak": peak, "guarded": dict(guarded)})
        if peak:
            rows = np.column_stack([np.arange(len(peaks) + 1).repeat(2)[1:-1], peaks.repeat(2)])
            title = f"Predicted memory of each {split.name} sample"
            charts.append(Chart(title, "samples, largest first", {"estimate": rows}, ("budget", limits.budget)))

    counts = Counter(finding.severity for finding in scan.findings)
    tally = " and ".join(f"{counts[s]:,} {s}{'s' * (counts[s] > 1)}" for s in ("error", "warning") if counts[s])
    if counts["error"]:
        verdict = f"Not ready to run: {tally}."
    else:
        verdict = f"No failure predicted; {tally}." if tally else "No problem found."
    data = {"device": limits.device, "budget": limits.budget, "splits": splits}
    return Page(
        "paddle-memsafe scan" + (f": {plan.command[1]}" if plan.trainer else ""),
        verdict,
        scan.findings,
        facts,
        charts,
        data,
    )
