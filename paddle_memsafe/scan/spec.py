"""What is to be scanned, and the model that it is held against. A frontend makes this; the checks read nothing else."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..findings import Finding
from ..input_costs import Page, PageCosts, pdfium_page
from ..pricing import MaskHead, NetworkCosts
from ..settings import Settings
from ..terms import Code, Severity
from .command import TrainerCommand
from .labels import FileQuirk, Source
from .labels.paths import Detour
from .limits import Limits
from .resize import ResizeRule, Size

__all__ = ["Fix", "Matching", "QuirkEffect", "ScanSpec", "Split", "StepVerdict"]


class Fix(NamedTuple):
    text: str
    details: Mapping[str, Any] = {}
    """Further keys for the finding's JSON, such as the `-o` words on their own."""


class QuirkEffect(NamedTuple):
    """What a trainer does with a label file that has some quirk."""

    text: str
    """A sentence, such as "PaddleOCR reads none of it."."""
    severity: Severity


class Matching(NamedTuple):
    """A part of the training step whose memory grows with the boxes of an image."""

    name: str
    bytes: Callable[[int, Size], int]
    """Stock's, for a batch that holds an image with this many boxes, at this input size."""
    is_guarded: bool
    """Whether `targets: bounded` covers it."""
    recomputed: Callable[[int, Size], int] | None = None
    """The same with `recompute`, if that helps."""


class StepVerdict(NamedTuple):
    """How one sample's evaluation step fares. With a `fix`, it is a finding."""

    bytes: int
    guard: str | None = None
    """The setting without which it would be over the budget."""
    message: str = ""
    fix: Fix | None = None
    severity: Severity = Severity.ERROR


@dataclass
class Split:
    """One data set and its loader. A check whose fields are not set does not apply to it."""

    name: str
    sources: Sequence[Source]
    quirk_effects: Mapping[FileQuirk | Detour, QuirkEffect] = field(default_factory=dict)
    labels_option: Callable[[Source, str], str] | None = None
    """The `-o` word that puts another label file in place of a source's."""
    has_fixed_label_names: bool = False
    """Whether the trainer reads its label files only under the names that they have."""
    images_option: Callable[[str], str] | None = None
    """The `-o` word that names another image folder."""
    resize: ResizeRule | None = None
    drawn_size: Size | None = None
    """Where the model itself resizes each training batch: the largest size that it draws."""
    resize_option: Callable[[int], str] | None = None
    """The `-o` word that limits the input's long side, for a network whose output cannot be tiled."""
    own_fix: Callable[[int], Fix] | None = None
    """Where there is no trainer's command: the fix for an input that is too large, given the longest side that fits."""
    is_exported: bool = False
    """Whether the network is an exported program. With `auto`, that runs in bands or is refused."""
    page_costs: PageCosts | None = None
    """Set where a deployed pipeline decodes the files. The split's `resize` is not yet part of it."""
    pdf_page: Callable[[float, float], Page] = pdfium_page
    """What a PDF's page of this height and width, in points, is rendered to."""
    batch_size: int = 1
    trains: bool = False
    """Whether targets are made from its labels."""
    network: NetworkCosts | None = None
    """Set where each sample's evaluation step is estimated."""
    judge_step: Callable[[Size, Size, Limits], StepVerdict] | None = None
    """In place of `network`, for a step with rules of its own. It is given the image's size and the input's."""
    mask_head: MaskHead | None = None
    max_instances: int = 100
    matchings: Sequence[Matching] = ()
    draws_border_maps: bool = False
    mask_size: ResizeRule | None = None
    """The size at which ground-truth masks are drawn, if they are."""
    masks_boundable: bool = False
    workers: int = 0
    uses_shared_memory: bool = False
    """Whether its batches travel through /dev/shm."""
    least_shared_memory: int = 0
    """With less than this free, the trainer stops using /dev/shm by itself."""
    planes: int = 3
    """Float32 values that a sample carries for each input pixel."""


@dataclass
class ScanSpec:
    trainer: str | None
    """Its name, for display. None where there is no config."""
    model: str = ""
    splits: list[Split] = field(default_factory=list)
    settings: Settings | None = None
    """None for a stock run."""
    guard_keys: Sequence[str] = ()
    """The settings that matter to this trainer."""
    use_gpu: bool | None = None
    command: TrainerCommand = field(default_factory=TrainerCommand)
    images: str | None = None
    """The folder that was given beside the config, for a config that names no data."""
    findings: list[Finding] = field(default_factory=list)
    """Those about the config itself."""
    not_examined: list[str] = field(default_factory=list)
    """What the verdict must not be taken to cover, each as a noun phrase."""
    caveat: str = ""
    """Said after each prediction that rests on the cautious case."""

    @property
    def is_protected(self) -> bool:
        return bool(self.settings and self.settings.enable)

    def guard(self, key: str) -> str:
        """The value of a guard's setting in this run."""
        return str(getattr(self.settings, key)) if self.is_protected else "off"

    def fix_with(self, *options: str, protected: bool = False) -> Fix:
        """The trainer's command with these `-o` words. `protected` starts it through `paddle-memsafe run`."""
        if protected and self.settings and not self.settings.enable:
            options = ("memsafe.enable=true", *options)
        return Fix(self.command.line(options, protected or self.is_protected), {"options": list(options)})

    def add_finding(self, code: Code, severity: Severity, message: str, fix: Fix, sample: str | None = None) -> None:
        self.findings.append(Finding(code, severity, message, fix.text, sample, details=fix.details))

    def skip_dataset(self, key: str, kind: str) -> None:
        """Note a data set of a kind that the scanner does not read."""
        message = f"{key} is a {kind}, which is not supported, so it was not scanned."
        self.add_finding(Code.UNSUPPORTED, Severity.INFO, message, Fix("paddle-memsafe scan --images DIR"))
        self.not_examined.append(f"{key} (a {kind})")
