"""A recorded run as a page."""

from __future__ import annotations

import time
from typing import Any

from ..diagnose.runs import Rank, Run
from ..diagnose.trends import duration
from ..sizes import format_bytes
from .page import Chart, Page
from .run_verdict import verdict_of

__all__ = ["run_page"]

_CHARTS = {
    "GPU memory": (
        "card_limit",
        {"gpu": "allocated", "gpu_reserved": "reserved", "card_used": "whole card", "card_others": "other processes"},
    ),
    "Host memory": (
        "host_limit",
        {
            "rss": "process",
            "workers": "workers (private)",
            "cpu": "Paddle tensors",
            "host_used": "whole host or container, less page cache",
        },
    ),
}


def run_page(run: Run) -> Page:
    worst, several = run.worst, len(run.ranks) > 1
    command = worst.header.get("command")
    facts = [
        ("Command", " ".join(map(str, command)) if isinstance(command, list) else "unknown"),
        ("Started", time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(worst.header["time"]))),
    ]
    for rank in run.ranks:
        prefix = f"Rank {rank.header['rank']} " if several else ""
        steps = "".join(f", {count:,} {phase} steps" for phase, count in rank.steps.items())
        facts.append(((prefix + "run").capitalize(), f"{rank.state}; {duration(rank.seconds)}{steps}"))
        facts.append(((prefix + "peak").capitalize(), _peaks(rank)))
    if run.other_files:
        facts.append(("Other records", f"{run.other_files} in this folder; give a file's path to see its run"))

    charts = [chart for rank in sorted(run.ranks, key=lambda r: r is not worst) for chart in _charts(rank, several)]
    data = {"state": worst.state, "worst_rank": worst.header["rank"], "ranks": [_summary(rank) for rank in run.ranks]}
    data["missing_ranks"] = run.missing_ranks
    return Page(f"paddle-memsafe report: {worst.path.name}", verdict_of(run), run.findings, facts, charts, data)


def _peaks(rank: Rank) -> str:
    parts = []
    for label, key, limit in (
        ("GPU", "gpu", "card_limit"),
        ("card", "card_used", "card_limit"),
        ("process", "rss", "rlimit"),
        ("workers", "workers", ""),
        ("host", "host_used", "host_limit"),
        ("page cache", "host_cache", ""),
    ):
        if peak := rank.peak(key):
            most = rank.peak(limit)
            parts.append(f"{label} {format_bytes(peak)}" + (f" of {format_bytes(most)}" if most else ""))
    return ", ".join(parts) or "nothing recorded"


def _charts(rank: Rank, several: bool) -> list[Chart]:
    unit, seconds = (
        ("hours", 3600) if rank.seconds > 10_800 else ("minutes", 60) if rank.seconds > 300 else ("seconds", 1)
    )
    phases = [(start / seconds, name) for start, name in rank.phases]
    marks = [(finding.details["t"] / seconds, finding) for finding in rank.findings if "t" in finding.details]
    charts = []
    for title, (limit_key, labels) in _CHARTS.items():
        if limit_key == "host_limit" and rank.peak("rlimit"):  # then the process's own size is what counts
            limit_key, labels = "rlimit", {key: label for key, label in labels.items() if key != "host_used"}
        lines = {label: rank.series[key] / (seconds, 1) for key, label in labels.items() if rank.peak(key)}
        limit = rank.peak(limit_key)
        title += f", rank {rank.header['rank']}" if several else ""
        charts.append(Chart(title, unit, lines, ("limit", limit) if limit else None, phases, marks))
    return charts


def _summary(rank: Rank) -> dict[str, Any]:
    return {
        "rank": rank.header["rank"],
        "file": str(rank.path),
        "state": rank.state,
        "seconds": rank.seconds,
        "steps": rank.steps,
        "peaks": {key: rank.peak(key) for key in rank.series},
    }
