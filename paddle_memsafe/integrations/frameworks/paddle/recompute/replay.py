"""One call of a block: its saved tensors are dropped, and made again when the backward pass asks for one.

Paddle's own `recompute` is not used. In 2.6 it cannot keep the random state on a CPU, and in 3 it rewinds NumPy's
random state, which a loader's thread is using meanwhile. Both update batch norm's statistics twice.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .....errors import MemSafeError
from .....guards.arguments import Arguments, leaves, with_leaves
from .....runtime import current
from .....runtime.rewiring import temporary_attr
from ....shared.random_streams import RandomStreams
from ..aliases import alias
from ..amp import amp_mode, in_amp_mode
from ..experiments import random_state, set_random_state
from ..offload.parking import Parked
from ..protocols import Layer, Tensor
from .loaders import Loaders
from .state import running_statistics
from .tensors import are_same, checksum

__all__ = ["Replay", "Saved"]


class Saved:
    """Stands in the autograd graph for a tensor that the backward pass will need."""

    def __init__(self, replay: Replay, tensor: Tensor) -> None:
        self.replay: Replay | None = replay
        self.is_weight = tensor.persistable
        self.tensor: Any = alias(tensor)

    def park(self) -> None:
        if self.tensor is not None and not self.is_weight and self.tensor._is_initialized():
            self.tensor = Parked(self.tensor)

    def take(self) -> Any:
        if self.tensor is None and self.replay:
            self.replay.run()
        if self.tensor is None:
            raise MemSafeError("with recompute, a graph can be differentiated only once; set recompute to false")
        tensor, self.tensor, self.replay = self.tensor, None, None
        return _unparked(tensor)


@dataclass
class _Activation:
    """A tensor that a second run must give again. Several operators may have saved it."""

    checksum: Any
    entries: list[weakref.ref[Saved]] = field(default_factory=list)


class Replay:
    """One call of a block, with the random state, the AMP mode and the layers' attributes that it had."""

    def __init__(self, layer: Layer, forward: Callable[..., Any], call: Arguments, on_run: Callable[[], None]) -> None:
        self._name, self._forward, self._on_run = type(layer).__name__, forward, on_run
        self._args, self._kwargs = with_leaves(list(call), [_detached(value) for value in leaves(call)])
        self._versions = self._input_versions()
        self._random_state, self._amp_state = random_state(), amp_mode()
        self._layers = layer.sublayers(include_self=True)
        self._attributes = [dict(vars(each)) for each in self._layers]
        self._first_statistics: list[np.ndarray] = []
        self._shapes: list[list[int]] = []
        self._activations: dict[int, _Activation] = {}
        """By their place in the order of saving."""
        self.bytes = 0
        """Of the activations that it saves for the backward pass."""
        self.is_dropped = False
        self.may_have_drawn = False
        """A global random stream moved during the first run, while a loader was at work too."""

    def has_same_inputs(self) -> bool:
        return all(
            value.is_unchanged() if isinstance(value, Parked) else getattr(value, "inplace_version", None) == version
            for value, version in zip(leaves([self._args, self._kwargs]), self._versions)
        )

    def park_inputs(self) -> None:
        """After the first run. Until the second, they may then wait in host memory."""
        self._change_inputs(lambda value: Parked(value) if hasattr(value, "detach") else value)

    def _change_inputs(self, change: Callable[[Any], Any]) -> None:
        inputs = [self._args, self._kwargs]
        self._args, self._kwargs = with_leaves(inputs, [change(value) for value in leaves(inputs)])

    def forget_inputs(self) -> None:
        """For a call whose activations are kept, and which will not run again."""
        self._args, self._kwargs = (), {}

    def note(self, saved: list[Saved]) -> None:
        """Take the checksums of what the first run saved.

        Weights and inputs stay in memory anyway. Vectors stay too: they are small, and batch norm saves some that it
        never fills.
        """
        inputs = {value.data_ptr() for value in leaves([self._args, self._kwargs]) if hasattr(value, "data_ptr")}
        self._shapes = [list(entry.tensor.shape) for entry in saved]
        first_places: dict[object, int] = {}
        for place, entry in enumerate(saved):
            tensor = entry.tensor
            if entry.is_weight or tensor.ndim <= 1 or tensor.data_ptr() in inputs:
                continue
            first = first_places.setdefault((tensor.data_ptr(), tensor.dtype, *tensor.shape, *tensor.strides), place)
            if first == place:
                self._activations[place] = _Activation(checksum(tensor))
            self._activations[first].entries.append(weakref.ref(entry))

    def rehearse(self) -> bool:
        """Whether a second run, made at once, gives the same activations and leaves batch norm's statistics alone."""
        shapes: list[list[int]] = []
        checksums = []

        def note(tensor: Tensor) -> None:
            if len(shapes) in self._activations:
                checksums.append(checksum(tensor))
            shapes.append(list(tensor.shape))

        before = self._read_statistics()
        self._run_again(note)
        leaves_statistics = [old.tobytes() for old in before] == [new.tobytes() for new in self._read_statistics()]
        return leaves_statistics and shapes == self._shapes and self._matches(checksums)

    def prepare_to_undo(self) -> None:
        """Before the first run."""
        self._first_statistics = self._read_statistics()

    def undo(self) -> None:
        """Take back all that a call with no other side effect changes: batch norm's statistics and the random state."""
        for tensor, old in zip(running_statistics(self._layers), self._first_statistics):
            tensor.set_value(old)
        set_random_state(self._random_state)

    def _read_statistics(self) -> list[np.ndarray]:
        return [tensor.numpy().copy() for tensor in running_statistics(self._layers)]

    def drop(self) -> None:
        """Free the activations, which the second run is to give again."""
        self.is_dropped = True
        for activation in self._activations.values():
            for entry in _living(activation):
                entry.tensor = None

    def run(self) -> None:
        if not self.has_same_inputs():
            raise self._error("its input was changed in place after it ran")
        self._on_run()
        self._change_inputs(_unparked)
        again: list[Any] = []
        self._run_again(lambda tensor: again.append(alias(tensor)))
        if [list(tensor.shape) for tensor in again] != self._shapes:
            raise self._error("it ran other operators the second time")
        if not self._matches([checksum(again[place]) for place in self._activations]):
            raise self._error("it gave other values the second time")
        for place, activation in self._activations.items():
            for entry in _living(activation):
                entry.tensor, entry.replay = alias(again[place]), None
        again.clear()

    def _matches(self, checksums: list[Any]) -> bool:
        return are_same(checksums, [activation.checksum for activation in self._activations.values()])

    def _run_again(self, on_saved: Callable[[Any], None]) -> None:
        import paddle

        hooks = paddle.autograd.saved_tensors_hooks(on_saved, lambda nothing: None)
        with self._as_in_the_first_run(), paddle.set_grad_enabled(True), hooks:
            self._forward(*self._args, **self._kwargs)

    @contextmanager
    def _as_in_the_first_run(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.may_have_drawn:
                stack.enter_context(current().state(Loaders).paused())
                stack.callback(RandomStreams().rewind)
            stack.callback(set_random_state, random_state())
            set_random_state(self._random_state)
            stack.enter_context(in_amp_mode(self._amp_state))
            for layer, attributes in zip(self._layers, self._attributes):
                now = vars(layer)
                for name, value in attributes.items():
                    if now.get(name) is not value:  # such as `training`, after a call of `eval`
                        stack.enter_context(temporary_attr(layer, name, value))
                if "_momentum" in now:  # at 1, batch norm leaves its running statistics as they are
                    stack.enter_context(temporary_attr(layer, "_momentum", 1.0))
            yield

    def _input_versions(self) -> list[int | None]:
        return [getattr(value, "inplace_version", None) for value in leaves([self._args, self._kwargs])]

    def _error(self, reason: str) -> MemSafeError:
        return MemSafeError(f"{self._name} cannot be recomputed: {reason}. Set recompute to false")


def _living(activation: _Activation) -> list[Saved]:
    return [entry for reference in activation.entries if (entry := reference())]


def _unparked(value: Any) -> Any:
    return value.take() if isinstance(value, Parked) else value


def _detached(value: Any) -> Any:
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach()
    tensor.stop_gradient = value.stop_gradient  # which decides what an operator saves
    return tensor
