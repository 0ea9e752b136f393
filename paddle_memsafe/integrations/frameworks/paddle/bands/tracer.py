"""Makes a placeholder for the output of each known operator, and has the band engine fill those that are needed."""

from __future__ import annotations

import gc
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from .....guards.arguments import leaves, with_leaves
from .....guards.bands import BandsDoNotFit, Node, evaluate, operators, plan
from .....guards.bands.graph import Kernel, pending_ancestors
from ..amp import amp_mode, in_amp_mode, is_amp_on
from .arrays import PaddleArrays
from .known import REDUCTIONS, Spatial, bytes_before_it_runs, is_pointwise, reduced_axes, spatial_operator

__all__ = ["NoRoom", "Tracer"]

_LEAST_PIXELS = 1024  # a smaller map, such as a kernel or a region of interest, is computed at once
_WANTED_SHARE = 0.5  # of the room, for maps that the network's code holds and may or may not use again
# Beside the operators whose names end in an underscore, these can change a tensor's values or hand out its memory.
_CHANGES_A_TENSOR = {
    *("batch_norm", "legacy.batch_norm", "eager.tensor_copy", "eager._run_custom_op"),
    *("legacy.assign", "legacy.fill_constant", "legacy.set_value"),
    *(f"Tensor.{name}" for name in ("_setitem_dygraph", "_inplace_assign", "_set_impl", "set_tensor", "get_tensor")),
    *(f"Tensor.{name}" for name in ("_clear", "_clear_dataptr", "_clear_to_zero_allocation", "data_ptr")),
    *(f"Tensor.{name}" for name in ("_share_buffer_to", "_unsafe_share_buffer_to", "_share_underline_tensor_to")),
}
_NOT_KNOWN: Any = object()


class NoRoom(BaseException):
    """`BandsDoNotFit`, on its way through the network's code, which must not catch it."""

    def __init__(self, needed: int | None) -> None:
        self.needed = needed


class _Inside(threading.local):
    is_on = False
    """The calls of this thread are the tracer's own."""


