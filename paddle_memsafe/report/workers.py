"""What a report calls each record of a run: a rank of a training, or a worker of a service."""

from __future__ import annotations

from collections import Counter

from ..diagnose.runs import Run
from ..records.reader import Record
from ..sizes import counted
from ..terms import RunState

__all__ = ["name_of", "state_of_workers"]


def name_of(record: Record) -> str:
    return f"worker {record.header.pid}" if record.header.service else f"rank {record.header.rank}"


def state_of_workers(run: Run) -> str:
    states = Counter(worker.state for worker in run.ranks)
    parts = [f"{states[state]} {state}" for state in RunState if states[state]]
    return f"The service has records of {counted(len(run.ranks), 'worker')}: {', '.join(parts)}."
