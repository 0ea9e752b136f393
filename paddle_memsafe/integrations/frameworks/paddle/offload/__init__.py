"""`offload`: when the card runs short, the activations that a backward pass will need wait in host memory.

Paddle shows each of them to a hook as it is saved, in any model. `guards/offloading.py` decides which ones move.
The hooks are set once a training is in sight, and only on a card: a run on a CPU stays stock.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
from collections.abc import Callable
from typing import Any

from .....guards.offloading import StepCost
from .....runtime import Patch, Runtime, current, is_on
from .....terms import Protection
from .hooks import Hooks

__all__ = ["install", "is_wanted", "last_step", "on_step"]


def install(runtime: Runtime) -> None:
    runtime.patcher.install(_PATCHES)
    if is_wanted() and any(map(_trains_weights, gc.get_objects())):
        _follow_settings()


def last_step() -> StepCost:
    """What offloading cost in the last finished backward pass, and in the forward pass before it."""
    return current().state(Hooks).last_step


def on_step() -> None:
    """A watched loop begins a step."""
    _follow_settings()
    current().state(Hooks).tick()


def is_wanted() -> bool:
    paddle: Any = sys.modules.get("paddle")
    is_recent = hasattr(paddle, "get_device") and hasattr(paddle.Tensor, "is_contiguous")  # Paddle 2.6 or later
    if not is_recent or current().state(_Device).is_cpu(paddle) or not is_on("offload"):
        return False
    return current().is_protecting or bool(current().loops.innermost())


class _Device:
    """This is asked at every step, so the name of Paddle's device is read only when its place has changed."""

    _place: object = None
    _is_cpu = True

    def is_cpu(self, paddle: Any) -> bool:
        place = paddle.base.framework._current_expected_place_()
        if place is not self._place:
            self._place, self._is_cpu = place, paddle.get_device() == "cpu"
        return self._is_cpu


def _trains_weights(value: Any) -> bool:
    """Paddle makes one optimizer with no weights as it is imported."""
    is_optimizer = issubclass(type(value), sys.modules["paddle.optimizer.optimizer"].Optimizer)
    return is_optimizer and bool(getattr(value, "_parameter_list", None))


def _follow_settings() -> None:
    runtime = current()
    hooks = runtime.state(Hooks)
    if not is_wanted():
        hooks.disarm()
    elif not hooks.is_armed:
        if not runtime.state(_Core).is_patched:
            _patch_core(runtime, hooks)
        hooks.arm()


class _Core:
    is_patched = False


def _patch_core(runtime: Runtime, hooks: Hooks) -> None:
    """These patches stay while the hooks are off, since a graph that was saved through them may still exist."""
    eager = sys.modules["paddle"].framework.core.eager
    runtime.state(_Core).is_patched = True
    runtime.cleanup.callback(hooks.disarm)
    hooks.bind(eager)
    for patch in _CORE_PATCHES:
        runtime.patcher.install_on(eager, patch)


def _new_optimizer(stock: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
    stock(optimizer, *args, **kwargs)
    if _trains_weights(optimizer):
        _follow_settings()


def _save_in_py_layer(stock: Callable[..., None], context: Any, *values: Any) -> None:
    """With hooks, Paddle would refuse a value that is no tensor, and give the others back without their history."""
    with current().state(Hooks).standing_aside():
        stock(context, *values)


def _register(stock: Callable[..., None], /, *hooks: Any) -> None:
    current().state(Hooks).lend()
    stock(*hooks)


def _reset(stock: Callable[[], None]) -> None:
    stock()
    current().state(Hooks).take_back()


def _backward(stock: Callable[..., Any], tensors: Any, gradients: Any, retain_graph: bool, *rest: Any) -> Any:
    run = functools.partial(stock, tensors, gradients, retain_graph, *rest)
    return current().state(Hooks).backward(run, frees_the_graph=not retain_graph)


def _partial_gradient(stock: Callable[..., Any], /, *args: Any) -> Any:
    """`paddle.grad` works on a copy of the graph, so the original may be used again.

    The graph of a gradient saves tensors that have a shape but no memory, and Paddle cannot take those from a hook.
    """
    hooks, creates_graph = current().state(Hooks), args[4]
    with hooks.standing_aside() if creates_graph else contextlib.nullcontext():
        return hooks.backward(functools.partial(stock, *args), frees_the_graph=False)


_PROTECTS = "a training step that does not fit on the card"
_PATCHES = [
    Patch("paddle.optimizer.optimizer", "Optimizer.__init__", "self ...", _new_optimizer, _PROTECTS),
    Patch("paddle.optimizer.adamw", "AdamW.__init__", "self ...", _new_optimizer, _PROTECTS),  # which calls no base
    Patch("paddle.autograd.py_layer", "PyLayerContext.save_for_backward", "self tensors", _save_in_py_layer, _PROTECTS),
]
_core_patch = functools.partial(Patch, "paddle.base.core.eager", parameters="...", protects=_PROTECTS)
_CORE_PATCHES = [
    _core_patch("register_saved_tensors_hooks", wrapper=_register),
    _core_patch("reset_saved_tensors_hooks", wrapper=_reset),
    _core_patch("run_backward", wrapper=_backward, guard=Protection.OFFLOAD),
    _core_patch("run_partial_grad", wrapper=_partial_gradient),
]
