"""What a log has said so far about its run: the command, the printed config, the step and the memory."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ..shell import Shell
from ..sizes import MIB
from .commands import RunCommand, shell_at_prompt, typed_command

__all__ = ["Progress", "has_progress"]

_STEPS = re.compile(
    r"global_step: (?P<step>[0-9]{1,12})"
    r"|Epoch(?P<paddle>:)?(?:\(train\))? {1,8}\[(?P<epoch>[0-9]{1,6})\] ?\[ {0,12}(?P<within>[0-9]{1,9})/(?P<of>[0-9]{1,9})\]"
    r"|(?:Iter(?:\(train\))? {1,8}\[ {0,12}|(?<!Eval )\biter[:=] ?)(?P<iteration>[0-9]{1,12})[/,]"
    r"|\bstep {1,8}(?P<plain>[0-9]{1,9})/[0-9]"
)
_LINES = re.compile(
    _STEPS.pattern + r"|max_mem_reserved: (?P<reserved>[0-9]{1,9}) MB"
    r"|(?:max_mem_allocated| memory): (?P<used>[0-9]{1,9})"
    r"|(?P<evaluating>eval model:|Eval iter:|(?:Epoch|Iter)\((?:val|test)\)|Eval begin|Start evaluating|task/s, elapsed)"
    r"|(?P<evaluated>cur metric, |Best test |\[EVAL\] #Images)"
    # Lines that a trainer prints once, before its first step.
    r"|(?P<started>Finish (?:loading model|resuming model) weights|train dataloader has|train with paddle"
    r"|Checkpoints will be saved to|Start running, host|-Config Information-)"
    # PaddleOCR's printed config, then PaddleSeg's. Both give training's values last.
    r"|(?P<key>first_bs|batch_size_per_card|use_amp|DetResizeForTest) : (?P<value>[0-9]{1,9}|True|False|None|)"
    r"|name : (?P<head>PFHeadLocal|DBHead)"
    r"|(?m:^)batch_size: (?P<batch>[0-9]{1,9})"
    r"|\[memsafe\] active for \w{1,30}: (?P<settings>[\w=, ]{1,200})"
)
# From a program's name to the end of its line, and of the lines that continue it. Once begun, this always matches.
_COMMAND_LINE = re.compile(r"(?:python[0-9.ex]{0,9}|paddle-memsafe run) [^\r\n]*(?:(?<=\\)\r?\n[^\r\n]*)*(?:\r?\n)?")
_VARIABLES_BEFORE = re.compile(r"(?:(?<![^\s$!#>])[A-Z][A-Za-z_0-9]*=[\w.,:/-]* +)*$")
_WINDOWS_VARIABLE = re.compile(r"""(?:\bset "?|\$env:)(\w+)\s*=\s*["']?([\w.,:/\\-]*)["']?\s*(?:&&|;)""")
_LOOK_BACK = 300
_LONGEST_COMMAND = 4000
_COMMANDS_TRIED = 100


@dataclass
class Progress:
    step: int | None = None
    """The last training step that was logged. 0 if a run was seen to start, and has logged none."""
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
        for match in _LINES.finditer(text):
            if match["settings"]:
                self.settings = dict(re.findall(r"(\w+)=(\w+)", match["settings"]))
            elif match["evaluating"] or match["evaluated"]:
                self.evaluating = bool(match["evaluating"])
            elif match["started"] or match["key"] or match["head"] or match["batch"]:
                self._read_preamble(match)
            elif match["reserved"]:
                self.reserved = int(match["reserved"]) * MIB
            elif match["used"]:
                self._read_memory(int(match["used"]) * MIB)
            elif match["epoch"]:
                epochs_done = max(0, int(match["epoch"]) - (0 if match["paddle"] else 1))
                self.step, self.evaluating = epochs_done * int(match["of"]) + int(match["within"]), False
            elif not (match["plain"] and self.evaluating):
                self.step, self.evaluating = int(match["step"] or match["iteration"] or match["plain"]), False

    def _read_preamble(self, match: re.Match[str]) -> None:
        if self.step:  # a new run, appended to the same file
            self.config.clear()
            self.memory.clear()
        self.step, self.evaluating, self.reserved = 0, False, None
        if match["key"]:
            self.config[match["key"]] = match["value"]
        elif match["head"]:
            self.config["head"] = match["head"]
        elif match["batch"]:
            self.config["batch_size"] = match["batch"]

    def _read_memory(self, used: int) -> None:
        if self.step is None or self.evaluating:
            return
        if self.memory and self.step < 0.5 * self.memory[-1][0]:  # a new run, whose first lines were cut
            self.memory.clear()
        if not self.memory or self.step > self.memory[-1][0]:
            self.memory.append((self.step, used))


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
        if is_whole and not is_offered and (command := typed_command(match[0][-_LONGEST_COMMAND:], shell)):
            on_windows = [f"{name}={value}" for name, value in _WINDOWS_VARIABLE.findall(before)]
            return replace(command, variables=on_windows or variables.split())
    return None


def has_progress(text: str) -> bool:
    """Whether `text` holds a line that a training step prints."""
    return bool(_STEPS.search(text))
