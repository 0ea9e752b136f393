"""A recorded run as a page."""

from __future__ import annotations

import time
from typing import Any

from ..diagnose.runs import Run
from ..diagnose.trends import duration
from ..masking import masked_words
from ..records.lines import GuardUse, Setup
from ..records.reader import Record
from ..settings import Settings
from ..sizes import counted, format_bytes
from ..terms import Guard, Protection, Series
from .page import Chart, Page
from .run_verdict import verdict_of
from .workers import name_of

__all__ = ["run_page"]

_CHARTS = {
    "GPU memory": (
        Series.CARD_LIMIT,
        {
            Series.GPU: "allocated",
            Series.GPU_RESERVED: "reserved",
            Series.CARD_USED: "whole card",
            Series.CARD_OTHERS: "other processes",
        },
    ),
    "Host memory": (
        Series.HOST_LIMIT,
        {
            Series.RSS: "process",
            Series.WORKERS: "workers (private)",
            Series.CPU: "Paddle tensors",
            Series.HOST_USED: "whole host or container, less page cache",
        },
    ),
}
_GUARD_WORDS: dict[str, tuple[str, str]] = {
    Guard.PASTED: ("step", "pasted masks in bounded memory"),
    Guard.BANDED: ("input", "ran in bands, which is exact"),
    Guard.TILED: ("input", "ran in tiles, which is not exact"),
    Guard.CAPPED: ("input", "ran scaled down, which is not exact"),
    Guard.ASSIGNED: ("label assignment", "ran in chunks"),
    Guard.RECOMPUTED: ("step", "recomputed activations"),
    Guard.OFFLOADED: ("step", "kept activations in host memory"),
    Guard.BORDER_MAP: ("border map", "had a huge polygon bounded"),
    Guard.TRUTH_MASKS: ("large sample", "had masks drawn one at a time"),
}
_PROTECTION_WORDS: dict[str, str] = {
    Protection.MASKS: "mask pasting",
    Protection.LARGE_INPUTS: "large inputs",
    Protection.ASSIGNMENT: "label assignment",
    Protection.BORDER_MAP: "border maps",
    Protection.TRUTH_MASKS: "ground-truth masks",
    Protection.RECOMPUTE: "recompute",
    Protection.OFFLOAD: "offloading",
}


def run_page(run: Run) -> Page:
    worst, several = run.worst, len(run.ranks) > 1
    facts = [
        ("Command", worst.header.shell.line(masked_words(worst.header.command)) or "unknown"),
        ("Started", time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(worst.header.time))),
    ]
    facts += _setup_facts(worst.setup)
    for rank in run.ranks:
        prefix = f"{name_of(rank)} " if several else ""
        steps = "".join(f", {counted(count, f'{phase} step')}" for phase, count in rank.steps.items())
        facts.append(((prefix + "run").capitalize(), f"{rank.state}; {duration(rank.seconds)}{steps}"))
        facts.append(((prefix + "peak").capitalize(), _peaks(rank)))
        facts += [((prefix + "guard").capitalize(), _guard_text(use)) for use in rank.guards.values()]
    if run.other_files:
        facts.append(("Other records", f"{run.other_files} in this folder; give a file's path to see its run"))

    charts = [chart for rank in sorted(run.ranks, key=lambda r: r is not worst) for chart in _charts(rank, several)]
    data = {"state": worst.state, "worst_rank": worst.header.rank, "ranks": [_summary(rank) for rank in run.ranks]}
    data["missing_ranks"] = run.missing_ranks
    return Page(f"paddle-memsafe report: {worst.path.name}", verdict_of(run), run.findings, facts, charts, data)


def _setup_facts(setup: Setup | None) -> list[tuple[str, str]]:
    if setup is None:
        return [("Guards in place", "not recorded")]
    in_place = ", ".join(_PROTECTION_WORDS.get(guard, guard) for guard in setup.guards_in_place)
    facts = [("Guards in place", in_place or ("none" if setup.protecting else "none; the run was only watched"))]
    for guard, targets in setup.guards_left_out.items():
        facts.append(("Not in place", f"{_PROTECTION_WORDS.get(guard, guard)}, in {', '.join(targets)}"))
    defaults = Settings().as_text()
    if changed := [f"{key}={value}" for key, value in setup.settings.items() if value != defaults.get(key)]:
        facts.append(("Settings", f"{', '.join(changed)}; the others at their defaults"))
    return facts


def _peaks(rank: Record) -> str:
    parts = []
    for label, key, limit in (
        ("GPU", Series.GPU, Series.CARD_LIMIT),
        ("card", Series.CARD_USED, Series.CARD_LIMIT),
        ("process", Series.RSS, Series.RLIMIT),
        ("workers", Series.WORKERS, None),
        ("host", Series.HOST_USED, Series.HOST_LIMIT),
        ("under memory.high", Series.HIGH_USED, Series.HIGH_LIMIT),
        ("committed", Series.COMMIT_USED, Series.COMMIT_LIMIT),
        ("page cache", Series.HOST_CACHE, None),
    ):
        if peak := rank.peak(key):
            most = rank.peak(limit) if limit else None
            parts.append(f"{label} {format_bytes(peak)}" + (f" of {format_bytes(most)}" if most else ""))
    return ", ".join(parts) or "nothing recorded"


def _guard_text(use: GuardUse) -> str:
    noun, deed = _GUARD_WORDS.get(use.guard, ("call", use.guard))
    return f"{counted(use.count, noun)} {deed}; saved an estimated {format_bytes(use.saved)} on the largest"


def _time_unit(length: float) -> tuple[str, int]:
    """The unit that suits a run of `length` seconds, and the seconds in it."""
    if length > 3 * 3600:
        return "hours", 3600
    if length > 5 * 60:
        return "minutes", 60
    return "seconds", 1


def _charts(rank: Record, several: bool) -> list[Chart]:
    unit, seconds = _time_unit(rank.seconds)
    phases = [(start / seconds, name) for start, name in rank.phases]
    marks = [(finding.details["t"] / seconds, finding) for finding in rank.findings if "t" in finding.details]
    charts = []
    for title, (limit_key, labels) in _CHARTS.items():
        if limit_key == Series.HOST_LIMIT and rank.peak(Series.RLIMIT):  # then the process's own size is what counts
            limit_key, labels = Series.RLIMIT, {key: label for key, label in labels.items() if key != Series.HOST_USED}
        lines = {label: rank.series[key] / (seconds, 1) for key, label in labels.items() if rank.peak(key)}
        limit = rank.peak(limit_key)
        title += f", {name_of(rank)}" if several else ""
        charts.append(Chart(title, unit, lines, ("limit", limit) if limit else None, phases, marks))
    return charts


def _summary(rank: Record) -> dict[str, Any]:
    return {
        "rank": rank.header.rank,
        **({"worker": rank.header.pid} if rank.header.service else {}),
        "file": str(rank.path),
        "state": rank.state,
        "seconds": rank.seconds,
        "steps": rank.steps,
        "peaks": {key: rank.peak(key) for key in rank.series},
        "guards": [use.to_json() for use in rank.guards.values()],
        "guards_in_place": rank.setup and rank.setup.guards_in_place,
        "guards_left_out": rank.setup and rank.setup.guards_left_out,
        "settings": rank.setup and rank.setup.settings,
    }
