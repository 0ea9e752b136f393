"""Frees the maps that a layer still holds but will not use again.

Python keeps a local variable alive until its function returns. So a detector may hold all of its backbone's outputs
while its neck runs, and a neck all of its intermediate maps. Bands cannot shrink those, and they often set the peak.

Whether a map is needed again is found by experiment. The layer runs on small random maps, and at some moment that map's
tensor is given a tiny NaN array of an absurd shape in place of its own. Any later use then raises or changes the
output. If neither happens, the same is done on the real input.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ...shortages import shortage_of
from .arguments import Arguments, leaves
from .backend import Backend, PeakMeter
from .signature import is_map
from .trace import Call

__all__ = ["Releaser", "Releases", "find_releases"]

_MAX_CANDIDATES = 6
_LEAST_SHARE = 0.04  # of the layer's own peak. A smaller map is not worth an experiment


class Sighting(NamedTuple):
    """Where a map is first seen. Moment 2n is just before the layer's nth call of a child, and 2n + 1 just after."""

    moment: int
    leaf: int
    """Its place among that call's arguments, or among its outputs."""


@dataclass(frozen=True)
class Releases:
    """When to free which maps in one call, and the call's sizes if that is done."""

    moments: Mapping[Sighting, int]
    own_peak: int
    held: list[int]
    """`held_by_caller`, for each child in turn."""


class Releaser:
    """Frees maps at their moments. Make one for each run of the layer, and pass it the layer's calls of children."""

    def __init__(self, backend: Backend, moments: Mapping[Sighting, int]) -> None:
        self._backend = backend
        self._moments = moments
        self._moment = 0
        self._due: list[tuple[int, weakref.ref[Any]]] = []

    def call(self, run: Callable[[], Any], arguments: Arguments) -> Any:
        self.visit(leaves(arguments))
        output = run()
        self.visit(leaves(output))
        return output

    def visit(self, values: list[Any]) -> None:
        for leaf, value in enumerate(values):
            moment = self._moments.get(Sighting(self._moment, leaf))
            if moment is not None and is_map(self._backend, value):
                self._due.append((moment, weakref.ref(value)))
        for moment, reference in self._due:
            tensor = reference() if moment == self._moment else None
            if tensor is not None and not any(tensor is value for value in values):
                self._backend.release(tensor)
        self._moment += 1


@dataclass
class _Candidate:
    sighting: Sighting
    bytes: int
    reference: weakref.ref[Any]
    last_seen: int
    last_alive: int


@dataclass
class _Run:
    outputs: list[np.ndarray] = field(default_factory=list)
    own_peak: int = 0
    held: list[int] = field(default_factory=list)
    candidates: list[_Candidate] = field(default_factory=list)
    """The maps that were made inside the layer, and ended with it."""


def find_releases(backend: Backend, call: Call) -> Releases | None:
    """None if nothing can be freed early."""
    if not (call.arguments and call.is_repeatable and call.children):
        return None
    usual = _try(backend, call, {})
    if usual is None or len(usual.held) != len(call.children):
        return None
    moments: dict[Sighting, int] = {}
    lean = usual
    large = [found for found in usual.candidates if found.bytes >= _LEAST_SHARE * call.own_peak]
    for candidate in sorted(large, key=lambda found: -found.bytes)[:_MAX_CANDIDATES]:
        first, last = candidate.last_seen + 1, candidate.last_alive
        moment = first  # usually right. If not, bisect
        while first <= last:
            run = _try(backend, call, {**moments, candidate.sighting: moment})
            if run and _same(run.outputs, usual.outputs):
                moments[candidate.sighting], lean, last = moment, run, moment - 1
            else:
                first = moment + 1
            moment = (first + last) // 2
    return Releases(moments, lean.own_peak, lean.held) if moments else None


def _same(outputs: list[np.ndarray], expected: list[np.ndarray]) -> bool:
    return len(outputs) == len(expected) and all(map(np.array_equal, outputs, expected))


def _try(backend: Backend, call: Call, moments: Mapping[Sighting, int]) -> _Run | None:
    """Run the layer at its traced size. None if it raises."""
    assert call.arguments
    random = np.random.default_rng(0)
    maps = [backend.from_numpy(random.random(shape.shape, np.float32), shape.dtype) for shape in call.arguments.maps]
    try:
        with backend.experimenting(), backend.metering() as meter:
            observer = _Observer(backend, meter, Releaser(backend, moments))
            with backend.intercepting(observer.on_call):
                output = call.arguments.filled(maps).apply(backend.forward_of(call.layer))
            observer.note_own_peak()
    except Exception as error:
        if shortage_of(error):
            raise
        return None
    run = observer.run
    run.outputs = [backend.to_numpy(value) for value in leaves(output) if backend.is_tensor(value)]
    run.candidates = [found for found in run.candidates if found.reference() is None]
    return run


class _Observer:
    def __init__(self, backend: Backend, meter: PeakMeter, releaser: Releaser) -> None:
        self.run = _Run()
        self._backend = backend
        self._meter = meter
        self._releaser = releaser
        self._start = meter.now()
        self._moment = 0

    def on_call(self, layer: Any, forward: Callable[..., Any], arguments: Arguments) -> Any:
        self.note_own_peak()
        self._visit(leaves(arguments))
        self.run.held.append(self._meter.now() - self._start)
        with self._backend.intercepting(None):
            output = arguments.apply(forward)
        self._visit(leaves(output))
        self._meter.take_peak()
        return output

    def note_own_peak(self) -> None:
        self.run.own_peak = max(self.run.own_peak, self._meter.take_peak() - self._start)

    def _visit(self, values: list[Any]) -> None:
        self._releaser.visit(values)
        alive = {id(tensor): found for found in self.run.candidates if (tensor := found.reference()) is not None}
        for found in alive.values():
            found.last_alive = self._moment
        for leaf, value in enumerate(values):
            if id(value) in alive:
                alive[id(value)].last_seen = self._moment
            elif is_map(self._backend, value):
                with suppress(TypeError):  # an old framework's tensors take no weak references
                    sighting, size = Sighting(self._moment, leaf), self._backend.bytes_of(value)
                    alive[id(value)] = _Candidate(sighting, size, weakref.ref(value), self._moment, self._moment)
                    self.run.candidates.append(alive[id(value)])
        self._moment += 1
