"""The form in which a trainer tells `diagnose` of its programs: how to know them, and how to word their fixes.

Patterns are regular expressions. They are tried on logs of any size, so give every repeat in them a limit.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from types import FrameType
from typing import NamedTuple, Optional

from ..terms import Protection
from ..words import NO_CONFIG, OPTION_FLAGS
from .cases import Case, Verdict

__all__ = ["BatchKey", "Launcher", "LogSigns", "Program", "Programs", "Rule", "Stage", "UsualKill"]

Rule = Callable[[Case], Optional[Verdict]]
"""Gives None if the failure is not the one that it knows."""


class Stage(Enum):
    """The parts of a step in which a trainer may know a failure of its own."""

    TARGETS = auto()
    POST_PROCESSING = auto()
    LOSS = auto()


class BatchKey(NamedTuple):
    key: str
    remark: str = ""
    """Follows "Try a batch of N"."""
    reason: str = ""
    """Follows the sentence which says that the batch is too large."""


@dataclass(frozen=True, eq=False)
class Program:
    """Code that a user runs. Each has its own flags, so each needs its own fix.

    A key that starts with `--` is a flag of its script. Any other is a key of its config.
    """

    name: str
    signs: str
    """A pattern that only its frames, its command or its log lines fit. Paths have forward slashes."""
    order: int = 0
    """Where the signs of several programs fit, a deployed one wins, and then the lowest order."""
    framework: str = "paddle"
    is_deployed: bool = False
    """It runs an exported model, and so has no config, loader or training step."""
    script: str | None = None
    """For a deployed program, a pattern for the path of its script. None if it is called from Python."""
    is_guarded: bool = False
    """`scan -c`, `dry-run`, offloading and `recompute` apply to it."""
    has_own_engine: bool = False
    """It runs its models with code that no guard covers."""
    lighter_models: str = "Choose smaller models, and switch off those that you do not need."
    """For a deployed program, what to do when its models fill a small card."""
    can_restart: bool = True
    """`run --restarts` can resume it, if it is guarded."""
    has_last_resort: bool = True
    """Its guard tiles or caps before it refuses. If not, every refusal is also offered `smaller_input`."""
    config_words: tuple[str, ...] = ("-c", NO_CONFIG)
    """How a guessed command names the config."""
    needed_words: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """What else a guessed command needs, by the name of its script in `tools/`, without `.py`."""
    option_flags: tuple[str, ...] = OPTION_FLAGS
    """The spellings of the flag that `KEY=VALUE` words follow."""
    names_config: bool = True
    """Its command has `-c` or `--config`. A command with neither is then of another script, which starts it."""
    batch: Callable[[Case], BatchKey] | None = None
    eval_batch_keys: Mapping[str, str] = field(default_factory=dict)
    """By phase."""
    worker_key: str | None = None
    has_workers_by_default: bool = True
    amp: tuple[str, str] | None = None
    """The key and the value that turn AMP on."""
    scan: str | None = None
    """The `scan` command for its data, if that is always the same."""
    smaller_input: Callable[[Case], str] | None = None
    """The fix for an input of evaluation or inference that does not fit."""
    rules: Mapping[Stage, Rule] = field(default_factory=dict)
    """For a stage that is given here, no rule of any `Programs` is asked."""


class Launcher(NamedTuple):
    """A program that starts trainers. It takes none of their flags, and one `KEY=VALUE` after each `option_flag`."""

    word: str
    """A word of its command starts with this."""
    option_flag: str


class UsualKill(NamedTuple):
    """A model whose training is nearly always killed for a bad label."""

    model: str
    signs: tuple[str, ...]
    """Plain text, not patterns."""
    reason: str


@dataclass(frozen=True)
class LogSigns:
    """Patterns for the lines of a trainer's log."""

    steps: tuple[str, ...] = ()
    """Each has the group `step`, or else the groups `epoch`, `within` and `of`."""
    first_epoch: int = 1
    memory: tuple[str, ...] = ()
    """The group is the MiB of tensors on the card."""
    evaluating: tuple[str, ...] = ()
    evaluated: tuple[str, ...] = ()
    started: tuple[str, ...] = ()
    """Printed once, before the first step."""
    config: Mapping[str, str] = field(default_factory=dict)
    """The group is the value of that key in the printed config. The last one counts."""


@dataclass(frozen=True)
class Programs:
    """All that `diagnose` knows of one trainer.

    A log may have lost what names its program. So all but `members` is tried on every failure, of any program.
    """

    members: tuple[Program, ...] = ()
    """A record with the trainer's name as its source is of the first that is not deployed."""
    log: LogSigns = LogSigns()
    launcher: Launcher | None = None
    launcher_options: Mapping[str, str] = field(default_factory=dict)
    """The `KEY=VALUE` word that a launcher takes in place of a key of this trainer. `{}` stands for the value."""
    training_flags: Mapping[str, str] = field(default_factory=dict)
    """A training whose trace fits the pattern must have been given that flag."""
    batch_size_keys: tuple[str, ...] = ()
    """Keys of `Case.config` that hold the training batch size, besides `batch_size`. The first one present counts."""
    unguarded: Mapping[Protection, str] = field(default_factory=dict)
    """A pattern for the frames and commands of models that this guard does not cover."""
    polygon_frames: str | None = None
    """A pattern for the code that computes a target over a polygon's whole extent."""
    usual_kill: UsualKill | None = None
    rules: Mapping[Stage, Rule] = field(default_factory=dict)
    input_cause: Callable[[Case], str | None] | None = None
    """Why an input of evaluation was too large, if more can be said than `cases.LARGE_IMAGE`."""
    input_size: Callable[[Case], str] | None = None
    """Sentences on the size of that input, each with a space before it."""
    most_boxes: Callable[[FrameType], int | None] | None = None
    """Given each frame of a live error. The most boxes in an image, if that frame holds the training batch."""
