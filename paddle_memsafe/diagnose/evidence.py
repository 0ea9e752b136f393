"""What is known about a failure, whether it was seen live or read in a log."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..findings import Finding
from ..records.lines import Header, Setup, Step
from ..shell import Shell, own_shell
from ..shortages import Shortage
from ..terms import Container, DeviceKind, Phase, SampleName
from ..traces import Trace
from ..trainers.programs import Program
from .commands import RunCommand
from .programs import KNOWN, UNKNOWN_PROGRAM, program_in, program_of_source

__all__ = ["Evidence"]

_TRAINER_SCRIPT = r"tools/(train|eval|infer)\.py|post_process\.py"
_FOREIGN_FILE = r"/(pp(cls|gan|video|sci)|paddle(nlp|speech|3d)|torch)/"
_SERVER = re.compile(
    r"[/\\](?:tornado|flask|fastapi|starlette|uvicorn|gunicorn|django)[/\\]|Booting worker|Uvicorn running|--serve\b"
)
_GUARD_MODULES = (
    "guards",
    "masks",
    "integrations.shared.deployed.detection",
    "integrations.shared.deployed.recognition",
)


@dataclass(frozen=True)
class Evidence:
    """Anything but the first may be unknown. For a kill, that is a shortage on the host, with no sizes."""

    shortage: Shortage
    trace: Trace = field(default_factory=Trace)
    phase: str | None = None
    steps_done: int | None = None
    """Steps of that phase that had succeeded."""
    sample: SampleName | None = None
    shape: Sequence[int] | None = None
    boxes: int | None = None
    """The most boxes in an image of the batch."""
    leak: Finding | None = None
    own: int | None = None
    """Bytes that this process had reserved on the card."""
    others: int | None = None
    """Bytes that other processes held on the card."""
    setup: Setup | None = None
    """The toolkit's settings and guards, if it was running. A log shows the settings at most."""
    live: bool = False
    """Whether the toolkit saw the failure itself, and did not read it in a log."""
    command: RunCommand | None = None
    """The command that started the script, as the user typed it. A log may not show it."""
    config: Mapping[str, str] = field(default_factory=dict)
    """The few keys of the trainer's config that bear on memory, by their last name."""
    other_text: str = ""
    """The rest of the log, near the failure. It may name the program, but says nothing of the phase or the device."""
    source: str = ""
    """What recorded the run, as a record's header gives it. It names the trainer where there is no traceback."""
    shell: Shell = field(default_factory=own_shell)
    """That of the run, for which fixes are written. A record or a log may be read on another system."""
    container: Container | None = None
    host: str = ""

    @classmethod
    def of_process(
        cls, source: str, words: Sequence[str], step: Step | None = None, setup: Setup | None = None
    ) -> Evidence:
        """What is known of a watched process before any error. For a kill, that is all. `words` are its `sys.argv`."""
        command = RunCommand(words) if words else None
        if setup:
            typed = RunCommand(
                setup.typed, setup.typed_settings, variables=setup.typed_variables, restarts=setup.typed_restarts
            )
            command = typed if setup.typed else None
        return cls(
            Shortage(DeviceKind.CPU),
            phase=step.phase if step else None,
            steps_done=step.number if step else None,
            setup=setup,
            live=True,
            command=command,
            config=setup.config if setup else {},
            source=source,
        )

    def recorded_in(self, header: Header) -> Evidence:
        """The same, for a run that was where `header` says."""
        command = self.command and replace(self.command, shell=header.shell)
        return replace(self, command=command, shell=header.shell, container=header.container, host=header.host)

    @property
    def failed_inside_a_guard(self) -> bool:
        return self.shortage.refusal is not None or bool(self.trace.own_frames(*_GUARD_MODULES))

    @property
    def program(self) -> Program:
        program = program_of_source(self.source) or program_in(str(self.trace), " ".join(self.words))
        if program is UNKNOWN_PROGRAM:  # a training's log, or the words round it, may name a deployed model too
            return program_in(self.other_text, is_training=self.is_training_run)
        return program

    @property
    def in_guarded_trainer(self) -> bool:
        """Whether `scan -c`, `dry-run` and `recompute` apply. A log may have lost the frames that name its trainer."""
        if self.live or self.program is not UNKNOWN_PROGRAM:
            return self.program.is_guarded
        if self.trace.mentions(_FOREIGN_FILE):
            return False
        if self.command:
            return "-c" in self.command.words and any(re.search(r"tools[/\\]", word) for word in self.command.words)
        return self.trace.has(file=_TRAINER_SCRIPT)

    @property
    def is_training_run(self) -> bool:
        """Whether the script trains, though it may have failed in a validation."""
        names = (word for word in self.words if word.endswith((".py", ".mode=train")))
        return self.phase == Phase.TRAIN or any("train" in name for name in names)

    @property
    def is_in_a_server(self) -> bool:
        return bool(_SERVER.search(f"{self.trace}{self.other_text}"))

    @property
    def words(self) -> Sequence[str]:
        """Those of the command, if it is known."""
        return self.command.words if self.command else ()

    @property
    def on_gpu(self) -> bool:
        return self.shortage.device == DeviceKind.GPU

    @property
    def batch_size(self) -> int | None:
        """Of training."""
        keys = [*(key for known in KNOWN for key in known.batch_size_keys), "batch_size"]
        configured = (self.config.get(key, "") for key in keys)
        return self.shape[0] if self.shape else next((int(size) for size in configured if size.isdigit()), None)
