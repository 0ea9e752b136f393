"""Predicts each sample's memory and holds it against the budget."""

from __future__ import annotations

import math
import statistics
from array import array
from collections import Counter
from dataclasses import dataclass

from ..costs import DENSE_TRUTH, MASK_HEADS, border_map_bytes, is_blown_up, paste_bytes, rle_bytes
from ..findings import Finding
from ..sizes import GIB, format_bytes
from .files import FileChecks, far_outside
from .headers import Header
from .labels import Sample
from .plan import Plan, Split

__all__ = ["Limits", "MemoryChecks"]

_MANY_BOXES = 500
_PREFETCH = 2  # batches that a loader keeps ready for each worker


@dataclass(frozen=True)
class Limits:
    device: str
    budget: int
    origin: str
    """Where the budget comes from."""
    host: int
    """What loader workers may use between them."""
    shared_memory: int | None


class MemoryChecks:
    """For one split."""

    def __init__(self, plan: Plan, split: Split, limits: Limits) -> None:
        self._plan, self._split, self._limits = plan, split, limits
        self.peaks = array("d")
        """The predicted peak of each sample, for this run as configured."""
        self.guarded: Counter[str] = Counter()
        """Samples that would be findings but for a guard, by that guard's setting."""
        self.largest: tuple[int, int] = (0, 0)
        self._counts = array("l")
        self._crowded: list[tuple[FileChecks, Sample, str]] = []
        self._largest_input = 0
        self._budget = format_bytes(limits.budget)
        self._paste = plan.guard("paste") if split.head and split.head.name in MASK_HEADS else "off"
        self._oversize = plan.guard("oversize") if plan.trainer == "PaddleOCR" else "off"
        self._bounded = plan.guard("targets") == "bounded"
        self._fixes = {
            key: plan.with_options(f"memsafe.{key}", protected=True)
            for key in ("paste=rle", "oversize=tile", "targets=bounded")
        }

    def check(self, files: FileChecks, sample: Sample, path: str, header: Header) -> None:
        split, size = self._split, header[:2]
        pixels = header.height * header.width
        if pixels > math.prod(self.largest):
            self.largest = size
        if pixels >= 10**9 or (pixels > 10**8 and 6 * pixels > self._limits.host):
            message = (
                f"Its header says {header.width}x{header.height}. Decoding alone would take {format_bytes(3 * pixels)}, "
                "and OpenCV refuses more than 2^30 pixels."
            )
            files.add("input-too-large", "error", message, sample, path, 3 * pixels)
            return
        peak = self._check_paste(files, sample, path, header) if split.head else 0
        if split.resize:
            shape = split.resize(size)
            self._largest_input = max(self._largest_input, shape[0] * shape[1])
            if split.network:
                peak = max(peak, self._check_input(files, sample, path, header, shape))
        if sample.polygons:
            peak = max(peak, self._check_polygons(files, sample, path, header))
        if sample.instances and split.name != "eval":
            self._counts.append(sample.instances)
            if sample.instances >= _MANY_BOXES:
                self._crowded.append((files, Sample(None, sample.line, instances=sample.instances), path))
            if split.mask_size:
                peak = max(peak, self._check_truth(files, sample, path, math.prod(split.mask_size(size))))
        self.peaks.append(peak)

    def finish(self, found: list[Finding]) -> None:
        split, free = self._split, self._limits.shared_memory
        usual = statistics.median_low(self._counts) if self._crowded else 0
        for files, sample, path in self._crowded:
            if (sample.instances or 0) > 10 * usual:
                message = (
                    f"It has {sample.instances:,} boxes, where the median image has {usual:,}. Matching anchors to "
                    "boxes takes memory in proportion, so training peaks on this image."
                )
                mend = files.mend_fix("--max-boxes", str(max(_MANY_BOXES - 1, 10 * usual)))
                files.add("dense-ground-truth", "warning", message, sample, path, fix=mend)
        needed = split.workers * _PREFETCH * split.batch * self._largest_input * split.planes * 4
        # PaddleDetection turns shared memory off by itself when there is less than 1 GiB.
        switched_off = self._plan.trainer == "PaddleDetection" and (free or 0) < GIB
        if split.shared_memory_key and free is not None and needed > free and not switched_off:
            fix, details = self._plan.with_options(f"{split.shared_memory_key}=false")
            message = (
                f"The {split.workers} {split.name} workers can queue an estimated {format_bytes(needed)} of batches, "
                f"but /dev/shm has {format_bytes(free)} free. They would die of a bus error. Docker's --shm-size raises it."
            )
            found.append(Finding("shared-memory", "error", message, fix, None, needed, details))

    def _check_paste(self, files: FileChecks, sample: Sample, path: str, header: Header) -> int:
        split, head, device = self._split, self._split.head, self._limits.device
        assert head
        pixels, compact = header.height * header.width, rle_bytes(split.instances, header.width)
        needed = stock = paste_bytes(head, device, split.instances, pixels, split.batch)
        if self._paste != "off":
            needed = split.instances * pixels * head.output * split.batch if self._paste == "chunk" else compact
            self.guarded["paste"] += stock > self._limits.budget >= needed
        if needed > self._limits.budget and needed != compact:
            basis = (
                "the dense result"
                if needed != stock
                else f"{'derived' if device == 'gpu' else 'measured'} for {head.name}"
            )
            message = (
                f"Pasting up to {split.instances} masks at the original {header.width}x{header.height} takes an "
                f"estimated {format_bytes(needed)} ({basis}), over the budget of {self._budget}.{self._plan.caveat}"
            )
            fix, details = self._fixes["paste=rle"]
            if head.name in MASK_HEADS:
                message += f" Protected, it takes about {format_bytes(compact)}, with the same masks."
                details = {**details, "protected_bytes": compact}
            else:
                fix, details = "Scale the evaluation images and their labels down.", {}
            files.add("paste-too-large", "error", message, sample, path, needed, (fix, details))
        return needed

    def _check_input(self, files: FileChecks, sample: Sample, path: str, header: Header, shape: tuple[int, int]) -> int:
        split, network, limits = self._split, self._split.network, self._limits
        assert network
        pixels = shape[0] * shape[1]
        needed = network.peak(limits.device, pixels * split.batch)
        blown_up = is_blown_up(header[:2], shape)
        if needed <= limits.budget and (not blown_up or self._oversize != "off"):
            return needed
        if self._oversize in ("tile", "cap"):
            self.guarded["oversize"] += 1
            return limits.budget
        message = f"This {header.width}x{header.height} image reaches the network as {shape[1]}x{shape[0]}"
        message += ", blown up by the rule for its short side" if blown_up else ""
        message += (
            f". A step takes an estimated {format_bytes(needed)} ({network.basis(limits.device)}), "
            f"{'over' if needed > limits.budget else 'within'} the budget of {self._budget}."
        )
        if self._plan.trainer == "PaddleDetection" and split.resize_fix:
            side = int(math.sqrt(limits.budget / network.peak(limits.device, split.batch))) // 128 * 128
            fix, details = self._plan.with_options(split.resize_fix(max(32, min(side, 1344))))
            message += " This network was not measured, so this is the cautious case."
            severity = "error" if needed > 2 * limits.budget else "warning"
        else:
            fix, details = self._fixes["oversize=tile"]
            message += f"{self._plan.caveat} Protected, it is cut into tiles that fit the budget."
            severity = "error" if needed > limits.budget else "warning"
        details = {**details, "input_shape": list(shape), "largest_tensor": network.largest * pixels * split.batch}
        files.add("input-too-large", severity, message, sample, path, needed, (fix, details))
        return needed

    def _check_polygons(self, files: FileChecks, sample: Sample, path: str, header: Header) -> int:
        far = [polygon for polygon in sample.polygons if far_outside(polygon, header[:2])]
        if not far:
            return 0
        if self._split.border_maps and self._bounded:
            self.guarded["targets"] += 1
            return 0
        worst = max(far, key=lambda polygon: border_map_bytes(*polygon))
        x, y = max(zip(*worst), key=lambda point: abs(point[0]) + abs(point[1]))
        message = f"{files.place(sample)}: a polygon reaches ({x:g}, {y:g}), far outside this {header.width}x{header.height} image."
        if not self._split.border_maps:
            files.add("polygon-too-large", "warning", message, sample, path)
            return 0
        needed = border_map_bytes(*worst)
        message += (
            f" DB's border map covers a polygon's whole extent: an estimated {format_bytes(needed)} in a loader worker "
            "(measured per pixel), and more when augmentation enlarges it. Protected, it takes a few MiB."
        )
        severity = "error" if needed > min(GIB, self._limits.host) else "warning"
        files.add("polygon-too-large", severity, message, sample, path, needed)
        return needed

    def _check_truth(self, files: FileChecks, sample: Sample, path: str, pixels: int) -> int:
        split, instances = self._split, sample.instances or 0
        needed, share = DENSE_TRUTH * instances * pixels, self._limits.host // max(1, split.workers)
        if self._bounded and split.masks_boundable:
            self.guarded["targets"] += needed > share
            return DENSE_TRUTH * pixels
        if needed > share:
            message = (
                f"Poly2Mask draws its {instances:,} instances at full size: an estimated {format_bytes(needed)} "
                f"(derived), over a loader worker's share of {format_bytes(share)}. "
            )
            if split.masks_boundable:
                message += f"Protected, it takes about {format_bytes(DENSE_TRUTH * pixels)}, with the same targets."
                fix = self._fixes["targets=bounded"]
            else:
                message += "No guard can bound that, because a transform needs all the masks before any resize."
                fix = files.mend_fix("--max-boxes", str(share // (DENSE_TRUTH * pixels))) or ("", {})
            files.add("dense-ground-truth", "error", message, sample, path, needed, fix)
        return needed
