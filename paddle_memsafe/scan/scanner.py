"""The scan from end to end: a spec, the limits, and the checks of each split."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import MemSafeError, did_you_mean
from ..findings import Finding, worst_first
from ..probes.budget import MemorySource, allowance, memory_source
from ..probes.host import HostMemory
from ..probes.nvml import NvmlDevice
from ..settings import Budget
from ..terms import DeviceKind, Phase
from ..text import named_encoding
from .checks.splits import Progress, SplitResult, scan_split
from .frontends import Request, spec_for_config
from .frontends.deployed import Deployment, describe_deployment
from .frontends.folder import spec_for_folder
from .labels import LabelFormat, Source
from .limits import Limits
from .spec import ScanSpec

__all__ = ["Scan", "find_limits", "make_spec", "run_scan", "scan_dataset"]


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
    model: str | None = None,
    paddleocr: int = 3,
    limit_side_len: int | None = None,
    limit_type: str | None = None,
) -> list[Finding]:
    """Scan a config's data sets, or a folder of images, and return the findings, the worst first.

    The arguments are those of `paddle-memsafe scan`; `options` are its `-o` words. Needs no Paddle and changes no file.
    Training steps are not estimated, so an empty list does not mean that the batch fits.
    Raises MemSafeError if there is nothing that can be scanned.
    """
    deployment = Deployment(model, paddleocr, limit_side_len, limit_type) if model else None
    spec = make_spec(
        config,
        options,
        images=images,
        labels=labels,
        split=split,
        encoding=encoding,
        deployment=deployment,
        device=device,
    )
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
    deployment: Deployment | None = None,
    earlier_options: Sequence[str] = (),
    device: str | None = None,
) -> ScanSpec:
    """`trainer_words` are the script and flags of a command line that was pasted after `scan`.

    `earlier_options` are the words after each `-o` but the last.
    """
    if split not in (Phase.TRAIN, Phase.EVAL, "all"):
        raise MemSafeError(f"unknown split {split!r}; {did_you_mean(split, ['train', 'eval', 'all'])}")
    if deployment and config is not None:
        raise MemSafeError("a config names its own model, so --model goes only with --images")
    encoding = named_encoding(encoding).name if encoding else None
    if config is not None and labels is None:
        splits = [Phase.TRAIN, Phase.EVAL] if split == "all" else [split]
        folder = None if images is None else str(images)
        spec = spec_for_config(config, Request(splits, options, earlier_options, trainer_words, device, folder))
        for one_split in spec.splits:
            for source in one_split.sources:
                source.encoding = encoding
        if images is None or all(one_split.is_exported for one_split in spec.splits):
            return spec
    if config is None and images is not None and not options and not trainer_words:
        label_path = None if labels is None else str(labels)
        spec = spec_for_folder(Source(LabelFormat.NONE, str(images), label_path, encoding=encoding))
        if deployment:
            describe_deployment(spec, deployment)
        return spec
    unknown = f"unrecognized arguments: {' '.join(trainer_words)}; " if trainer_words else ""
    raise MemSafeError(
        f"{unknown}give either a config (-c CONFIG [-o K=V ...]) or a folder (--images DIR [--labels FILE])"
    )


def find_limits(
    spec: ScanSpec, budget: str | int | None, device: str | None, memory: MemorySource | None = None
) -> Limits:
    """What the scan holds its estimates against. `budget` and `device` are as the user gave them, if at all.

    `memory` is the device's source, for a caller that already has one.
    """
    if device not in (None, *DeviceKind):
        raise MemSafeError(f"unknown device {device!r}; choose gpu or cpu")
    configured = spec.settings.budget if spec.settings else Budget()
    wanted = configured if budget is None else Budget.parse(budget)
    allowed = allowance(memory or memory_source(device or _default_device(spec)), wanted)
    host = HostMemory()
    for_workers = allowed if allowed.device is DeviceKind.CPU else allowance(host)
    shared = host.shared_memory()
    return Limits(allowed.device, allowed.bytes, allowed.origin(), for_workers.bytes, shared.free if shared else None)


def _default_device(spec: ScanSpec) -> DeviceKind:
    """The config's device. If it names none, the GPU if there is one."""
    use_gpu = NvmlDevice.find() is not None if spec.use_gpu is None else spec.use_gpu
    return DeviceKind.GPU if use_gpu else DeviceKind.CPU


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
    gaps = [] if all(split.is_exported for split in spec.splits) else ["the memory of training steps"]
    for split in spec.splits:
        if not (split.network or split.judge_step or split.mask_head) and (
            split.name == Phase.EVAL or not spec.trainer
        ):
            gaps.append("the memory of evaluation steps")
        if split.resize and split.resize.unknown:
            gaps.append(f"the size of {split.name} inputs after {' and '.join(split.resize.unknown)}")
    return gaps
