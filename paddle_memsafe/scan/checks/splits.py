"""Runs every check over one data set, and those checks that concern the set as a whole."""

from __future__ import annotations

import os
import statistics
from array import array
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from ...errors import MemSafeError
from ...findings import Finding
from ...input_costs import Page
from ...pricing import MANY_BOXES
from ...sizes import counted, format_bytes
from ...terms import Code, Severity
from ..labels import Sample, Source, read_samples
from ..limits import Limits
from ..resize import Size
from ..spec import Fix, ScanSpec, Split
from .documents import read_document
from .estimates import Site, WorstEstimates
from .files import Fault, check_file
from .matching import MatchingCheck
from .memory import MemoryChecks, TooManyBoxes
from .sources import SourceFindings

__all__ = ["Progress", "SplitResult", "scan_split"]

Progress = Callable[[Source, int], "bool | None"]
"""Hears now and then how many samples of a source are done. It may return True to leave the rest unread."""
_PROGRESS_EVERY = 512
_BATCHES_PER_WORKER = 2  # that a loader keeps ready
_FIX_THE_FILE = Fix("Correct the file, or its path in the config. Relative paths start at the current folder.")


@dataclass
class SplitResult:
    name: str
    samples: int = 0
    pdf_pages: int = 0
    """In all the samples that are PDFs."""
    findings: list[Finding] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    """Why label files could not be read."""
    not_examined: list[str] = field(default_factory=list)
    largest_image: Size = (0, 0)
    peaks: array[float] = field(default_factory=lambda: array("d"))
    """The predicted peak of each sample, at the costliest of the sites that are estimated."""
    peak: int = 0
    peak_site: Site | None = None
    """Where the largest of those is."""
    worst: WorstEstimates = field(default_factory=WorstEstimates)
    guarded: Counter[str] = field(default_factory=Counter)
    """Samples that would be findings but for a guard, by that guard's setting."""


def scan_split(spec: ScanSpec, split: Split, limits: Limits, progress: Progress) -> SplitResult:
    scanner = _SplitScanner(spec, split, limits)
    found = [scanner.read(source, progress) for source in split.sources]
    if scanner.result.pdf_pages:
        scanner.result.not_examined.append("the images inside PDFs")
    scanner.check_boxes()
    scanner.check_shared_memory()
    for source_findings in found:
        scanner.result.findings += source_findings.finish()
    return scanner.result


