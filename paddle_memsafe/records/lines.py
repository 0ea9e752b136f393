"""The lines of a record. Each knows its `type` and its keys in JSON; the writer adds `t`, the time."""

from __future__ import annotations

import os
import socket
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, NamedTuple, Union

import psutil

from .. import __version__
from ..findings import FORMAT, Finding
from ..masking import masked_words
from ..shell import Shell, own_shell
from ..terms import Container, RunState, SampleName, Sizes, Term

__all__ = [
    "ATTEMPT_VARIABLE",
    "COMMAND_VARIABLE",
    "SUPERVISOR",
    "TOOL",
    "Done",
    "End",
    "Found",
    "Header",
    "Line",
    "LineType",
    "Pause",
    "Resume",
    "Setup",
    "Step",
    "Tick",
]

TOOL = "paddle_memsafe"
SUPERVISOR = "supervisor"
"""The `source` of a record that `run` wrote from outside the script."""
COMMAND_VARIABLE = "PADDLE_MEMSAFE_COMMAND"
"""Set for every process that `run` supervises. It holds the user's command."""
ATTEMPT_VARIABLE = "PADDLE_MEMSAFE_ATTEMPT"
"""Set under `run --restarts`, as `RUN_ID:ATTEMPT`."""
# The variables that hold the rank, the number of ranks, and the two parts of a launch's address.
_PADDLE_LAUNCH = ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM", "PADDLE_TRAINER_ENDPOINTS", "PADDLE_MASTER")
_TORCH_LAUNCH = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class LineType(Term):
    START = "start"
    SETUP = "setup"
    STEP = "step"
    PAUSE = "pause"
    DONE = "done"
    TICK = "tick"
    FINDING = "finding"
    GUARD = "guard"
    END = "end"
    RESUME = "resume"


@dataclass(frozen=True)
class Header:
    """The first line: which process the record is about."""

    time: float
    """When recording began, in Unix time."""
    source: str
    """What recorded: a trainer's name, `callback`, `watch` or `supervisor`."""
    host: str
    pid: int
    pid_started: float
    """When the process started. Together with `pid` it identifies the process, since pids are reused."""
    rank: int
    ranks: int
    job: int
    """The same for all ranks of one launch."""
    command: Sequence[str]
    shell: Shell = Shell.POSIX
    container: Container | None = None
    supervised: bool = False
    """Whether `run` was watching. It then ends the record of a script that is killed, unless it is killed too."""
    run_id: str = ""
    """The same for all attempts of one `run --restarts`. Empty without that flag."""
    attempt: int = 1
    service: str = ""
    """The same for all workers of one service. Empty for anything that is not a deployed model."""

    @classmethod
    def of(
        cls, process: psutil.Process, source: str, started: float, command: Sequence[str], service: str = ""
    ) -> Header:
        """The rank is read from the variables that Paddle's launcher sets, or else PyTorch's."""
        is_paddle = "PADDLE_TRAINER_ID" in os.environ or "TORCHELASTIC_RUN_ID" not in os.environ
        rank, ranks, *address = (os.environ.get(name, "") for name in (_PADDLE_LAUNCH if is_paddle else _TORCH_LAUNCH))
        run_id, _, attempt = os.environ.get(ATTEMPT_VARIABLE, "").partition(":")
        return cls(
            time=started,
            source=source,
            host=socket.gethostname(),
            pid=process.pid,
            pid_started=process.create_time(),
            rank=int(rank or 0),
            ranks=int(ranks or 1),
            job=zlib.crc32("".join(address).encode()),
            command=list(command),
            shell=own_shell(),
            container=_own_container(),
            supervised=source == SUPERVISOR or COMMAND_VARIABLE in os.environ,
            run_id=run_id,
            attempt=int(attempt or 1),
            service=service,
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "type": LineType.START,
            "tool": TOOL,
            "version": __version__,
            "format": FORMAT,
            **asdict(self),
            "command": masked_words(self.command),
        }


def _own_container() -> Container | None:
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        return Container.KUBERNETES
    return Container.DOCKER if os.path.exists("/.dockerenv") else None


@dataclass(frozen=True)
class Setup:
    """The settings and the guards with which the process runs. A later line replaces this one."""

    TYPE: ClassVar = LineType.SETUP
    protecting: bool
    """Whether the guards were asked for. `watch` alone only records."""
    settings: Mapping[str, str]
    guards_in_place: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each `Protection`, the code that it covers."""
    guards_left_out: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The same for code that the guard did not recognise, and which runs as stock."""
    guards_off: Sequence[str] = ()
    """The guards that would be in place, if their settings were on."""
    config: Mapping[str, str] = field(default_factory=dict)
    """The few keys of the trainer's config that bear on memory, by their last name."""
    typed: Sequence[str] = ()
    """What the user gave Python, or `run`, to start it all. Empty in a notebook or at Python's prompt."""
    typed_settings: Mapping[str, str] = field(default_factory=dict)
    """The `--set` values of `run`."""
    typed_variables: Sequence[str] = ()
    typed_restarts: int = 0

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "typed": masked_words(self.typed)}

    @classmethod
    def from_json(cls, line: Mapping[str, Any]) -> Setup:
        """Raises KeyError, TypeError or ValueError if the line is damaged."""

        def texts(key: str) -> dict[str, str]:
            return {str(name): str(value) for name, value in dict(line[key]).items()}

        def lists(key: str) -> dict[str, list[str]]:
            return {str(name): list(map(str, values)) for name, values in dict(line[key]).items()}

        return cls(
            bool(line["protecting"]),
            texts("settings"),
            lists("guards_in_place"),
            lists("guards_left_out"),
            list(map(str, line["guards_off"])),
            texts("config"),
            list(map(str, line["typed"])),
            texts("typed_settings"),
            list(map(str, line["typed_variables"])),
            int(line.get("typed_restarts", 0)),
        )


