"""What a trainer's `programs` module is told of a failure, and what it may answer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ..findings import Suspect
from ..shell import Shell
from ..shortages import Shortage
from ..terms import Cause, Protection
from ..traces import Trace

__all__ = ["LARGE_IMAGE", "Case", "Command", "Verdict", "choices", "deployed_guard", "offer"]

LARGE_IMAGE = "The likely cause is an image that reaches the network at too large a size."


class Command(Protocol):
    """The user's command. Each `with_` method gives the line to paste, or None if the change would change nothing."""

    def value_of(self, flag: str) -> str | None:
        """What follows that flag of the script."""

    def options(self) -> Mapping[str, str]:
        """The keys of the config that the command sets."""

    def with_flags(self, flags: Mapping[str, str]) -> str | None:
        """Each flag has its values, separated by spaces, or an empty string."""

    def with_options(self, options: Mapping[str, object]) -> str | None: ...

    def with_guard(self, guard: Protection) -> str | None: ...

    def with_words(self, *words: str) -> str:
        """With these words at its end."""

    def dry_run(self) -> str: ...

    def scan(self) -> str: ...

    def list_largest(self) -> str:
        """A line of a fix, which offers `scan`."""

    def no_help_from(self, guard: Protection) -> str:
        """A sentence for the reason, where switching the guard on is no fix. Otherwise an empty string."""


@dataclass(frozen=True)
class Case:
    """The fields are those of `diagnose.evidence.Evidence`, where they have the same name."""

    command: Command
    words: Sequence[str]
    """Empty if the command is not known. `command` is then a guess."""
    program: str
    """The name of the `Program` that failed."""
    is_deployed: bool
    is_launched: bool
    """Whether the command is a `Launcher`'s, and not the trainer's own."""
    shortage: Shortage
    trace: Trace
    phase: str | None
    is_training_run: bool
    shape: Sequence[int] | None
    boxes: int | None
    config: Mapping[str, str]
    settings: Mapping[str, str] | None
    """The toolkit's, or None if it was not running."""
    live: bool
    shell: Shell


class Verdict(NamedTuple):
    cause: Cause
    reason: str
    fix: str
    suspects: Sequence[Suspect] = ()


def deployed_guard(case: Case) -> str | None:
    """How to guard a model that is called from Python. None if it was guarded, or cannot be."""
    guard = case.command.with_guard(Protection.LARGE_INPUTS)
    if guard and not case.words and case.settings is None:
        return "call paddle_memsafe.enable() before the models are loaded."
    return guard


def offer(purpose: str, how: str | None) -> str | None:
    """One choice of a fix, or None if there is no way to make it."""
    return how and f"{purpose}: {how}"


def choices(*lines: str | None) -> str:
    return "\n".join(filter(None, lines))
