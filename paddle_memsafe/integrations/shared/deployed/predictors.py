"""One Paddle Inference predictor: its device, its guard, and the memory that it keeps between calls."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ....guards.oversize import OversizeGuard
from ....guards.text_lines import LineGuard
from ....probes.heap import map_large_blocks, trim_heap
from ....runtime import current
from ....runtime.service import service
from ....shortages import shortage_of
from ....terms import Series
from ...frameworks.paddle.measuring import peak_of
from .devices import Device
from .exported import Engine, ExportedModel, Outline
from .idle_memory import IdleMemory
from .pricing import Pricing
from .protocols import NativePredictor
from .turns import lock_of

__all__ = ["Predictor", "RunModel", "predictor_for"]

RunModel = Callable[..., list[np.ndarray]]
"""Runs a predictor on its inputs, which are arrays in the order of their names, and returns its outputs."""

_NEAR_THE_LIMIT = 512  # bytes a pixel: a light detector's cost, with the holes that it leaves in the heap


class Predictor:
    """`native` is Paddle's predictor, and `device` a name such as `cpu` or `gpu:1`.

    Without an `engine`, it cannot run in bands.
    """

    def __init__(self, native: NativePredictor, device: str, engine: Engine | None) -> None:
        self.exported = ExportedModel(engine) if engine else None
        self.outline = Outline(self.exported.read_program if self.exported else lambda: None)
        self.pricing = Pricing(self.outline)
        self._native = weakref.ref(native)
        place = Device(device)
        self.memory, self._gate = place.memory, place.gate
        self._allocator, self._idle_memory = place.allocator, place.idle_memory
        self._allocator.warn_if_not_counted()
        self._idle_memory.predictors[self] = None
        self.guard = OversizeGuard(self.memory, self._gate, current().reporter.guard_acted)
        self._line_guards: dict[int, LineGuard] = {}
        self._last_shapes: list[tuple[int, ...]] = []

    def line_guard(self, height: int) -> LineGuard:
        """Its guard as a recogniser of lines of this height."""
        return self._line_guards.setdefault(height, LineGuard(height, self.memory, self._gate))

    def prepare_to_fail(self, pixels: int) -> None:
        """Call before an input that may pass an rlimit.

        A failed try would leave the heap at the limit for good, with no room for the code that oneDNN compiles next.
        """
        limit = self.memory.limit()
        if limit.kind.is_per_process and pixels * _NEAR_THE_LIMIT > limit.free:
            map_large_blocks()

    def run(self, run_model: RunModel, *inputs: np.ndarray) -> list[np.ndarray]:
        """Run it for one thread at a time. If memory runs out, what it had allocated is freed."""
        with service().call() as call, lock_of(self):
            for idle_memory in (self._idle_memory, current().state(IdleMemory).host):
                call.when_done[idle_memory] = idle_memory.return_if_large
            shapes = [each.shape for each in inputs]
            if shapes != self._last_shapes:  # oneDNN would keep a set of tensors for each shape
                self.clear_tensors()
            self._last_shapes = shapes
            try:
                outputs = _run_where_onednn_compiles(run_model, inputs)
                service().note_memory()
                return outputs
            except Exception as error:
                if shortage_of(error):
                    self.release()
                    trim_heap()
                    map_large_blocks()
                raise

    def measure(self, run_model: RunModel, channels: int, size: tuple[int, int]) -> int | None:
        """The peak bytes for one blank image, or None if that is not known."""
        return self.peak_of(run_model, [np.zeros((1, channels, *size), np.float32)])

    def peak_of(self, run_model: RunModel, inputs: Sequence[np.ndarray]) -> int | None:
        """The peak bytes of a call, or None if that is not known.

        Paddle 3 holds Python's lock while a predictor runs, so no thread can watch it. On a CPU the peak counter is
        read instead, and on a GPU what the allocator has had to reserve.
        """
        with lock_of(self):
            self.release()  # or it would reuse the tensors of an earlier call
            self._allocator.reset_host_peak()
            reserved = self._gpu_reserved()
            try:
                peak = peak_of(lambda: _run_where_onednn_compiles(run_model, inputs), self._allocator)
                return None if peak is None else max(peak, self._gpu_reserved() - reserved)
            except Exception as error:
                if shortage_of(error):
                    raise
                return None  # the model takes only one size
            finally:
                self.release()

    def release(self) -> None:
        """Free its tensors, and give its card's idle memory back to the driver."""
        self.clear_tensors()
        self._allocator.release_cache()

    def clear_tensors(self) -> None:
        """Free the tensors that it keeps from its largest call so far, unless another thread is using it."""
        native, lock = self._native(), lock_of(self)
        if native is not None and lock.acquire(blocking=False):
            try:
                native.clear_intermediate_tensor()
            finally:
                lock.release()

    def _gpu_reserved(self) -> int:
        return self._allocator.sizes().get(Series.GPU_RESERVED, 0)


class _Compiler(threading.local):
    has_failed = False


def _run_where_onednn_compiles(run_model: RunModel, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Once oneDNN's compiler has run out of memory in a thread, it fails there for good. Another thread then runs it."""
    compiler = current().state(_Compiler)
    if compiler.has_failed:
        with ThreadPoolExecutor(1) as pool:
            try:
                running = pool.submit(run_model, *inputs)
            except RuntimeError as error:
                raise MemoryError("there is no room for the stack of another thread") from error
            return running.result()
    try:
        return run_model(*inputs)
    except RuntimeError as error:
        compiler.has_failed = "could not create a primitive" in str(error)
        raise


class _Predictors:
    def __init__(self) -> None:
        self.by_native: weakref.WeakKeyDictionary[NativePredictor, Predictor] = weakref.WeakKeyDictionary()


def predictor_for(native: NativePredictor, device: str, engine: Callable[[], Engine | None]) -> Predictor:
    known = current().state(_Predictors).by_native
    return known.get(native) or known.setdefault(native, Predictor(native, device, engine()))
