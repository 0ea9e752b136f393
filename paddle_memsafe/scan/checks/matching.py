"""Prices the part of a training step that grows with an image's boxes, and holds it against the budget."""

from __future__ import annotations

from dataclasses import dataclass

from ...findings import Finding
from ...settings import Targets
from ...sizes import counted, format_bytes
from ...terms import Code, Severity
from ..limits import Limits
from ..resize import Size
from ..spec import Fix, Matching, ScanSpec, Split

__all__ = ["MatchingCheck"]

_WARNING_SHARE = 0.5  # of the budget. The network needs the rest, and is not estimated


@dataclass
class _Worst:
    bytes: int = 0
    sample: str = ""
    boxes: int = 0
    shape: Size = (0, 0)
    samples_over: int = 0


class MatchingCheck:
    """For one split. It makes one finding for each assigner, since all images may be equally crowded."""

    def __init__(self, spec: ScanSpec, split: Split, limits: Limits) -> None:
        self._spec = spec
        self._split = split
        self._limits = limits
        self._worst = {matching: _Worst() for matching in split.matchings}
        self._is_bounded = spec.guard("targets") == Targets.BOUNDED
        self._recomputes = bool(spec.settings and spec.settings.is_on("recompute"))
        self.guarded = 0
        """Samples that would be over the budget but for `targets: bounded`."""

    def add(self, path: str, boxes: int, size: Size) -> int:
        """Returns the most that the sample's batch takes in this run, or 0 if the guard bounds that."""
        if not self._split.resize or not self._worst:
            return 0
        shape, most, is_guarded = self._split.drawn_size or self._split.resize(size), 0, False
        for matching, worst in self._worst.items():
            needed = self._price(matching, boxes, shape)
            is_over = needed > _WARNING_SHARE * self._limits.budget
            if matching.is_guarded and self._is_bounded:
                is_guarded |= is_over
                continue
            most = max(most, needed)
            worst.samples_over += is_over
            if needed > worst.bytes:
                worst.bytes, worst.sample, worst.boxes, worst.shape = needed, path, boxes, shape
        self.guarded += is_guarded
        return most

    def findings(self) -> list[Finding]:
        """Of the assigners that one fix would bound, only the costliest is reported."""
        over = [(matching, worst) for matching, worst in self._worst.items() if worst.samples_over]
        by_kind = {matching.is_guarded: (matching, worst) for matching, worst in sorted(over, key=lambda x: x[1].bytes)}
        return [self._finding(matching, worst) for matching, worst in by_kind.values()]

    def _price(self, matching: Matching, boxes: int, shape: Size) -> int:
        return (matching.recomputed if self._recomputes and matching.recomputed else matching.bytes)(boxes, shape)

    def _finding(self, matching: Matching, worst: _Worst) -> Finding:
        budget = self._limits.budget
        message = (
            f"It has {worst.boxes:,} boxes. With a batch of {self._split.batch_size} at {worst.shape[1]}x"
            f"{worst.shape[0]}, {matching.name} takes an estimated {format_bytes(worst.bytes)} besides the network, "
            f"and the budget is {format_bytes(budget)}."
        )
        if worst.samples_over > 1:
            message += f" It takes over half of that for {counted(worst.samples_over, 'image')}."
        if matching.is_guarded:
            message += " Protected, it gives the same targets in a small part of that."
            fix = self._spec.fix_with("memsafe.targets=bounded", protected=True)
        elif matching.recomputed and not self._recomputes:
            message += f" With recompute it takes about {format_bytes(matching.recomputed(worst.boxes, worst.shape))}."
            fix = self._spec.fix_with("memsafe.recompute=true", protected=True)
        else:
            most = worst.boxes
            while most and self._price(matching, most, worst.shape) > _WARNING_SHARE * budget:
                most = most * 9 // 10
            message += " No guard bounds that."
            fix = Fix(f"Lower the batch size, or cut such images into tiles that have at most {most:,} boxes.")
        severity = Severity.ERROR if worst.bytes > budget else Severity.WARNING
        return Finding(Code.DENSE_GROUND_TRUTH, severity, message, fix.text, worst.sample, worst.bytes, fix.details)
