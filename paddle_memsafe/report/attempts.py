"""The attempts of a run under `--restarts`, as one page."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..diagnose.runs import Run
from ..diagnose.trends import duration
from ..findings import Finding
from ..sizes import counted
from ..terms import Severity
from .page import Page
from .runs import run_page

__all__ = ["attempts_page"]


def attempts_page(attempts: Sequence[Run]) -> Page:
    """The last attempt's page, with the endings, findings and charts of the earlier ones."""
    pages = [run_page(run) for run in attempts]
    last, restarts = pages[-1], _number(attempts[-1]) - 1
    if restarts < 1:
        return last
    earlier = [_survived(finding, _number(run)) for run in attempts[:-1] for finding in run.findings]
    verdict = f"The run had {counted(restarts, 'restart')}."
    if codes := dict.fromkeys(finding.code for finding in earlier if finding.severity != Severity.INFO):
        verdict += f" Found in earlier attempts: {', '.join(codes)}."
    verdict += f" In the last attempt: {last.verdict}"
    facts = [(f"Attempt {_number(run)}", _summary(run)) for run in attempts]
    charts = []
    for run, page in zip(attempts, pages):
        for chart in page.charts:
            marks = chart.marks if page is last else [(x, _survived(found, _number(run))) for x, found in chart.marks]
            charts.append(replace(chart, title=f"{chart.title}, attempt {_number(run)}", marks=marks))
    data = {**last.data, "attempts": [{"attempt": _number(run), **page.data} for run, page in zip(attempts, pages)]}
    return Page(last.title, verdict, [*last.findings, *earlier], [*last.facts, *facts], charts, data)


def _number(run: Run) -> int:
    return run.worst.header.attempt


def _summary(run: Run) -> str:
    worst = run.worst
    steps = "".join(f", {counted(count, f'{phase} step')}" for phase, count in worst.steps.items())
    return f"{worst.state}; {duration(worst.seconds)}{steps}"


def _survived(finding: Finding, attempt: int) -> Finding:
    """An error that a restart followed did not end the run, so it counts as a warning."""
    severity = Severity.WARNING if finding.severity == Severity.ERROR else finding.severity
    message, details = f"Attempt {attempt}: {finding.message}", {**finding.details, "attempt": attempt}
    return replace(finding, severity=severity, message=message, details=details)