class Tracer:
    """`room_left` gives the bytes that may still be allocated. Unknown operators must keep to it while `is_counting`."""

    def __init__(self, batch: int, room_left: Callable[[], int], is_counting: Callable[[], bool]) -> None:
        import paddle

        self._paddle = paddle
        self._batch, self._room_left, self._room = batch, room_left, room_left()
        self._is_counting = is_counting
        self._thread = threading.get_ident()
        self._inside, self._lock = _Inside(), threading.RLock()
        self._is_closed = False
        self._placeholders: dict[int, tuple[weakref.ref[Any], Node]] = {}
        """By the `id` of the tensor, for as long as it lives and has no values."""
        self._kernel_choices: dict[int, tuple[Any, ...]] = {}
        """For a placeholder on which Paddle has noted whether the next operator may use cuDNN."""
        self._constants: weakref.WeakKeyDictionary[Node, list[Any]] = weakref.WeakKeyDictionary()
        """The other tensors, such as weights, that each node will read."""

    def call(self, name: str, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_closed or self._inside.is_on:
            return stock(*args, **kwargs)
        is_traced = threading.get_ident() == self._thread
        tensors = [value for value in _values_in([args, kwargs]) if isinstance(value, self._paddle.Tensor)]
        waiting = [tensor for tensor in tensors if id(tensor) in self._placeholders]
        if not is_traced and not waiting:
            return stock(*args, **kwargs)
        is_in_place = name.endswith("_") and not name.endswith("__")
        changes = is_in_place or name in _CHANGES_A_TENSOR or kwargs.get("out") is not None
        with self._own_calls():
            if is_traced and self._may_put_off(tensors, waiting):
                given = {
                    key: value for key, value in kwargs.items() if key != "name" and (key != "out" or value is not None)
                }
                own_args, given = with_leaves([args, given], leaves([args, given]))  # the caller may change its lists
                output = self._put_off(name, stock, own_args, given)
                if output is not _NOT_KNOWN:
                    return output
            if name == "functional.pad":  # whose own operators come here in turn
                waiting = []
            self._fill(waiting + (self._readers_of(tensors) if changes else []))
            if changes:  # what reads the maps that have just been filled
                self._fill(self._readers_of(tensors))
        is_counted = is_traced and self._is_counting()
        if is_counted:
            self._require_room(bytes_before_it_runs(name, args))
        output = stock(*args, **kwargs)
        if is_counted:
            self._require_room(0)
        return output

    def finish(self, output: Any) -> None:
        """Fill every placeholder that outlives the call: in its output, or kept by a layer or a hook."""
        if self._placeholders.keys() - set(map(id, leaves(output))):
            gc.collect()
        with self._own_calls():
            self._fill(self._living())

    def before_resizing(self, tensor: Any) -> tuple[Any, Callable[[Any], Any]] | None:
        """For the placeholder of a resized map: the map before that, and the function that resizes any of its channels."""
        node = self._placeholders[id(tensor)][1] if id(tensor) in self._placeholders else None
        if node is None or node.operator is None or node.kernel is None or not node.operator.is_resizing:
            return None
        kernel, (source,) = node.kernel, node.inputs
        with self._own_calls():
            earlier = self._placeholder_for(source) if source.value is None else source.value
        return earlier, lambda channels: kernel(None, [channels])

    def close(self) -> None:
        self._is_closed = True
        self._placeholders.clear()

    @contextmanager
    def _own_calls(self) -> Iterator[None]:
        with self._lock:
            self._inside.is_on = True
            try:
                yield
            finally:
                self._inside.is_on = False

    def _require_room(self, needed: int) -> None:
        """An unknown operator runs whole. Most show what they need only once they have run."""
        if (left := self._room_left() - needed) < 0:
            raise NoRoom(self._room - left)

    def _may_put_off(self, tensors: Sequence[Any], waiting: Sequence[Any]) -> bool:
        if self._paddle.is_grad_enabled() or not all(tensor.is_dense() for tensor in tensors):
            return False
        shapes = [tensor.shape for tensor in tensors if self._is_map(tensor)]
        return bool(waiting) or any(each[0] == self._batch and each[2] * each[3] >= _LEAST_PIXELS for each in shapes)

    def _is_map(self, value: Any) -> bool:
        if not isinstance(value, self._paddle.Tensor) or len(value.shape) != 4 or 0 in value.shape:
            return False
        return bool(self._paddle.is_floating_point(value))

    def _put_off(self, name: str, stock: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What the call returns, with a placeholder for its map; or `_NOT_KNOWN`."""
        if any(isinstance(value, np.ndarray) for value in leaves([args, kwargs])):  # which may span the map, or change
            return _NOT_KNOWN
        first: Any = args[0] if args else None
        is_waiting = id(first) in self._placeholders
        if name in ("shape", "shape64") and is_waiting:
            return self._paddle.to_tensor(list(first.shape), stock(self._paddle.zeros([1])).dtype)
        if name == "Tensor._tensor_use_gpudnn" and is_waiting and math.prod(first.shape) > 1:
            alias = self._placeholder_for(self._node_of(first))
            self._kernel_choices[id(alias)] = args[1:]
            return alias
        if is_pointwise(name, args, kwargs):
            return self._pointwise(stock, args, kwargs)
        if name.endswith("_") and is_waiting and is_pointwise(name[:-1], args, kwargs):
            return self._in_place(name[:-1], args)
        if not self._is_map(first):
            return _NOT_KNOWN
        if name in REDUCTIONS and is_waiting:
            return self._reduction(name, stock, args, kwargs)
        spatial = spatial_operator(name, args, kwargs)
        if spatial is None or min(spatial.operator.shape) < 1:
            return _NOT_KNOWN
        return self._spatial(spatial, stock, args, kwargs)

    def _pointwise(self, stock: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """One pixel, run at once, shows the output's type and channels, and raises what a wrong argument would."""
        values = leaves(args)
        places = [place for place, value in enumerate(values) if len(getattr(value, "shape", ())) == 4]
        if not places or not all(self._is_map(values[place]) for place in places):
            return _NOT_KNOWN
        maps = [values[place] for place in places]
        size = [max(each.shape[axis] for each in maps) for axis in (2, 3)]
        if any(length not in (1, most) for each in maps for length, most in zip(each.shape[2:], size)):
            return _NOT_KNOWN
        if isinstance(args[0], (list, tuple)) and any(list(each.shape[2:]) != size for each in maps):
            return _NOT_KNOWN  # maps in a list are not broadcast
        others = [None if place in places else value for place, value in enumerate(values)]
        template = with_leaves(args, others)

        def run(bands: list[Any]) -> Any:
            by_place = dict(zip(places, bands))
            return stock(*with_leaves(template, [by_place.get(*pair) for pair in enumerate(others)]), **kwargs)

        sample = run([self._paddle.ones([*each.shape[:2], 1, 1], each.dtype) for each in maps])
        pixel = _first_of(sample)
        if len(getattr(pixel, "shape", ())) != 4:
            return _NOT_KNOWN
        operator = operators.pointwise((pixel.shape[0], pixel.shape[1], size[0], size[1]))
        output = self._placeholder(operator, pixel, lambda axis, bands: _first_of(run(bands)), maps, others)
        # Batch norm also returns its statistics, which do not depend on the map when it is not training.
        return output if sample is pixel else type(sample)([output, *sample[1:]])

    def _in_place(self, name: str, args: tuple[Any, ...]) -> Any:
        """A placeholder has no views, since taking one fills it. So it can simply stand for the new map."""
        target = args[0]
        stock = getattr(self._paddle._C_ops, name, None)
        output = self._pointwise(stock, args, {}) if stock else _NOT_KNOWN
        if output is _NOT_KNOWN or (output.shape, output.dtype) != (target.shape, target.dtype):
            return _NOT_KNOWN
        self._placeholders[id(target)] = self._placeholders[id(target)][0], self._node_of(output)
        return target

    def _reduction(self, name: str, stock: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Each channel is reduced first. All have as many pixels, so reducing those results gives the rest."""
        axes, keeps_axes = reduced_axes(name, args, kwargs) or (set(), False)
        if not axes >= {2, 3}:
            return _NOT_KNOWN
        by_channel = ([2, 3], None, True) if name == "sum" else ([2, 3], True)
        operator = operators.global_reduction(tuple(args[0].shape), REDUCTIONS[name])
        channels = self._spatial(Spatial(operator), stock, (args[0], *by_channel), {})
        if axes == {2, 3} and keeps_axes:
            return channels
        self._fill([channels])
        return stock(channels, *args[1:], **kwargs)

    def _spatial(self, spatial: Spatial, stock: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        x, *rest = args
        self._fill([value for value in leaves(rest) if id(value) in self._placeholders])  # a kernel that is computed

        choice = self._kernel_choices.get(id(x))

        def kernel(axis: int | None, maps: list[Any]) -> Any:
            given = maps[0]._tensor_use_gpudnn(*choice) if choice else maps[0]
            if axis is None or spatial.for_band is None:
                return stock(given, *rest, **kwargs)
            return stock(*spatial.for_band(axis, given))

        like = x
        if is_amp_on():  # which may choose another type for the output
            like = kernel(None, [self._paddle.ones([*x.shape[:2], *(min(64, n) for n in x.shape[2:])], x.dtype)])
        return self._placeholder(spatial.operator, like, kernel, [x], rest)

    def _placeholder(
        self, operator: operators.Operator, like: Any, kernel: Kernel, maps: Sequence[Any], others: Sequence[Any]
    ) -> Any:
        paddle = self._paddle
        if is_amp_on():
            kernel = _in_this_amp_mode(kernel)
        inputs = [self._node_of(each) for each in maps]
        node = Node(operator.shape, like.dtype, like.element_size(), None, operator, kernel, inputs)
        self._constants[node] = [value for value in leaves(others) if isinstance(value, paddle.Tensor)]
        return self._placeholder_for(node)

    def _placeholder_for(self, node: Node) -> Any:
        """A tensor of the node's shape, on the memory of one number. Paddle's operators refuse such a tensor."""
        tensor = self._paddle.empty([1], node.dtype)
        tensor.get_tensor()._set_dims(list(node.shape))
        placeholders, choices, key = self._placeholders, self._kernel_choices, id(tensor)

        def forget(reference: object) -> None:
            placeholders.pop(key, None)
            choices.pop(key, None)

        placeholders[key] = weakref.ref(tensor, forget), node
        if math.prod(node.shape) == 1:  # which Paddle would read
            self._fill([tensor])
        return tensor

    def _node_of(self, tensor: Any) -> Node:
        if id(tensor) in self._placeholders:
            return self._placeholders[id(tensor)][1]
        return Node(tuple(tensor.shape), tensor.dtype, tensor.element_size(), tensor)

    def _living(self) -> list[Any]:
        tensors = [reference() for reference, _ in list(self._placeholders.values())]
        return [tensor for tensor in tensors if tensor is not None]

    def _readers_of(self, tensors: Sequence[Any]) -> list[Any]:
        """The placeholders that would be computed from these tensors' memory, which is about to change."""
        living = self._living()
        affected: set[Node] = set()
        changing = [tensor for tensor in tensors if tensor.is_dense() and tensor._is_initialized()]
        for node in pending_ancestors(map(self._node_of, living)):
            read = [*self._constants[node], *(each.value for each in node.inputs if each.value is not None)]
            if affected.intersection(node.inputs) or any(a._is_shared_buffer_with(b) for a in changing for b in read):
                affected.add(node)
        return [tensor for tensor in living if self._node_of(tensor) in affected]

    def _fill(self, tensors: Sequence[Any]) -> None:
        """Give these placeholders their values. Others that lie on the way get theirs too, if there is room."""
        targets = list(dict.fromkeys(self._node_of(each) for each in tensors if id(each) in self._placeholders))
        if not targets:
            return
        room, living = min(self._room, self._room_left()), self._living()
        try:
            chosen = plan(targets, room, self._worth_keeping(targets, living, room))
            with self._paddle.no_grad(), self._paddle.amp.auto_cast(enable=False) if is_amp_on() else nullcontext():
                evaluate(chosen, PaddleArrays())
        except BandsDoNotFit as error:
            raise NoRoom(error.needed and error.needed + self._room - room) from None
        for tensor in living:
            if (value := self._node_of(tensor).value) is not None:
                del self._placeholders[id(tensor)]
                choice = self._kernel_choices.pop(id(tensor), None)
                (value._tensor_use_gpudnn(*choice) if choice else value)._share_underline_tensor_to(tensor)

    def _worth_keeping(self, targets: Sequence[Node], living: Sequence[Any], room: int) -> list[Node]:
        """The newest first, since the network's code goes on from those."""
        held, wanted, left = set(map(self._node_of, living)), [], _WANTED_SHARE * room
        for node in reversed(pending_ancestors(targets)):
            if node in held and node not in targets and node.bytes <= left:
                wanted.append(node)
                left -= node.bytes
        return wanted


def _values_in(tree: Any) -> list[Any]:
    """The leaves of some arguments, with the bounds of any slice."""
    values = leaves(tree)
    return values + [bound for each in values if type(each) is slice for bound in (each.start, each.stop, each.step)]


def _first_of(output: Any) -> Any:
    return output[0] if isinstance(output, (tuple, list)) else output


def _in_this_amp_mode(kernel: Kernel) -> Kernel:
    mode = amp_mode()

    def run(axis: int | None, maps: list[Any]) -> Any:
        with in_amp_mode(mode):
            return kernel(axis, maps)

    return run
