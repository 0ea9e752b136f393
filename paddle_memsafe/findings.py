"""What the scanner, the monitor and the log reader all produce."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from .log import is_on_screen, log
from .masking import MASK, masked, masked_data
from .shell import Shell, own_shell
from .terms import Code, DeviceKind, Place, Severity
from .words import NO_CONFIG, config_in, split_at_options

__all__ = [
    "FORMAT",
    "SEVERITIES",
    "Finding",
    "Suspect",
    "leak_on",
    "log_finding",
    "with_finding",
    "worst_first",
]

FORMAT = 1
"""The version of the JSON output and of run records."""
SEVERITIES: tuple[str, ...] = tuple(Severity)


class Suspect(NamedTuple):
    """A likely cause of a failure whose evidence does not decide, and the check that settles it."""

    cause: str
    reason: str
    check: str


@dataclass(frozen=True)
class Finding:
    """One problem. docs/findings.md lists the codes."""

    code: str
    severity: str
    message: str
    fix: str
    sample: str | int | None = None
    """A path, else a data set index."""
    bytes: int | None = None
    """Predicted or observed."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """Further keys of the JSON form."""

    @property
    def suspects(self) -> list[Suspect]:
        """The likeliest comes first. Most findings have none."""
        return [Suspect(*(one[key] for key in Suspect._fields)) for one in self.details.get("suspects", ())]

    def with_suspects(self, suspects: Sequence[Suspect]) -> Finding:
        listed = {"suspects": [suspect._asdict() for suspect in suspects]} if suspects else {}
        return replace(self, details={**self.details, **listed})

    def to_json(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _KEYS} | dict(self.details)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Finding:
        """The reverse of `to_json`. Raises ValueError if `data` is not a finding."""
        if not all(isinstance(data.get(key), kinds) for key, kinds in _KEYS.items()):
            raise ValueError("a finding lacks a key, or has one of the wrong type")
        if data["severity"] not in SEVERITIES or not 0 <= (data.get("bytes") or 0) < 1 << 200:
            raise ValueError("a finding's severity or size is out of range")
        suspects = data.get("suspects", [])
        if not isinstance(suspects, list) or not all(map(_is_suspect, suspects)):
            raise ValueError("a finding's suspects are malformed")
        details = {key: value for key, value in data.items() if key not in _KEYS}
        return cls(**{key: data.get(key) for key in _KEYS}, details=details)  # type: ignore[arg-type]

    def for_command(self, words: Sequence[str], shell: Shell | None = None) -> Finding:
        """With the config that this command line names in place of the fix's `CONFIG`. A `scan` gets its `-o` too."""
        shell, config = shell or own_shell(), ["-c", config_in(words)]
        options = split_at_options(words).options if config_in(words) != NO_CONFIG else []
        scan = shell.line(["paddle-memsafe", "scan", *config, *(["-o", *options] if options else [])])

        def filled(text: str) -> str:
            text = text.replace(f"paddle-memsafe scan -c {NO_CONFIG}", scan)
            return text.replace(f"-c {NO_CONFIG}", shell.line(config))

        suspects = [one._replace(check=filled(one.check)) for one in self.suspects]
        return replace(self, fix=filled(self.fix)).with_suspects(suspects)

    def masked(self) -> Finding:
        """Without the secrets that its commands may hold, for whatever is stored or passed on."""
        fix, details = masked(self.fix), masked_data(self.details)
        if fix != self.fix or details.get("suspects") != self.details.get("suspects"):
            fix += f"\nPut your own value in place of {MASK}."
        cleaned = replace(self, message=masked(self.message), fix=fix, sample=masked_data(self.sample), details=details)
        return self if cleaned == self else cleaned  # a million findings may share their details

    def __str__(self) -> str:
        sample = "" if self.sample is None else f" [{self.sample}]"
        lines = [f"{self.code}{sample}: {self.message}"]
        for rank, suspect in enumerate(self.suspects, 1):
            lines += [f"  {rank}. {suspect.reason}", f"     Check: {suspect.check}"]
        return "\n".join([*lines, f"  Fix: {self.fix}".replace("\n", "\n       ")])


_KEYS: dict[str, Any] = {
    "code": str,
    "severity": str,
    "sample": (str, int, type(None)),
    "bytes": (int, type(None)),
    "message": str,
    "fix": str,
}


def _is_suspect(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in Suspect._fields)


def leak_on(device: DeviceKind, findings: Iterable[Finding]) -> Finding | None:
    """The first `leak` warning about that device's memory."""
    places = [place for place in Place if place.device is device]
    warnings = (found for found in findings if found.code == Code.LEAK and found.severity != Severity.INFO)
    return next((found for found in warnings if found.details.get("place") in places), None)


def with_finding(findings: Iterable[Finding], new: Finding) -> list[Finding]:
    """A `leak` finding replaces the earlier ones about the same growth. An `info` that is withdrawn leaves nothing."""
    growth = new.details.get("growth")
    kept = [found for found in findings if growth is None or found.details.get("growth") != growth]
    return kept if new.details.get("withdrawn") == Severity.INFO else [*kept, new]


def log_finding(finding: Finding) -> None:
    levels: dict[str, int] = {Severity.ERROR: logging.ERROR, Severity.WARNING: logging.WARNING}
    log.log(levels.get(finding.severity, logging.INFO), "%s", finding if is_on_screen(sys.stderr) else finding.masked())


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: (SEVERITIES.index(finding.severity), -(finding.bytes or 0)))
