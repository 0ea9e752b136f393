"""What a command has to say, apart from how it is shown."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..findings import FORMAT, SEVERITIES, Finding, worst_first
from ..masking import masked, masked_data
from ..terms import Severity

__all__ = ["Chart", "Page"]


@dataclass(frozen=True)
class Chart:
    """Bytes against time, steps or rank."""

    title: str
    x_label: str
    lines: Mapping[str, np.ndarray]
    """Rows of x and bytes, by label."""
    limit: tuple[str, float] | None = None
    phases: Sequence[tuple[float, str]] = ()
    marks: Sequence[tuple[float, Finding]] = ()


@dataclass(frozen=True)
class Page:
    title: str
    verdict: str
    findings: Sequence[Finding]
    facts: Sequence[tuple[str, str]] = ()
    charts: Sequence[Chart] = ()
    data: Mapping[str, Any] = field(default_factory=dict)
    """Further keys of the JSON form."""

    @property
    def severity(self) -> str:
        """That of the worst finding; `info` if there is none."""
        return min((finding.severity for finding in self.findings), key=SEVERITIES.index, default=Severity.INFO)

    def masked(self) -> Page:
        """Without secrets. A command in a fix, a log or a record of an earlier release may hold one."""
        charts = [replace(chart, marks=[(x, found.masked()) for x, found in chart.marks]) for chart in self.charts]
        findings = [finding.masked() for finding in self.findings]
        facts = [(name, masked(value)) for name, value in self.facts]
        return Page(masked(self.title), masked(self.verdict), findings, facts, charts, masked_data(self.data))

    def groups(self) -> list[list[Finding]]:
        """Findings by code and severity, the worst first."""
        groups: dict[tuple[str, str], list[Finding]] = {}
        for finding in worst_first(self.findings):
            groups.setdefault((finding.code, finding.severity), []).append(finding)
        return list(groups.values())

    def json_parts(self) -> Iterator[str]:
        """The JSON form, a finding to a line and a line at a time."""
        yield json.dumps({"format": FORMAT, "verdict": self.verdict, **self.data})[:-1] + ', "findings": ['
        for index, finding in enumerate(worst_first(self.findings)):
            yield ("," if index else "") + "\n" + json.dumps(finding.to_json())
        yield "\n]}\n"
