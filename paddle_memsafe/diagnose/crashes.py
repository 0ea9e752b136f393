"""The finding for a process that Windows ended with a crash code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..findings import Finding
from ..records.lines import Step
from ..terms import Cause, Code, SampleName, Series, Severity
from .advice import CHECK_THE_INSTALL, choices, dry_run, find_outliers, record_next_run
from .crash_codes import Crash, MemoryLink
from .deaths import last_moments, with_likely_causes
from .evidence import Evidence
from .last_sizes import was_nearly_full
from .reruns import command_of
from .system_tools import how_it_ended, more_host_memory

__all__ = ["process_crashed"]

_OTHER_CAUSES = "Paddle can crash like this when Windows refuses it memory, but a faulty library or driver does too."


def process_crashed(
    evidence: Evidence,
    crash: Crash,
    step: Step | None,
    memory: Mapping[Series, int],
    loading: Sequence[SampleName] = (),
    leak: Finding | None = None,
) -> Finding:
    """The arguments are those of `process_killed`. Memory is named as the cause only if the code or the sizes show it."""
    message, sample = last_moments(f"The process crashed with {crash}", step, memory, loading)
    is_full = was_nearly_full(memory)
    is_memory = crash.link is MemoryLink.CERTAIN or (crash.link is MemoryLink.POSSIBLE and bool(is_full))
    details = {"cause": Cause.PROCESS_CRASHED, "crash_code": crash.hex, "points_to_memory": is_memory}
    finding = Finding(Code.PROCESS_CRASHED, Severity.ERROR, message, "", sample, memory.get(Series.RSS), details)
    if is_memory:
        return _for_lack_of_memory(finding, crash, evidence, leak)
    checks = [_show_the_line(evidence), f"To check the installation: {CHECK_THE_INSTALL}", how_it_ended(evidence)]
    if crash.link is MemoryLink.NONE:
        return replace(finding, message=f"{message} That code does not mean a lack of memory.", fix=choices(*checks))
    if is_full is None:
        doubt = "No sizes are known, so nothing shows whether memory ran out."
        checks += [] if evidence.live else [record_next_run(evidence)]
    else:
        doubt = "These sizes show no lack of memory. They would not show one huge request that was refused."
    checks.append(f"To look for an input that is far too large: {find_outliers(replace(evidence, sample=sample))}")
    if evidence.in_guarded_trainer and evidence.is_training_run:
        checks.append(f"To measure what the steps need: {dry_run(evidence)}")
    return replace(finding, message=f"{message} {_OTHER_CAUSES} {doubt}", fix=choices(*checks))


def _for_lack_of_memory(finding: Finding, crash: Crash, evidence: Evidence, leak: Finding | None) -> Finding:
    reason = "Memory was nearly full, so most likely Windows refused an allocation."
    if crash.link is MemoryLink.CERTAIN:
        reason = "That code means that host memory ran out."
    if leak:
        message, details = f"{finding.message} {reason} A leak had been reported.", {"cause": Cause.LEAK}
        return replace(finding, message=message, fix=leak.fix, details={**finding.details, **details})
    finding = with_likely_causes(replace(finding, message=f"{finding.message} {reason}"), evidence)
    return replace(finding, fix=choices(finding.fix, more_host_memory(evidence)))


def _show_the_line(evidence: Evidence) -> str:
    """Python then prints a traceback as it crashes."""
    command = command_of(evidence)
    variables = list(dict.fromkeys([*command.variables, "PYTHONFAULTHANDLER=1"]))
    return f"To see the line that crashes: {replace(command, variables=variables).line()}"
