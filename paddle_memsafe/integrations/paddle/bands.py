"""Paddle's side of running a network in bands."""

from __future__ import annotations

import copy
import ctypes
import functools
import inspect
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np

from ...guards.bands.arguments import Arguments
from ...guards.bands.backend import Handler
from ...probes.allocator import Allocator
from ...runtime.rewiring import temporary_attr
from ...terms import Series
from .experiments import experimenting, stored_values
from .meter import Meter, metering

__all__ = ["PaddleBackend", "is_compiled"]

_FLOAT32_ON_CPU = 2e-5
_TF32 = 4e-3  # cuDNN may compute float32 with 10 bits, by another algorithm for each shape
_FLOAT16 = 1e-2
_BFLOAT16 = 5e-2
_ABSURD_SHAPE = [3, 5, 7, 1, 1]


def is_compiled(layer: Any) -> bool:
    """Whether a layer runs a static program: it was loaded by `jit.load`, or converted by `to_static`."""
    import paddle

    is_converted = _is_static(inspect.unwrap(layer.forward, stop=_is_static))
    return is_converted or type(layer).__name__ == paddle.jit.TranslatedLayer.__name__


class PaddleBackend:
    """The `Backend` of one network. One thread at a time may use it."""

    def __init__(self, network: Any, series: Series, precision: str) -> None:
        import paddle

        self._paddle = paddle
        self._network = weakref.ref(network)
        self._series = series
        self._precision = precision
        self._handlers: list[Handler | None] = []

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, self._paddle.Tensor)

    def is_float(self, tensor: Any) -> bool:
        return bool(self._paddle.is_floating_point(tensor))

    def bytes_of(self, tensor: Any) -> int:
        return int(math.prod(tensor.shape) * tensor.element_size())

    def empty(self, shape: Sequence[int], dtype: Any) -> Any:
        return self._paddle.empty(list(shape), dtype)

    def copy_rows(self, tensor: Any, start: int, stop: int) -> Any:
        batch, channels, _, width = tensor.shape
        rows = self.empty([batch, channels, stop - start, width], tensor.dtype)
        self.write_rows(rows, 0, tensor, range(start, stop))
        return rows

    def write_rows(self, target: Any, start: int, source: Any, rows: range) -> None:
        if _is_plain_host_memory(target) and _is_plain_host_memory(source):  # NumPy copies ten times faster
            _host_view(target)[:, :, start : start + len(rows)] = _host_view(source)[:, :, rows.start : rows.stop]
        else:
            target[:, :, start : start + len(rows)] = source[:, :, rows.start : rows.stop]

    def release(self, tensor: Any) -> None:
        self._paddle.full(_ABSURD_SHAPE, float("nan"))._share_underline_tensor_to(tensor)

    def to_numpy(self, tensor: Any) -> np.ndarray:
        return np.asarray(tensor.astype("float32").numpy())

    def from_numpy(self, values: np.ndarray, dtype: Any) -> Any:
        return self._paddle.to_tensor(values).astype(dtype)

    def rounding(self) -> float:
        full_precision = _FLOAT32_ON_CPU if self._series is Series.CPU else _TF32
        return {"float16": _FLOAT16, "bfloat16": _BFLOAT16}.get(self._precision, full_precision)

    @contextmanager
    def intercepting(self, handler: Handler | None) -> Iterator[None]:
        """The outermost block gives each layer a `forward` attribute of its own, and takes it away again."""
        with ExitStack() as cleanup:
            for layer in () if self._handlers else _examinable_layers(self._network()):
                dispatch = functools.partial(self._dispatch, threading.get_ident(), layer, layer.forward)
                functools.update_wrapper(dispatch, layer.forward, assigned=(), updated=())  # for `inspect.signature`
                cleanup.enter_context(temporary_attr(layer, "forward", dispatch))
            self._handlers.append(handler)
            cleanup.callback(self._handlers.pop)
            yield

    def _dispatch(self, thread: int, layer: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        handler = self._handlers[-1] if threading.get_ident() == thread and self._handlers else None
        return handler(layer, forward, Arguments(args, kwargs)) if handler else forward(*args, **kwargs)

    def forward_of(self, layer: Any) -> Callable[..., Any]:
        forward: Callable[..., Any] = layer.forward
        is_intercepted = isinstance(forward, functools.partial) and forward.func == self._dispatch
        return vars(forward)["__wrapped__"] if is_intercepted else forward

    def metering(self) -> AbstractContextManager[Meter]:
        return metering(Allocator(self._paddle), self._series)

    def experimenting(self) -> AbstractContextManager[None]:
        return experimenting(self._network())

    def state_of(self, layer: Any) -> object:
        return stored_values(layer)

    def is_opaque(self, layer: Any) -> bool:
        return is_compiled(layer)

    def has_hooks(self, layer: Any) -> bool:
        return bool(layer._forward_pre_hooks or layer._forward_post_hooks)

    def is_plain_convolution(self, layer: Any) -> bool:
        if not isinstance(layer, self._paddle.nn.Conv2D) or type(layer).forward is not self._paddle.nn.Conv2D.forward:
            return False
        is_padded_by_zeros = layer._padding_mode == "zeros" and layer._padding_algorithm == "EXPLICIT"
        return is_padded_by_zeros and layer._data_format == "NCHW" and len(layer._updated_padding) == 2

    def convolve_rows(self, layer: Any, x: Any, start: int, stop: int) -> Any:
        """The layer's own `forward` runs on just the rows that it needs, padded only where they pass the image's edge."""
        stride, (padding, side_padding) = layer._stride[0], layer._updated_padding
        reach, height = layer._dilation[0] * (layer.weight.shape[2] - 1) + 1, x.shape[2]
        stop = min(stop, (height + 2 * padding - reach) // stride + 1)
        if start >= stop:
            return None
        first, last = start * stride - padding, (stop - 1) * stride - padding + reach
        rows = self.copy_rows(x, max(0, first), min(height, last))
        if first < 0 or last > height:
            rows = self._paddle.nn.functional.pad(rows, [0, 0, max(0, -first), max(0, last - height)])
        unpadded = copy.copy(layer)
        vars(unpadded)["_updated_padding"] = [0, side_padding]
        return type(layer).forward(unpadded, rows)


def _is_plain_host_memory(tensor: Any) -> bool:
    return bool(tensor.place.is_cpu_place() and hasattr(tensor, "is_contiguous") and tensor.is_contiguous())


def _host_view(tensor: Any) -> np.ndarray:
    """A writable view of a contiguous map on the host, with its columns as raw bytes. It must not outlive the map."""
    shape = [*tensor.shape[:3], tensor.shape[3] * tensor.element_size()]
    memory = (ctypes.c_uint8 * math.prod(shape)).from_address(tensor.data_ptr())
    return np.ctypeslib.as_array(memory).reshape(shape)


def _is_static(function: Any) -> bool:
    return type(function).__name__.endswith("StaticFunction")


def _examinable_layers(network: Any) -> list[Any]:
    """The network and its layers, each once, but none from inside a compiled layer."""
    found, waiting = {}, [network]
    while waiting:
        layer = waiting.pop()
        if id(layer) not in found:
            found[id(layer)] = layer
            waiting += [] if is_compiled(layer) else list(layer.children())
    return list(found.values())
