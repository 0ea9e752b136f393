"""Runs a plan."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import MemSafeError, did_you_mean
from ..findings import Finding, worst_first
from ..probes.host import HostProbe
from ..probes.nvml import Card
from ..settings import Budget
from ..sizes import GIB, format_bytes
from .config import load_config
from .files import FileChecks
from .labels import Sample, Source, read_samples
from .memory import Limits, MemoryChecks
from .plan import Plan
from .planning import plan_for_config, plan_for_folder

__all__ = ["Scan", "SplitResult", "find_limits", "make_plan", "run_plan", "scan_dataset"]

_ASSUMED_CARD = 16 * GIB


@dataclass(frozen=True)
class SplitResult:
    name: str
    samples: int
    memory: MemoryChecks


@dataclass(frozen=True)
class Scan:
    plan: Plan
    limits: Limits
    splits: list[SplitResult]
    findings: list[Finding]


def scan_dataset(
    config: str | Path | None = None,
    options: Sequence[str] = (),
    *,
    images: str | Path | None = None,
    labels: str | Path | None = None,
    budget: str | int | None = None,
    device: str | None = None,
    split: str = "all",
) -> list[Finding]:
    """Scan a config's data sets, or a folder of images, and return the findings, the worst first.

    The arguments are those of `paddle-memsafe scan`; `options` are its `-o` words. Needs no Paddle and changes no file.
    Raises MemSafeError if there is nothing that can be scanned.
    """
    plan = make_plan(config, options, images, labels, split)
    return run_plan(plan, find_limits(plan, budget, device)).findings


def make_plan(
    config: str | Path | None, options: Sequence[str], images: str | Path | None, labels: str | Path | None, split: str
) -> Plan:
    if split not in ("train", "eval", "all"):
        raise MemSafeError(f"unknown split {split!r}; {did_you_mean(split, ['train', 'eval', 'all'])}")
    if config is not None and images is None and labels is None:
        return plan_for_config(load_config(config, options), ["train", "eval"] if split == "all" else [split])
    if config is None and images is not None and not options:
        return plan_for_folder(str(images), None if labels is None else str(labels))
    raise MemSafeError("give either a config (-c CONFIG [-o K=V ...]) or a folder (--images DIR [--labels FILE])")


def find_limits(plan: Plan, budget: str | int | None, device: str | None, host: HostProbe | None = None) -> Limits:
    if device not in (None, "gpu", "cpu"):
        raise MemSafeError(f"unknown device {device!r}; choose gpu or cpu")
    wanted = Budget.parse(budget) if budget is not None else plan.settings.budget if plan.settings else Budget()
    host = host or HostProbe()
    card = Card.find() if device == "gpu" or (device is None and plan.use_gpu is not False) else None
    device = device or ("gpu" if plan.use_gpu or card else "cpu")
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


def run_plan(plan: Plan, limits: Limits, progress: Callable[[Source, int], bool | None] = lambda *_: None) -> Scan:
    """`progress` hears now and then how many samples of a source are done, and may return True to leave the rest."""
    found, results, refusals = list(plan.findings), [], []
    for split in plan.splits:
        memory, total = MemoryChecks(plan, split, limits), 0
        for source in split.sources:
            files, count = FileChecks(plan, split, source, found), 0
            try:
                if source.images and not os.path.isdir(source.images):
                    raise MemSafeError(f"{source.images}: no such folder")
                for count, sample in enumerate(read_samples(source), 1):
                    path, header = files.check(sample)
                    if path and header:
                        memory.check(files, sample, path, header)
                    if not count & 511 and progress(source, count):
                        break
                if not count:
                    raise MemSafeError(f"{source.labels or source.images} holds no images")
            except MemSafeError as error:
                refusals.append(str(error))
                code = (
                    "bad-label"
                    if all(os.path.exists(p) for p in (source.images, source.labels) if p)
                    else "missing-file"
                )
                fix = "Correct the file, or its path in the config. Relative paths start at the current folder."
                files.add(code, "error", f"{error}.", Sample(None), source.labels or source.images, fix=(fix, {}))
            files.finish()
            total += count
        memory.finish(found)
        results.append(SplitResult(split.name, total, memory))
    if not any(result.samples for result in results):
        hint = " (relative paths start at the current folder)" if plan.trainer else ""
        raise MemSafeError(f"nothing to scan: {'; '.join(dict.fromkeys(refusals)) or 'no label file is named'}{hint}")
    return Scan(plan, limits, results, worst_first(found))
