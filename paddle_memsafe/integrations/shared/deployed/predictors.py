"""One Paddle Inference predictor: its device, its guard, and the memory that it keeps between calls."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ....guards.ledger import Ledger
from ....guards.oversize import OversizeGuard
from ....guards.sharing import BudgetGate
from ....guards.text_lines import LineGuard
from ....probes.allocator import Allocator
from ....probes.budget import MemorySource, memory_source
from ....probes.gpu import GpuMemory
from ....probes.heap import map_large_blocks, trim_heap
from ....probes.readings import MemoryLimit
from ....runtime import current
from ....runtime.service import service
from ....shortages import shortage_of
from ....terms import DeviceKind, Series
from ...frameworks.paddle.measuring import peak_of
from .exported import Engine, ExportedModel
from .idle_memory import CardIdleMemory, HostIdleMemory, IdleMemory
from .protocols import NativePredictor
from .queues import ServiceGate, SharedMemory, host_ledger

__all__ = ["Predictor", "RunModel", "predictor_for"]

RunModel = Callable[[np.ndarray], list[np.ndarray]]
"""Runs a predictor on a `[batch, channels, height, width]` array, and returns its outputs."""

_NEAR_THE_LIMIT = 512  # bytes a pixel: a light detector's cost, with the holes that it leaves in the heap


class Predictor:
    """`native` is Paddle's predictor, and `device` a name such as `cpu` or `gpu:1`.

    Without an `engine`, it cannot run in bands.
    """

    def __init__(self, native: NativePredictor, device: str, engine: Engine | None) -> None:
        import paddle

        self.exported = ExportedModel(engine) if engine else None
        self._native = weakref.ref(native)
        self._allocator = Allocator(paddle, device)
        self._allocator.warn_if_not_counted()
        self._lock = threading.RLock()  # Paddle's predictor keeps its inputs and outputs in itself
        self._idle_memory = current().state(IdleMemory).on(self._allocator)
        self._idle_memory.predictors[self] = None
        source = memory_source(device, self._allocator)
        ledger = _ledger_of(source, self._allocator.device_name)
        self._memory = SharedMemory(_ReclaimableMemory(source, self._idle_memory), ledger)
        threads = current().state(BudgetGate).for_device(self._allocator.device_name)
        self._gate = ServiceGate(threads, ledger, self._memory)
        self.guard = OversizeGuard(self._memory, self._gate, current().reporter.guard_acted)
        self._line_guards: dict[int, LineGuard] = {}
        self._last_shape: tuple[int, ...] = ()

    def line_guard(self, height: int) -> LineGuard:
        """Its guard as a recogniser of lines of this height."""
        return self._line_guards.setdefault(height, LineGuard(height, self._memory, self._gate))

    def prepare_to_fail(self, pixels: int) -> None:
        """Call before an input that may pass an rlimit.

        A failed try would leave the heap at the limit for good, with no room for the code that oneDNN compiles next.
        """
        limit = self._memory.limit()
        if limit.kind.is_per_process and pixels * _NEAR_THE_LIMIT > limit.free:
            map_large_blocks()

    def run(self, run_model: RunModel, x: np.ndarray) -> list[np.ndarray]:
        """Run it for one thread at a time. If memory runs out, what it had allocated is freed."""
        with service().call() as call, self._lock:
            for idle_memory in (self._idle_memory, current().state(IdleMemory).host):
                call.when_done[idle_memory] = idle_memory.return_if_large
            if x.shape != self._last_shape:  # oneDNN would keep a set of tensors for each shape
                self.clear_tensors()
            self._last_shape = x.shape
            try:
                outputs = _run_where_onednn_compiles(run_model, x)
                service().note_memory()
                return outputs
            except Exception as error:
                if shortage_of(error):
                    self.release()
                    trim_heap()
                    map_large_blocks()
                raise

    def measure(self, run_model: RunModel, channels: int, size: tuple[int, int]) -> int | None:
        """The peak bytes for one blank input, or None if that is not known.

        Paddle 3 holds Python's lock while a predictor runs, so no thread can watch it. On a CPU the peak counter is
        read instead, and on a GPU what the allocator has had to reserve.
        """
        with self._lock:
            self.release()  # or it would reuse the tensors of an earlier call
            self._allocator.reset_host_peak()
            reserved = self._gpu_reserved()
            try:
                blank = np.zeros((1, channels, *size), np.float32)
                peak = peak_of(lambda: _run_where_onednn_compiles(run_model, blank), self._allocator)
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
        native = self._native()
        if native is not None and self._lock.acquire(blocking=False):
            try:
                native.clear_intermediate_tensor()
            finally:
                self._lock.release()

    def _gpu_reserved(self) -> int:
        return self._allocator.sizes().get(Series.GPU_RESERVED, 0)


def _ledger_of(source: MemorySource, device: str) -> Ledger:
    """Without a UUID, only processes that were shown the same cards are known to mean the same one by a number."""
    if not isinstance(source, GpuMemory):
        return host_ledger()
    shown = sorted(item for item in os.environ.items() if item[0].endswith("VISIBLE_DEVICES"))
    return Ledger(source.uuid() or f"{device} {shown}", lambda: source.limit().free, is_host=False)


class _ReclaimableMemory:
    """A device's `MemorySource`, whose cache includes what each predictor on that device keeps from its earlier calls."""

    def __init__(self, source: MemorySource, idle_memory: HostIdleMemory | CardIdleMemory) -> None:
        self._source = source
        self._idle_memory = idle_memory

    @property
    def device(self) -> DeviceKind:
        return self._source.device

    def limit(self) -> MemoryLimit:
        return self._source.limit()

    def release_cache(self) -> None:
        self._idle_memory.return_all()


class _Compiler(threading.local):
    has_failed = False


def _run_where_onednn_compiles(run_model: RunModel, x: np.ndarray) -> list[np.ndarray]:
    """Once oneDNN's compiler has run out of memory in a thread, it fails there for good. Another thread then runs it."""
    compiler = current().state(_Compiler)
    if compiler.has_failed:
        with ThreadPoolExecutor(1) as pool:
            try:
                running = pool.submit(run_model, x)
            except RuntimeError as error:
                raise MemoryError("there is no room for the stack of another thread") from error
            return running.result()
    try:
        return run_model(x)
    except RuntimeError as error:
        compiler.has_failed = "could not create a primitive" in str(error)
        raise


class _Predictors:
    def __init__(self) -> None:
        self.by_native: weakref.WeakKeyDictionary[NativePredictor, Predictor] = weakref.WeakKeyDictionary()


def predictor_for(native: NativePredictor, device: str, engine: Callable[[], Engine | None]) -> Predictor:
    known = current().state(_Predictors).by_native
    return known.get(native) or known.setdefault(native, Predictor(native, device, engine()))
