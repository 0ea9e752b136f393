"""The scan from end to end: a spec, the limits, and the checks of each split."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import MemSafeError, did_you_mean
from ..findings import Finding, worst_first
from ..probes.host import HostProbe
from ..probes.nvml import Card
from ..settings import Budget
from ..sizes import GIB, format_bytes
from ..terms import DeviceKind, Phase
from ..text import named_encoding
from .checks.memory import Limits
from .checks.splits import Progress, SplitResult, scan_split
from .frontends import spec_for_config
from .frontends.folder import spec_for_folder
from .labels import LabelFormat, Source
from .spec import ScanSpec

__all__ = ["Scan", "find_limits", "make_spec", "run_scan", "scan_dataset"]

_ASSUMED_CARD = 16 * GIB


@dataclass(frozen=True)
class Scan:
    spec: ScanSpec
    limits: Limits
    splits: list[SplitResult]
    findings: list[Finding]
    """The worst first."""
    not_examined: list[str]
    """What the findings say nothing about, each as a noun phrase."""


def scan_dataset(
    config: str | Path | None = None,
    options: Sequence[str] = (),
    *,
    images: str | Path | None = None,
    labels: str | Path | None = None,
    budget: str | int | None = None,
    device: str | None = None,
    split: str = "all",
    encoding: str | None = None,
) -> list[Finding]:
    """Scan a config's data sets, or a folder of images, and return the findings, the worst first.

    The arguments are those of `paddle-memsafe scan`; `options` are its `-o` words. Needs no Paddle and changes no file.
    Training steps are not estimated, so an empty list does not mean that the batch fits.
    Raises MemSafeError if there is nothing that can be scanned.
    """
    spec = make_spec(config, options, images=images, labels=labels, split=split, encoding=encoding)
    return run_scan(spec, find_limits(spec, budget, device)).findings


def make_spec(
    config: str | Path | None = None,
    options: Sequence[str] = (),
    *,
    images: str | Path | None = None,
    labels: str | Path | None = None,
    split: str = "all",
    encoding: str | None = None,
    trainer_words: Sequence[str] = (),
) -> ScanSpec:
    """`trainer_words` are the script and flags of a command line that was pasted after `scan`."""
    if split not in (Phase.TRAIN, Phase.EVAL, "all"):
        raise MemSafeError(f"unknown split {split!r}; {did_you_mean(split, ['train', 'eval', 'all'])}")
    encoding = named_encoding(encoding).name if encoding else None
    if config is not None and images is None and labels is None:
        spec = spec_for_config(config, options, trainer_words, [Phase.TRAIN, Phase.EVAL] if split == "all" else [split])
        for one_split in spec.splits:
            for source in one_split.sources:
                source.encoding = encoding
        return spec
    if config is None and images is not None and not options and not trainer_words:
        label_path = None if labels is None else str(labels)
        return spec_for_folder(Source(LabelFormat.NONE, str(images), label_path, encoding=encoding))
    unknown = f"unrecognized arguments: {' '.join(trainer_words)}; " if trainer_words else ""
    raise MemSafeError(
        f"{unknown}give either a config (-c CONFIG [-o K=V ...]) or a folder (--images DIR [--labels FILE])"
    )


def find_limits(spec: ScanSpec, budget: str | int | None, device: str | None, host: HostProbe | None = None) -> Limits:
    if device not in (None, "gpu", "cpu"):
        raise MemSafeError(f"unknown device {device!r}; choose gpu or cpu")
    wanted = Budget.parse(budget) if budget is not None else spec.settings.budget if spec.settings else Budget()
    host = host or HostProbe()
    card = Card.find() if device == "gpu" or (device is None and spec.use_gpu is not False) else None
    device = DeviceKind(device or ("gpu" if spec.use_gpu or card else "cpu"))
    room, shared = host.room(), host.shared_memory()
    total, free, origin = room.total, room.free, f"what {room.source} leaves, less 10%"
    if device == "gpu" and (values := card.read_or_nothing() if card else {}):
        total, free, origin = values["card_limit"], values["card_free"], "what is free on the card, less 10%"
    elif device == "gpu":
        total, free, origin = _ASSUMED_CARD, _ASSUMED_CARD, "assumed: no card was found; give yours with --budget"
    if wanted.size:
        origin = "as given"
    elif wanted.share:
        origin = f"{wanted.share:.0%} of {format_bytes(total)}" + (f", {origin}" if "assumed" in origin else "")
    size = wanted.resolve(total, free)
    for_workers = size if device == "cpu" else Budget().resolve(room.total, room.free)
    return Limits(device, size, origin, for_workers, shared.free if shared else None)


def run_scan(spec: ScanSpec, limits: Limits, progress: Progress = lambda source, done: None) -> Scan:
    results = [scan_split(spec, split, limits, progress) for split in spec.splits]
    if not any(result.samples for result in results):
        refusals = dict.fromkeys(refusal for result in results for refusal in result.refusals)
        hint = " (relative paths start at the current folder)" if spec.trainer else ""
        raise MemSafeError(f"nothing to scan: {'; '.join(refusals) or 'no label file is named'}{hint}")
    findings, not_examined = list(spec.findings), _not_estimated(spec) + spec.not_examined
    for result in results:
        findings += result.findings
        not_examined += result.not_examined
    return Scan(spec, limits, results, worst_first(findings), list(dict.fromkeys(not_examined)))


def _not_estimated(spec: ScanSpec) -> list[str]:
    gaps = ["the memory of training steps"]
    for split in spec.splits:
        if not split.network and not split.mask_head and (split.name == Phase.EVAL or not spec.trainer):
            gaps.append("the memory of evaluation steps")
        if split.resize and split.resize.unknown:
            gaps.append(f"the size of {split.name} inputs after {' and '.join(split.resize.unknown)}")
    return gaps