class _SplitScanner:
    def __init__(self, spec: ScanSpec, split: Split, limits: Limits) -> None:
        self._spec = spec
        self._split = split
        self._limits = limits
        self._memory = MemoryChecks(spec, split, limits)
        self._matching = MatchingCheck(spec, split, limits)
        self._box_counts = array("l")
        self._crowded: list[tuple[SourceFindings, Sample, str]] = []
        self.result = SplitResult(split.name)

    def read(self, source: Source, progress: Progress) -> SourceFindings:
        found, count = SourceFindings(self._spec, self._split, source), 0
        name = source.labels or source.images
        try:
            if source.images and not os.path.isdir(source.images):
                raise MemSafeError(f"{source.images}: no such folder")
            for count, sample in enumerate(read_samples(source), 1):
                self._check(sample, source, found)
                if count % _PROGRESS_EVERY == 0 and progress(source, count):
                    self.result.not_examined.append(f"{name} after its first {counted(count, 'sample')}")
                    break
            if not count:
                raise MemSafeError(f"{name} holds no images")
        except MemSafeError as error:
            self.result.refusals.append(str(error))
            self.result.not_examined.append(f"the rest of {name}" if count else name)
            exists = all(os.path.exists(path) for path in (source.images, source.labels) if path)
            code = Code.BAD_LABEL if exists else Code.MISSING_FILE
            found.add(Fault(code, Severity.ERROR, f"{error}.", _FIX_THE_FILE), Sample(None), name)
            found.sound_samples = 0  # `mend` would stop at the same place
        self.result.samples += count
        return found

    def _check(self, sample: Sample, source: Source, found: SourceFindings) -> None:
        if source.has_pdfs and sample.name and sample.name.lower().endswith(".pdf"):
            self._check_pdf(sample, source, source.paths.as_written(sample.name), found)
            return
        checked = check_file(sample, source)
        path, faults = checked.path, checked.faults
        if path and checked.header:
            found.found_as_written += checked.found is None
            page = Page((checked.header.height, checked.header.width))
            faults += self._price(sample, source, path, page, found)
        found.sound_samples += all(fault.fix for fault in faults)
        for fault in faults:
            if fault.code is Code.UNREADABLE_IMAGE and checked.header and not self._spec.trainer:
                fault = fault._replace(severity=Severity.WARNING)  # another OpenCV may do the reading
            found.add(fault, sample, path)

    def _check_pdf(self, sample: Sample, source: Source, path: str, found: SourceFindings) -> None:
        groups, faults = read_document(path, self._split.pdf_page)
        for alike in groups:
            faults += map(alike.named, self._price(sample, source, path, alike.page, found))
            self.result.pdf_pages += len(alike.numbers)
        found.sound_samples += 1
        for fault in faults:
            found.add(fault, sample, path)

    def _price(self, sample: Sample, source: Source, path: str, page: Page, found: SourceFindings) -> list[Fault]:
        result, faults = self.result, []
        if page.pixels > result.largest_image[0] * result.largest_image[1]:
            result.largest_image = page.size
        peak, site = 0, None
        for estimate, fault in self._memory.check(sample, source, path, page):
            result.worst.add(estimate)
            if estimate.bytes > peak and estimate.site is not Site.INPUT:
                peak, site = estimate.bytes, estimate.site
            if estimate.guard:
                result.guarded[estimate.guard] += 1
            if fault:
                faults.append(fault)
        if sample.instances and self._split.trains:
            if (matching := self._matching.add(path, sample.instances, page.size)) > peak:
                peak, site = matching, Site.MATCHING
            self._box_counts.append(sample.instances)
            if sample.instances >= MANY_BOXES:
                self._crowded.append((found, Sample(None, sample.line, instances=sample.instances), path))
        result.peaks.append(peak)
        if peak > result.peak:
            result.peak, result.peak_site = peak, site
        return faults

    def check_boxes(self) -> None:
        if not self._split.matchings:
            self._check_crowded_images()
            return
        self.result.findings += self._matching.findings()
        if self._matching.guarded:
            self.result.guarded["targets"] += self._matching.guarded

    def _check_crowded_images(self) -> None:
        """Where the assigner is not known, only the outliers can be named."""
        usual = statistics.median_low(self._box_counts) if self._crowded else 0
        fix = TooManyBoxes.above(max(MANY_BOXES - 1, 10 * usual))
        for found, sample, path in self._crowded:
            if (sample.instances or 0) > 10 * usual:
                message = (
                    f"It has {sample.instances:,} boxes, where the median image has {usual:,}. Matching anchors to "
                    "boxes takes memory in proportion, so training peaks on this image."
                )
                found.add(Fault(Code.DENSE_GROUND_TRUTH, Severity.WARNING, message, fix), sample, path)

    def check_shared_memory(self) -> None:
        if self._spec.is_protected:  # its loader then uses a pipe for what does not fit
            return
        split, free, inputs = self._split, self._limits.shared_memory, self.result.worst.at(Site.INPUT)
        if not (split.uses_shared_memory and split.resize and inputs) or free is None or split.resize.unknown:
            return
        needed = split.workers * _BATCHES_PER_WORKER * split.batch_size * inputs[0].bytes
        if needed > free >= split.least_shared_memory:
            fix = self._spec.fix_with(protected=True)
            message = (
                f"{counted(split.workers, f'{split.name} worker')} can queue an estimated {format_bytes(needed)} of batches, "
                f"but /dev/shm has {format_bytes(free)} free. They would die of a bus error. "
                "Under paddle-memsafe, what does not fit there goes through a pipe, with the same batches."
            )
            finding = Finding(Code.SHARED_MEMORY, Severity.ERROR, message, fix.text, None, needed, fix.details)
            self.result.findings.append(finding)
