"""Runs a network once on a small input, and notes each call of a layer with the memory that it takes."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from .arguments import Arguments, leaves
from .backend import Backend, PeakMeter
from .signature import Signature, is_map, is_plain

__all__ = ["Call", "CallKeys", "trace"]

_MAX_TRACES = 4


@dataclass(eq=False)
class Call:
    """One call of a layer. Sizes are bytes on the small input, counted from the moment of the call."""

    layer_reference: Callable[[], Any] = lambda: None
    """Weak, so that a trace does not keep its network alive. The root stands for the caller, and has no layer."""
    arguments: Signature | None = None
    """None if they could not be made again for an experiment."""
    signature: Signature | None = None
    """The same, but None if the call cannot run in bands, whatever it computes."""
    held_by_caller: int = 0
    """What the calling layer had allocated, and still held, when it made this call."""
    input_bytes: int = 0
    output_bytes: int = 0
    peak: int = 0
    own_peak: int = 0
    """The highest point outside the calls of its children."""
    work: int = 0
    """The bytes that it and its children allocate in all. This stands in for its time."""
    min_height: int = 0
    """Of the lowest map that it or a child takes or returns."""
    is_repeatable: bool = True
    """False if running it for each band would show: it stores something, is watched by a hook, or is compiled."""
    pools_globally: bool = False
    """Whether it or a child turns a map into something without rows."""
    children: dict[tuple[int, int], Call] = field(default_factory=dict)
    """By the key that `CallKeys` gives."""

    @property
    def layer(self) -> Any:
        return self.layer_reference()

    def walk(self) -> Iterator[Call]:
        yield self
        for child in self.children.values():
            yield from child.walk()


class CallKeys:
    """Tells apart the calls that one layer makes. A child that is called twice gets two keys."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()

    def next_for(self, layer: Any) -> tuple[int, int]:
        self._counts[id(layer)] += 1
        return id(layer), self._counts[id(layer)]


def trace(backend: Backend, run: Callable[[], object]) -> Call:
    """The tree of the calls that `run` makes.

    A loader's thread may allocate or free meanwhile, so the trace is repeated until two in a row agree.
    """
    last_sizes = None
    for _ in range(_MAX_TRACES):
        with backend.experimenting(), backend.metering() as meter:
            root = _Tracer(backend, meter).trace(run)
        sizes = [(call.held_by_caller, call.own_peak) for call in root.walk()]
        if sizes == last_sizes:
            break
        last_sizes = sizes
    return root


@dataclass
class _Frame:
    call: Call
    start: int
    """The bytes that were allocated when the call began."""
    resumed_at: int
    """The same, when it last got control back from a child."""
    keys: CallKeys = field(default_factory=CallKeys)


class _Tracer:
    def __init__(self, backend: Backend, meter: PeakMeter) -> None:
        self._backend = backend
        self._meter = meter
        self._stack: list[_Frame] = []

    def trace(self, run: Callable[[], object]) -> Call:
        root = Call()
        with self._backend.intercepting(self._on_call):
            self._run(root, run)
        return root

    def _on_call(self, layer: Any, forward: Callable[..., Any], arguments: Arguments) -> Any:
        backend, caller = self._backend, self._stack[-1]
        self._count_own_work(caller)
        call = Call(weakref.ref(layer), held_by_caller=self._meter.now() - caller.start)
        caller.call.children[caller.keys.next_for(layer)] = call
        state, signature = backend.state_of(layer), Signature.of(backend, arguments)
        try:
            output = self._run(call, lambda: arguments.apply(forward))
        finally:
            caller.resumed_at = self._meter.now()
        call.is_repeatable &= backend.state_of(layer) == state and not backend.is_opaque(layer)
        self._describe(call, signature, leaves(arguments), leaves(output))
        return output

    def _run(self, call: Call, run: Callable[[], Any]) -> Any:
        """The sizes are noted even if `run` raises, since a caller may stop the trace early in that way."""
        self._meter.take_peak()
        frame = _Frame(call, self._meter.now(), self._meter.now())
        self._stack.append(frame)
        try:
            return run()
        finally:
            self._stack.pop()
            self._count_own_work(frame)
            children = call.children.values()
            call.peak = max([call.own_peak, *(child.held_by_caller + child.peak for child in children)])
            call.work += sum(child.work for child in children)
            call.pools_globally = any(child.pools_globally for child in children)
            call.is_repeatable = all(c.is_repeatable and not self._backend.has_hooks(c.layer) for c in children)

    def _count_own_work(self, frame: _Frame) -> None:
        peak = self._meter.take_peak()
        frame.call.own_peak = max(frame.call.own_peak, peak - frame.start)
        frame.call.work += max(0, peak - frame.resumed_at)

    def _describe(self, call: Call, signature: Signature | None, inputs: list[Any], outputs: list[Any]) -> None:
        backend = self._backend
        input_maps = [value for value in inputs if is_map(backend, value)]
        output_maps = [value for value in outputs if is_map(backend, value)]
        call.arguments = signature
        call.input_bytes = sum(map(backend.bytes_of, input_maps))
        call.output_bytes = sum(map(backend.bytes_of, output_maps))
        heights = [value.shape[2] for value in input_maps + output_maps]
        heights += [child.min_height for child in call.children.values() if child.min_height]
        call.min_height = min(heights, default=0)
        call.pools_globally |= bool(input_maps) and not output_maps and any(map(backend.is_tensor, outputs))
        has_plain_output = all(is_map(backend, value) or is_plain(backend, value) for value in outputs)
        if output_maps and has_plain_output and call.is_repeatable and not call.pools_globally:
            call.signature = signature
