"""Predicts each sample's memory at each site, and holds it against the budget."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

from ...guards.policy import Handling, handling_of, is_guarded
from ...input_costs import Page, PageCosts
from ...pricing import DENSE_TRUTH, LINE_ATTENTION, NetworkCosts, border_map_bytes, is_blown_up, paste_bytes, rle_bytes
from ...settings import Paste, Targets
from ...sizes import GIB, counted, format_bytes
from ...terms import Code, Severity
from ..labels import Sample, Source
from ..limits import Limits
from ..resize import Size
from ..spec import Fix, ScanSpec, Split
from .estimates import Estimate, Site
from .files import Fault, place_of
from .handling import fix_for_exact_result

__all__ = ["MemoryChecks", "TooManyBoxes"]

_DECODING_BYTES = 6  # a pixel: the decoded image, and its copy in RGB order
_HUGE_IMAGE = 10**8
_USUAL_LONG_SIDE = 1344  # in PaddleDetection


class TooManyBoxes(Fix):
    """The fix that leaves out every image with more than `details["max_boxes"]`. Its command is filled in later."""

    @classmethod
    def above(cls, count: int) -> TooManyBoxes:
        return cls(f"Leave out the images that have more than {count:,} boxes.", {"max_boxes": count})


Checked = tuple[Estimate, "Fault | None"]


class MemoryChecks:
    """For one split."""

    def __init__(self, spec: ScanSpec, split: Split, limits: Limits) -> None:
        self._spec = spec
        self._split = split
        self._limits = limits
        self._budget_text = format_bytes(limits.budget)
        self._targets_bounded = spec.guard("targets") == Targets.BOUNDED
        # A data set has few distinct sizes, and these two depend on nothing else.
        self._paste_for = functools.lru_cache(maxsize=4096)(self._paste)
        self._network_for = functools.lru_cache(maxsize=4096)(self._network)

    def check(self, sample: Sample, source: Source, path: str, page: Page) -> Iterator[Checked]:
        """An estimate for each site that the sample passes, each with its fault if it has one."""
        split, instances, size = self._split, sample.instances or 0, page.size
        if split.page_costs:
            estimate, decoding_fault = self._decoding(split.page_costs, path, page)
            yield estimate, decoding_fault
            if decoding_fault:
                return
        elif size[0] * size[1] > _HUGE_IMAGE and (needed := _DECODING_BYTES * size[0] * size[1]) > self._limits.host:
            message = f"Its header says {size[1]}x{size[0]}. Decoding alone would take {format_bytes(needed)}."
            fault = Fault(Code.INPUT_TOO_LARGE, Severity.ERROR, message, bytes=needed)
            yield Estimate(needed, Site.INPUT, path, size, instances), fault
            return
        if split.mask_head:
            needed, guard, paste_fault = self._paste_for(size)
            yield Estimate(needed, Site.PASTE, path, size, split.max_instances, guard), paste_fault
        if split.resize:
            shape = split.resize(size)
            yield Estimate(4 * split.planes * shape[0] * shape[1], Site.INPUT, path, shape, instances), None
            if split.network or split.judge_step:
                needed, guard, input_fault = self._network_for(size, shape)
                yield Estimate(needed, Site.NETWORK, path, shape, instances, guard), input_fault
        if sample.polygons and any(polygon.is_far_outside(size) for polygon in sample.polygons):
            yield self._far_polygon(sample, source, path, size)
        if split.mask_size and split.trains and instances:
            yield self._truth_masks(path, split.mask_size(size), instances)

    def _decoding(self, costs: PageCosts, path: str, page: Page) -> Checked:
        """The price for which a protected service would refuse the page."""
        if self._split.is_exported:
            costs = replace(costs, resize=self._split.resize)
        needed, (height, width) = costs.price(page, may_enlarge=False), page.size
        estimate = Estimate(needed, Site.DECODING, path, page.size)
        if needed <= self._limits.host:
            return estimate, None
        message = (
            f"Decoding and preparing this {width}x{height} image takes an estimated {format_bytes(needed)} before any "
            f"network runs, and the host has {format_bytes(self._limits.host)} for it.{self._spec.caveat} "
            "A protected service refuses it with BudgetError."
        )
        fix = Fix("Scale it down or cut it into parts, or give the process more host memory.")
        return estimate, Fault(Code.INPUT_TOO_LARGE, Severity.ERROR, message, fix, needed)

    def _protected(self, setting: str) -> Fix:
        return self._spec.fix_with(f"memsafe.{setting}", protected=True)

    def _paste(self, size: Size) -> tuple[int, str | None, Fault | None]:
        split, limits, head = self._split, self._limits, self._split.mask_head
        assert head
        pixels = size[0] * size[1]
        stock = paste_bytes(head, limits.device, split.max_instances, pixels, split.batch_size)
        compact = rle_bytes(split.max_instances, size[1])
        mode = self._spec.guard("paste") if head.known else Paste.OFF
        dense = split.max_instances * pixels * head.output * split.batch_size
        needed_by_mode: dict[str, int] = {Paste.OFF: stock, Paste.CHUNK: dense}
        needed = needed_by_mode.get(mode, compact)
        if needed <= limits.budget or mode in (Paste.RLE, Paste.CAP):
            return needed, "paste" if stock > limits.budget >= needed else None, None
        basis = "the dense result" if mode == Paste.CHUNK else head.basis(limits.device)
        message = (
            f"Pasting up to {counted(split.max_instances, 'mask')} at the original {size[1]}x{size[0]} takes an estimated "
            f"{format_bytes(needed)} ({basis}), over the budget of {self._budget_text}.{self._spec.caveat}"
        )
        if not head.known:
            fix = Fix("Scale the evaluation images and their labels down.")
        else:
            message += f" Protected, it takes about {format_bytes(compact)}, with the same masks."
            text, details = self._protected("paste=rle")
            fix = Fix(text, {**details, "protected_bytes": compact})
        return needed, None, Fault(Code.PASTE_TOO_LARGE, Severity.ERROR, message, fix, needed)

    def _network(self, size: Size, shape: Size) -> tuple[int, str | None, Fault | None]:
        split, limits, network = self._split, self._limits, self._split.network
        if split.judge_step:
            step = split.judge_step(size, shape, limits)
            if step.fix is None:
                return step.bytes, step.guard, None
            return step.bytes, None, Fault(Code.INPUT_TOO_LARGE, step.severity, step.message, step.fix, step.bytes)
        assert network and split.resize
        pixels = shape[0] * shape[1] * split.batch_size
        needed = network.peak(limits.device, pixels) + int(network.reads_lines * LINE_ATTENTION * shape[1] ** 2)
        in_bands, mode = network.peak_in_bands(limits.device, pixels), self._spec.guard("oversize")
        fits, bands_fit, blown_up = needed <= limits.budget, in_bands <= limits.budget, is_blown_up(size, shape)
        blown_up &= not network.reads_lines
        if fits and (not blown_up or is_guarded(mode)):
            return needed, None, None
        handling = handling_of(mode, bands_fit, can_tile=not split.resize_option)
        if handling in (Handling.BANDS, Handling.AS_ASKED):
            return limits.budget, "oversize", None

        message = f"This {size[1]}x{size[0]} image reaches the network as {shape[1]}x{shape[0]}"
        if blown_up:
            message += ", blown up by the rule for its short side"
        message += (
            f". A step takes an estimated {format_bytes(needed)} ({network.basis(limits.device)}), "
            f"{'within' if fits else 'over'} the budget of {self._budget_text}."
        )
        if split.resize_option:
            message += " This network was not measured, so this is the cautious case."
            is_sure = needed > 2 * limits.budget
        else:
            message += self._spec.caveat
            is_sure = not fits
        fallback = "scaled down" if split.resize_option or blown_up else "cut into tiles"
        if network.reads_lines:
            message += " Protected, it is squeezed, which is not exact."
        elif split.is_exported and not bands_fit:
            message += f" Protected, it is refused with BudgetError. Bands would need {format_bytes(in_bands)}."
        elif bands_fit:
            message += f" Protected, it runs in bands, with the same result, in as little as {format_bytes(in_bands)}."
        else:
            message += f" Protected, it is {fallback}, which is not exact. Bands would need {format_bytes(in_bands)}."
        fix = self._protected("oversize=auto")
        if handling is Handling.LAST_RESORT:
            fix = Fix(fix_for_exact_result(in_bands))
            needed, is_sure = limits.budget, False
        if split.resize_option and not bands_fit:
            side = min(self._longest_side(network), _USUAL_LONG_SIDE)
            message += f" The fix repeats the reader's transforms, with a Resize to {side} px."
            fix = self._spec.fix_with(split.resize_option(side))
        if split.own_fix:
            fix = split.own_fix(self._longest_side(network))
        if split.resize.unknown:
            message += f" That is so only if {', '.join(split.resize.unknown)} does not make it smaller."
            is_sure = False
        details = {**fix.details, "input_shape": list(shape), "largest_tensor": network.largest * pixels}
        details["bytes_in_bands"] = None if network.reads_lines else in_bands
        severity = Severity.ERROR if is_sure else Severity.WARNING
        return needed, None, Fault(Code.INPUT_TOO_LARGE, severity, message, Fix(fix.text, details), needed)

    def _longest_side(self, network: NetworkCosts) -> int:
        """Of a square input that fits."""
        pixels = network.pixels_within(self._limits.device, self._limits.budget) // self._split.batch_size
        return max(32, math.isqrt(pixels) // 128 * 128)

    def _far_polygon(self, sample: Sample, source: Source, path: str, size: Size) -> Checked:
        nothing = Estimate(0, Site.BORDER_MAP, path, size, sample.instances or 0)
        if self._split.draws_border_maps and self._targets_bounded:
            return nothing._replace(guard="targets"), None
        far = (polygon for polygon in sample.polygons if polygon.is_far_outside(size))
        worst = max(far, key=lambda polygon: border_map_bytes(*polygon))
        x, y = max(zip(*worst), key=lambda point: abs(point[0]) + abs(point[1]))
        message = (
            f"{place_of(sample, source)}: a polygon reaches ({x:g}, {y:g}), far outside this {size[1]}x{size[0]} image."
        )
        if not self._split.draws_border_maps:
            return nothing, Fault(Code.POLYGON_TOO_LARGE, Severity.WARNING, message)
        needed = border_map_bytes(*worst)
        message += (
            f" DB's border map covers a polygon's whole extent: an estimated {format_bytes(needed)} in a loader worker "
            "(measured per pixel), and more when augmentation enlarges it. Protected, it takes a few MiB."
        )
        severity = Severity.ERROR if needed > min(GIB, self._limits.host) else Severity.WARNING
        return nothing._replace(bytes=needed), Fault(Code.POLYGON_TOO_LARGE, severity, message, bytes=needed)

    def _truth_masks(self, path: str, size: Size, instances: int) -> Checked:
        one_mask = DENSE_TRUTH * size[0] * size[1]
        needed, share = one_mask * instances, self._limits.host // max(1, self._split.workers)
        estimate = Estimate(needed, Site.TRUTH_MASKS, path, size, instances)
        if self._targets_bounded and self._split.masks_boundable:
            return estimate._replace(bytes=one_mask, guard="targets" if needed > share else None), None
        if needed <= share:
            return estimate, None
        message = (
            f"Poly2Mask draws its {counted(instances, 'instance')} at full size: an estimated {format_bytes(needed)} "
            f"(derived), over a loader worker's share of {format_bytes(share)}. "
        )
        if self._split.masks_boundable:
            message += f"Protected, it takes about {format_bytes(one_mask)}, with the same targets."
            fix = self._protected("targets=bounded")
        else:
            message += "No guard can bound that, because a transform needs all the masks before any resize."
            fix = TooManyBoxes.above(share // one_mask)
        return estimate, Fault(Code.DENSE_GROUND_TRUTH, Severity.ERROR, message, fix, needed)
