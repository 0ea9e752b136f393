"""A scan as a page."""

from __future__ import annotations

from collections import Counter

import numpy as np

from ..findings import Finding
from ..scan.checks.estimates import Site
from ..scan.checks.splits import SplitResult
from ..scan.scanner import Scan
from ..settings import Settings
from ..sizes import counted, format_bytes
from ..terms import Severity
from .page import Chart, Page

__all__ = ["scan_page"]

# A scan prices parts of a step, so no figure is shown without the part that it stands for.
_WORK = {
    Site.NETWORK: "the network",
    Site.DECODING: "decoding and preparing a page",
    Site.PASTE: "pasting masks",
    Site.BORDER_MAP: "a border map alone",
    Site.TRUTH_MASKS: "ground-truth masks alone",
    Site.MATCHING: "label assignment alone",
}
_BOUNDED = {"oversize": "the network's memory", "paste": "the masks", "targets": "the targets"}


def scan_page(scan: Scan) -> Page:
    spec, limits = scan.spec, scan.limits
    facts = [("Model", f"{spec.trainer}, {spec.model}" if spec.trainer else spec.model)]
    if spec.is_protected and spec.guard_keys:
        guards = ", ".join(f"{key}={spec.guard(key)}" for key in spec.guard_keys)
        facts.append(("Guards", f"{guards}, once started by paddle-memsafe run, enable() or memsafe.yml"))
    elif _has_trainer(scan) and not spec.is_protected:
        facts.append(("Guards", "none: these are the costs without protection"))
    facts.append(("Budget", f"{format_bytes(limits.budget)} on the {limits.device.upper()} ({limits.origin})"))

    charts, splits = [], []
    for split in scan.splits:
        facts.append((split.name.title(), _summary(split, scan)))
        peak = {"peak": split.peak, "peak_of": split.peak_site and split.peak_site.name.lower().replace("_", "-")}
        splits.append({"name": split.name, "samples": split.samples, **peak, "guarded": dict(split.guarded)})
        if split.peak_site:
            peaks = np.sort(split.peaks)[::-1]
            stairs = np.column_stack([np.arange(len(peaks) + 1).repeat(2)[1:-1], peaks.repeat(2)])
            title = f"Predicted memory of each {split.name} sample (the largest is {_WORK[split.peak_site]})"
            charts.append(Chart(title, "samples, largest first", {"estimate": stairs}, ("budget", limits.budget)))

    title = f"paddle-memsafe scan: {spec.command.config}" if spec.trainer else "paddle-memsafe scan"
    data = {"device": limits.device, "budget": limits.budget, "splits": splits, "not_examined": scan.not_examined}
    return Page(title, _verdict(scan), scan.findings, facts, charts, data)


def _has_trainer(scan: Scan) -> bool:
    """A pipeline file has none: its models are exported."""
    return bool(scan.spec.trainer) and not all(split.is_exported for split in scan.spec.splits)


def _summary(split: SplitResult, scan: Scan) -> str:
    text = counted(split.samples, "sample")
    if split.pdf_pages:
        text += f" ({counted(split.pdf_pages, 'PDF page')})"
    height, width = split.largest_image
    if width:
        text += f", up to {width}x{height}"
    if split.peak_site:
        text += f"; an estimated {format_bytes(split.peak)} for {_WORK[split.peak_site]}"
    for key, count in split.guarded.items():
        text += f"; {key}={scan.spec.guard(key)} bounds {_BOUNDED[key]} for {counted(count, 'sample')}"
    return text


def _needs_only_defaults(finding: Finding) -> bool:
    """Whether its fix only switches on a guard that `run` has by default."""
    defaults = Settings()
    return any(finding.details.get("options") == [f"memsafe.{key}={getattr(defaults, key)}"] for key in _BOUNDED)


def _verdict(scan: Scan) -> str:
    counts = Counter(finding.severity for finding in scan.findings)
    tally = " and ".join(counted(counts[kind], kind) for kind in (Severity.ERROR, Severity.WARNING) if counts[kind])
    if counts[Severity.ERROR]:
        verdict = f"Not ready to run: {tally}."
        errors = [finding for finding in scan.findings if finding.severity == Severity.ERROR]
        if scan.spec.settings is None and all(map(_needs_only_defaults, errors)):
            verdict += " To fix that, train with paddle-memsafe run."
    elif tally:
        verdict = f"No failure predicted in what was examined; {tally}."
    else:
        verdict = "No problem found in what was examined."
    if scan.not_examined:
        verdict += f" Not estimated or read: {'; '.join(scan.not_examined)}."
    return f"{verdict} paddle-memsafe dry-run measures the steps." if _has_trainer(scan) else verdict