class Step(NamedTuple):
    """A step as it begins. It is written with the sizes of that moment, by `RecordWriter.add_step`."""

    phase: str
    number: int
    """Counted from 0 in each phase."""
    epoch: int | None = None
    shape: Sequence[int] | None = None
    samples: Sequence[SampleName] = ()

    @property
    def sample(self) -> SampleName | None:
        return self.samples[0] if self.samples else None

    @classmethod
    def from_json(cls, line: Mapping[str, Any]) -> Step:
        """Raises KeyError or TypeError if the line is damaged."""
        shape, samples = line.get("shape"), line.get("samples") or []
        if not isinstance(shape or [], list) or not isinstance(samples, list):
            raise TypeError("shape and samples must be lists")
        return cls(line["phase"], line.get("step", 0), line.get("epoch"), shape, samples)


@dataclass(frozen=True)
class Pause:
    """A step has ended, and no other begins yet."""

    TYPE: ClassVar = LineType.PAUSE
    sizes: Sizes
    peaks: Sizes
    """Over the step that has ended."""

    def to_json(self) -> dict[str, Any]:
        return {str(series): size for series, size in self.sizes.items()} | {
            f"{series}_peak": size for series, size in self.peaks.items()
        }


@dataclass(frozen=True)
class Done:
    """A call of a service has ended, while other threads are still in theirs."""

    TYPE: ClassVar = LineType.DONE
    step: int

    def to_json(self) -> dict[str, Any]:
        return {"step": self.step}


@dataclass(frozen=True)
class Tick:
    """A reading of the process and its surroundings, taken by the clock and not at a step."""

    TYPE: ClassVar = LineType.TICK
    sizes: Sizes
    workers: Sequence[tuple[int, int, int]]
    """The pid, resident bytes and private bytes of each loader worker."""
    cards: Mapping[str, Sizes] = field(default_factory=dict)
    """The sizes on each card that Paddle uses, by a name such as `gpu:1`."""

    def to_json(self) -> dict[str, Any]:
        workers = [{"pid": pid, "rss": rss, "private": private} for pid, rss, private in self.workers]
        line = {**_by_name(self.sizes), "each_worker": workers}
        if self.cards:
            line["each_card"] = {device: _by_name(sizes) for device, sizes in self.cards.items()}
        return line


def _by_name(sizes: Sizes) -> dict[str, Any]:
    return {str(series): size for series, size in sizes.items()}


@dataclass(frozen=True)
class Found:
    TYPE: ClassVar = LineType.FINDING
    finding: Finding

    def to_json(self) -> dict[str, Any]:
        return self.finding.masked().to_json()


@dataclass(frozen=True)
class GuardUse:
    """What one guard has done since the record began. A later line for it replaces this one."""

    TYPE: ClassVar = LineType.GUARD
    guard: str
    count: int = 0
    saved: int = 0
    """The most bytes that it has saved at once, by estimate."""

    def once_more(self, saved: int) -> GuardUse:
        return GuardUse(self.guard, self.count + 1, max(self.saved, saved))

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class End:
    """Watching has stopped. A record without this line belongs to a process that still runs, or was killed."""

    TYPE: ClassVar = LineType.END
    state: RunState
    error: str | None = None
    """The exception that ended the loop."""
    status: int | None = None
    """The script's exit status."""
    incomplete: bool | None = None
    """True if earlier lines were lost, because the record could not be written."""

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}

    @classmethod
    def from_json(cls, line: Mapping[str, Any]) -> End:
        """Raises KeyError or ValueError if the line is damaged."""
        error = str(line["error"]) if "error" in line else None
        return cls(RunState(line["state"]), error, line.get("status"), bool(line.get("incomplete")))

    @classmethod
    def after(cls, error: BaseException | None) -> End:
        """The end of a loop that raised `error`, or nothing."""
        if error is None or (isinstance(error, SystemExit) and not error.code):
            return cls(RunState.FINISHED)
        state = RunState.STOPPED if isinstance(error, KeyboardInterrupt) else RunState.FAILED
        return cls(state, f"{type(error).__name__}: {str(error).strip()[:500]}")


@dataclass(frozen=True)
class Resume:
    """The same callback or trainer starts another loop, after an `End`."""

    TYPE: ClassVar = LineType.RESUME

    def to_json(self) -> dict[str, Any]:
        return {}


Line = Union[Setup, Pause, Done, Tick, Found, GuardUse, End, Resume]
