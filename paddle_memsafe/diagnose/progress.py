"""What a log has said so far about its run: the command, the printed config, the step and the memory."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from ..shell import Shell
from ..sizes import MIB
from ..trainers.programs import LogSigns
from .commands import RunCommand, shell_at_prompt, typed_command
from .programs import KNOWN

__all__ = ["Progress", "has_progress"]

# What several programs print alike.
_COMMON = LogSigns(
    steps=(
        r"iter(?<!Eval iter)(?<!\witer)[:=] ?(?P<step>[0-9]{1,12})[/,]",
        # PaddleClas, and then release 2 of PaddleX.
        r"\[Train\]\[Epoch (?P<epoch>[0-9]{1,9})/[0-9]{1,9}\]\[Iter: (?P<within>[0-9]{1,9})/(?P<of>[0-9]{1,9})",
        r"\[TRAIN\] Epoch=(?P<epoch>[0-9]{1,9})/[0-9]{1,9}, Step=(?P<within>[0-9]{1,9})/(?P<of>[0-9]{1,9})",
    ),
    memory=(r"mem_allocated: ([0-9]{1,9})",),
    evaluating=("Eval begin", r"\[Eval\]\[Epoch", r"Start to evaluate ?\(total_samples"),
)
_SIGNS = [_COMMON, *(known.log for known in KNOWN)]
_PLAIN_STEP = r"step(?<!\wstep) {1,8}([0-9]{1,9})/[0-9]"  # printed in evaluation too
_STEPS = [re.compile(pattern) for pattern in (_PLAIN_STEP, *(step for signs in _SIGNS for step in signs.steps))]
# From a program's name to the end of its line, and of the lines that continue it. Once begun, this always matches.
_COMMAND_LINE = re.compile(r"(?:python[0-9.ex]{0,9}|paddle-memsafe run) [^\r\n]*(?:(?<=\\)\r?\n[^\r\n]*)*(?:\r?\n)?")
_VARIABLES_BEFORE = re.compile(r"(?:(?<![^\s$!#>])[A-Z][A-Za-z_0-9]*=[\w.,:/-]* +)*$")
_WINDOWS_VARIABLE = re.compile(r"""(?:\bset "?|\$env:)(\w+)\s*=\s*["']?([\w.,:/\\-]*)["']?\s*(?:&&|;)""")
# Chinese punctuation, or the words for "gives an error", that no slash follows as it would in a path.
_PROSE_AFTER = re.compile(r"(?:[\uff0c\u3002\uff1b\uff1a]|(?:的?时候?|后|就|会)?(?:报错|出现))(?![^\s/\\]{0,80}[/\\.])")
_LOOK_BACK = 300
_LONGEST_COMMAND = 4000
_COMMANDS_TRIED = 100


@dataclass
class Progress:
    step: int | None = None
    """The last training step that was logged. 0 if a run was seen to start, and has logged none."""
    has_step_line: bool = False
    evaluating: bool = False
    reserved: int | None = None
    memory: list[tuple[int, int]] = field(default_factory=list)
    """Training steps and the GPU bytes logged at them, since training last started."""
    config: dict[str, str] = field(default_factory=dict)
    command: RunCommand | None = None
    settings: Mapping[str, str] = field(default_factory=dict)
    """Those that the toolkit logged as active, since the last command."""

    def copy(self) -> Progress:
        return replace(self, memory=list(self.memory), config=dict(self.config))

    def read(self, text: str) -> None:
        """Take in the next part of the log."""
        if command := _last_command(text):
            self.command, self.settings = command, {}
        found = [(match, read) for pattern, read in self._readers() for match in re.finditer(pattern, text)]
        for match, read in sorted(found, key=lambda one: one[0].start()):
            read(match)

    def _readers(self) -> Iterator[tuple[str, Callable[[re.Match[str]], None]]]:
        """Each pattern, and what takes in its match."""
        yield r"\[memsafe\] active for \w{1,30}: ([\w=, ]{1,200})", self._read_settings
        yield r"mem_reserved: ([0-9]{1,9}) MB", self._read_reserved
        yield _PLAIN_STEP, self._read_plain_step
        for signs in _SIGNS:
            yield from ((pattern, partial(self._read_step, signs.first_epoch)) for pattern in signs.steps)
            yield from ((pattern, self._read_memory) for pattern in signs.memory)
            yield from ((pattern, partial(self._read_evaluation, True)) for pattern in signs.evaluating)
            yield from ((pattern, partial(self._read_evaluation, False)) for pattern in signs.evaluated)
            yield from ((pattern, partial(self._read_preamble, None)) for pattern in signs.started)
            yield from ((pattern, partial(self._read_preamble, key)) for key, pattern in signs.config.items())

    def _read_settings(self, match: re.Match[str]) -> None:
        self.settings = dict(re.findall(r"(\w+)=(\w+)", match[1]))

    def _read_reserved(self, match: re.Match[str]) -> None:
        self.reserved = int(match[1]) * MIB

    def _read_evaluation(self, has_begun: bool, match: re.Match[str]) -> None:
        self.evaluating = has_begun

    def _read_plain_step(self, match: re.Match[str]) -> None:
        if not self.evaluating:
            self.step = int(match[1])

    def _read_step(self, first_epoch: int, match: re.Match[str]) -> None:
        if "step" in match.re.groupindex:
            self.step = int(match["step"])
        else:
            self.step = max(0, int(match["epoch"]) - first_epoch) * int(match["of"]) + int(match["within"])
        self.has_step_line, self.evaluating = True, False

    def _read_preamble(self, key: str | None, match: re.Match[str]) -> None:
        if self.step:  # a new run, appended to the same file
            self.config.clear()
            self.memory.clear()
        self.step, self.has_step_line, self.evaluating, self.reserved = 0, False, False, None
        if key:
            self.config[key] = match[1]

    def _read_memory(self, match: re.Match[str]) -> None:
        if self.step is None or self.evaluating:
            return
        if self.memory and self.step < 0.5 * self.memory[-1][0]:  # a new run, whose first lines were cut
            self.memory.clear()
        if not self.memory or self.step > self.memory[-1][0]:
            self.memory.append((self.step, int(match[1]) * MIB))


def _last_command(text: str) -> RunCommand | None:
    """`typed_command` gets one whole, short line at a time. Its time on a long one grows with each "python" in it."""
    matches = [match for match in _COMMAND_LINE.finditer(text) if match[0].endswith("\n") and ".py" in match[0]]
    for match in reversed(matches[-_COMMANDS_TRIED:]):
        before = text[max(0, match.start() - _LOOK_BACK) : match.start()].rpartition("\n")[2]
        variables = _VARIABLES_BEFORE.findall(before)[0]
        shell = shell_at_prompt(before) or Shell.POSIX
        # A `run` after a colon is one that a fix of ours offered, and not one that was typed.
        lead = _WINDOWS_VARIABLE.sub("", before.removesuffix(variables))
        is_offered = match[0].startswith("paddle-memsafe") and lead.endswith(" ") and lead.rstrip().endswith(":")
        is_whole = not match[0].endswith(("\\\n", "\\\r\n"))
        line = _without_prose(match[0][-_LONGEST_COMMAND:], lead)
        if is_whole and not is_offered and (command := typed_command(line, shell)):
            on_windows = [f"{name}={value}" for name, value in _WINDOWS_VARIABLE.findall(before)]
            return replace(command, variables=on_windows or variables.split())
    return None


def _without_prose(line: str, lead: str) -> str:
    """A command may stand in a sentence, or in Markdown's backticks. `lead` is what comes before it on its line."""
    if lead.rstrip("$! ").endswith("`"):
        line = line.partition("`")[0] + "\n"
    prose = _PROSE_AFTER.search(line)
    return line[: prose.start()] + "\n" if prose else line


def has_progress(text: str) -> bool:
    """Whether `text` holds a line that a training step prints."""
    return any(pattern.search(text) for pattern in _STEPS)
