"""The last line of `report`: how a run ended, what was found, and what the record does and does not cover."""

from __future__ import annotations

from collections import Counter

from ..diagnose.runs import Run
from ..diagnose.trends import STEPS_TO_SEE_A_LEAK
from ..findings import worst_first
from ..records.lines import SUPERVISOR
from ..sizes import counted
from ..terms import Code, Phase, RunState, Series, Severity
from .workers import name_of, state_of_workers

__all__ = ["verdict_of"]

_ENDINGS = {
    RunState.RUNNING: "is still going",
    RunState.FINISHED: "finished",
    RunState.FAILED: "failed",
    RunState.STOPPED: "was stopped",
    RunState.KILLED: "was killed",
}
_SECONDS_TO_SEE_A_LEAK = 240  # from outside it skips a minute of start-up, then counts each second as a step


def verdict_of(run: Run) -> str:
    worst = run.worst
    sentences = [state_of_workers(run) if run.has_workers else f"The run {_ENDINGS[worst.state]}."]
    problems = [finding.code for finding in worst_first(run.findings) if finding.severity != Severity.INFO]
    if problems:
        sentences.append(f"Found: {', '.join(dict.fromkeys(problems))}.")
    if not any(finding.severity == Severity.ERROR for finding in run.findings):
        sentences += _unexplained_failures(run)
    covered, gaps = _covered(run), _gaps(run)
    if covered:
        sentences.append(f"Covered: {covered}." if problems else f"Nothing was found in what was covered: {covered}.")
    else:
        sentences.append("No memory reading was recorded.")
    if gaps:
        sentences.append(f"Not covered: {'; '.join(gaps)}.")
    if run.has_workers:
        sentences.append(f"Worst: {name_of(worst)}.")
    elif len(run.ranks) > 1:
        sentences.append(f"Worst rank: {worst.header.rank}.")
    return " ".join(sentences)


def _unexplained_failures(run: Run) -> list[str]:
    sentences = []
    for rank in run.ranks:
        if rank.state is RunState.FAILED:
            subject = name_of(rank).capitalize() if len(run.ranks) > 1 else "It"
            if rank.error:
                sentences.append(f"{subject} raised {rank.error.partition(':')[0]}.")
            else:
                sentences.append(f"{subject} ended with an error that is not recorded; try paddle-memsafe explain LOG.")
    return sentences


def _has_series(run: Run, *keys: Series) -> bool:
    return any(key in rank.series for rank in run.ranks for key in keys)


def _covered(run: Run) -> str | None:
    if not any(rank.series for rank in run.ranks):
        return None
    memory = "host and GPU memory" if _has_series(run, Series.GPU, Series.CARD_USED) else "host memory"
    steps: Counter[str] = Counter()
    for rank in run.ranks:
        steps.update(rank.steps)
    if not steps:
        return f"{memory}, sampled over time"
    return f"{memory} in {' and '.join(counted(count, f'{phase} step') for phase, count in steps.items())}"


def _gaps(run: Run) -> list[str]:
    gaps = [f"rank {', '.join(map(str, run.missing_ranks))}, whose record is missing"] if run.missing_ranks else []
    if run.has_workers:
        gaps.append("workers that made no call, and old ones whose records were pruned")
    if any(rank.incomplete for rank in run.ranks):
        gaps.append("the time after the record could no longer be written")
    if not any(rank.steps for rank in run.ranks):
        gaps.append("single steps and samples")
    if not _has_series(run, Series.GPU, Series.CARD_USED):
        gaps.append("GPU memory")
    if not _long_enough_for_a_leak(run):
        is_service = any(rank.header.service for rank in run.ranks)
        gaps.append(f"leaks, which need {'more calls' if is_service else 'a longer run outside evaluation'}")
    return gaps


def _long_enough_for_a_leak(run: Run) -> bool:
    if any(finding.code == Code.LEAK for finding in run.findings):
        return True
    for rank in run.ranks:
        if rank.header.source == SUPERVISOR and rank.seconds >= _SECONDS_TO_SEE_A_LEAK:
            return True
        if any(count >= STEPS_TO_SEE_A_LEAK for phase, count in rank.steps.items() if phase != Phase.EVAL):
            return True
    return False
