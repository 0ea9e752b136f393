"""Presents the evidence to a trainer's own rules and advice, which cannot import this package."""

from __future__ import annotations

import ntpath
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ..terms import Phase, Protection
from ..trainers.cases import Case
from ..words import NO_CONFIG, OPTION_FLAGS, config_in, split_at_options
from . import reruns
from .evidence import Evidence
from .programs import launcher_of

__all__ = ["case_of", "dry_run", "find_outliers", "list_largest", "no_help_from"]


def case_of(evidence: Evidence) -> Case:
    program = evidence.program
    return Case(
        command=_Command(evidence),
        words=evidence.words,
        program=program.name,
        is_deployed=program.is_deployed,
        is_launched=launcher_of(evidence.words) is not None,
        shortage=evidence.shortage,
        trace=evidence.trace,
        phase=evidence.phase,
        is_training_run=evidence.is_training_run,
        shape=evidence.shape,
        boxes=evidence.boxes,
        config=evidence.config,
        settings=evidence.setup.settings if evidence.setup else None,
        live=evidence.live,
        shell=evidence.shell,
    )


def dry_run(evidence: Evidence) -> str:
    return reruns.command_of(evidence).line("dry-run")


def find_outliers(evidence: Evidence) -> str:
    """The `scan` command for this program's data."""
    if evidence.program.scan:
        return evidence.program.scan
    if evidence.in_guarded_trainer and evidence.phase != Phase.PREDICT:
        return _scan_of_config(evidence)
    is_path = isinstance(evidence.sample, str) and "://" not in evidence.sample
    paths = ntpath if evidence.shell.is_on_windows else posixpath
    folder = paths.dirname(str(evidence.sample)) if is_path else ""
    return evidence.shell.line(["paddle-memsafe", "scan", "--images", folder or "DIR"])


def _scan_of_config(evidence: Evidence) -> str:
    """`Finding.for_command` fills in the config and what follows `-o`, but it knows no other flag for options."""
    flags, config = evidence.program.option_flags, config_in(evidence.words)
    options = split_at_options(evidence.words, flags).options
    if flags == OPTION_FLAGS or config == NO_CONFIG or not options:
        return f"paddle-memsafe scan -c {NO_CONFIG}"
    return evidence.shell.line(["paddle-memsafe", "scan", "-c", config, "-o", *options])


def list_largest(evidence: Evidence) -> str:
    return f"To list the largest images: {find_outliers(evidence)}"


def no_help_from(guard: Protection, evidence: Evidence) -> str:
    """A sentence for the reason, where switching the guard on is no fix. Otherwise an empty string."""
    if reruns.with_guard(evidence, guard) or evidence.failed_inside_a_guard:
        return ""
    return f" No guard covers the code that failed, so the {guard.setting} setting cannot help."


@dataclass(frozen=True)
class _Command:
    """See `trainers.cases.Command`."""

    evidence: Evidence

    def value_of(self, flag: str) -> str | None:
        return reruns.command_of(self.evidence).value_of(flag)

    def options(self) -> Mapping[str, str]:
        return reruns.command_of(self.evidence).options(self.evidence.program.option_flags)

    def with_flags(self, flags: Mapping[str, str]) -> str | None:
        return reruns.with_flags(self.evidence, flags)

    def with_options(self, options: Mapping[str, object]) -> str | None:
        return reruns.with_options(self.evidence, options)

    def with_guard(self, guard: Protection) -> str | None:
        return reruns.with_guard(self.evidence, guard)

    def with_words(self, *words: str) -> str:
        command = reruns.command_of(self.evidence)
        return replace(command, words=[*command.words, *words]).line()

    def dry_run(self) -> str:
        return dry_run(self.evidence)

    def scan(self) -> str:
        return find_outliers(self.evidence)

    def list_largest(self) -> str:
        return list_largest(self.evidence)

    def no_help_from(self, guard: Protection) -> str:
        return no_help_from(guard, self.evidence)
