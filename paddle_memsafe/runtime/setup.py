"""Describes what this process runs with: its command, its settings and the guards that are really in place."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping

from ..diagnose.evidence import Evidence
from ..monitor.command import users_command
from ..records.lines import Setup
from ..settings import Settings
from .core import Runtime, current
from .patching import Patch

__all__ = ["TrainerConfig", "live_evidence", "setup_of"]


class TrainerConfig:
    """Get it with `Runtime.state`."""

    values: Mapping[str, str] = {}
    """The keys that bear on memory, from the last config that a trainer has read."""


def setup_of(runtime: Runtime, settings: Settings | None = None) -> Setup:
    """With these `settings`, by default the calling thread's. A guard whose setting is off is not in place."""
    chosen = settings or runtime.layers.settings()

    def by_guard(patches: Iterable[Patch]) -> dict[str, list[str]]:
        targets: dict[str, set[str]] = {}
        for patch in patches:
            if patch.guard and chosen.is_on(patch.guard.setting):
                targets.setdefault(patch.guard.value, set()).add(patch.name)
        return {guard: sorted(names) for guard, names in targets.items()}

    command, applied = users_command(), runtime.patcher.applied()
    available = {patch.guard for patch in applied if patch.guard}
    return Setup(
        protecting=runtime.is_protecting,
        settings=chosen.as_text(),
        guards_in_place=by_guard(applied),
        guards_left_out=by_guard(runtime.patcher.refused()),
        guards_off=sorted(guard.value for guard in available if not chosen.is_on(guard.setting)),
        config=runtime.state(TrainerConfig).values,
        typed=list(command.words) if command else [],
        typed_settings=command.settings if command else {},
        typed_variables=list(command.variables) if command else [],
        typed_restarts=command.restarts if command else 0,
    )


def live_evidence(trainer: str) -> Evidence:
    """For `diagnose.reruns`, which words a change as the user's whole command."""
    return Evidence.of_process(trainer, sys.argv, setup=setup_of(current()))
