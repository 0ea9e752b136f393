"""Puts a Paddle network behind an `OversizeGuard`. The trainers' adapters and `protect` share this."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ....guards.arguments import Arguments, leaves, with_leaves
from ....guards.bands import BandsDoNotFit
from ....guards.measured_cost import Probe
from ....guards.oversize import Forward, Outcome, OversizeGuard
from ....guards.sharing import BudgetGate
from ....log import warn_once
from ....pricing import GPU_MARGIN, GPU_WORKSPACE, NetworkCosts
from ....probes.allocator import Allocator
from ....runtime import Patch, current
from ....settings import Budget, Oversize
from ....shortages import shortage_of
from ....terms import Protection, SampleName, Series
from .bands import is_compiled, run_in_bands
from .experiments import experimenting
from .measuring import current_gate, current_memory, probe_of
from .protocols import Layer, Tensor

__all__ = ["NetworkCall", "current_sample", "intercept_evaluation", "scaled_down"]


@dataclass
class _Intercepted:
    handler: Callable[[NetworkCall], Any]
    when: Callable[[], bool]
    guards: dict[object, OversizeGuard] = field(default_factory=dict)
    """One for each kind of input, since each remembers a cost."""


class _Networks:
    def __init__(self) -> None:
        self.intercepted: weakref.WeakKeyDictionary[Layer, _Intercepted] = weakref.WeakKeyDictionary()
        self.patched_classes: set[type] = set()


def intercept_evaluation(
    network: Layer, handler: Callable[[NetworkCall], Any], when: Callable[[], bool], replace_earlier: bool = False
) -> None:
    """While `when()` holds and `network` is in eval mode, its calls on images go to `handler`.

    The patch is on the class and not on the object, so that copies, exports and saved weights carry nothing of it.
    `handler` must hold no reference to the network.
    """
    networks, kind = current().state(_Networks), type(network)
    if replace_earlier or network not in networks.intercepted:
        networks.intercepted[network] = _Intercepted(handler, when)
    if kind not in networks.patched_classes:
        networks.patched_classes.add(kind)
        target = f"{kind.__name__}.__call__"
        patch = Patch(
            kind.__module__, target, "...", _on_call, "large inputs", guard=Protection.LARGE_INPUTS, in_model=True
        )
        current().patcher.install_on(kind, patch)


def _on_call(stock: Callable[..., Any], network: Layer, /, *args: Any, **kwargs: Any) -> Any:
    import paddle

    intercepted = current().state(_Networks).intercepted.get(network)
    is_evaluating = intercepted and not network.training and paddle.in_dynamic_mode()
    if intercepted and is_evaluating and intercepted.when() and not current().state(BudgetGate).is_held_by_this_thread:
        arguments = Arguments(args, kwargs)
        if images := [value for value in leaves(arguments) if _is_image(value)]:
            image = max(images, key=lambda tensor: tensor.shape[2] * tensor.shape[3])
            return intercepted.handler(NetworkCall(network, functools.partial(stock, network), arguments, image))
    return stock(network, *args, **kwargs)


def _is_image(value: object) -> bool:
    import paddle

    return isinstance(value, paddle.Tensor) and value.ndim == 4 and value.shape[2] > 1


def current_sample() -> SampleName | None:
    """The sample of the step that the calling thread is in, if a loop is watching."""
    return next((loop.sample for loop in current().loops.innermost()), None)


def scaled_down(image: Tensor, size: tuple[int, int]) -> Tensor:
    """By area, so that thin strokes fade instead of dropping out."""
    import paddle

    return paddle.nn.functional.adaptive_avg_pool2d(image.astype("float32"), size).astype(image.dtype)


@dataclass(frozen=True)
class NetworkCall:
    """One call of a network in eval mode, which has not been made yet."""

    network: Layer
    stock: Callable[..., Any]
    arguments: Arguments
    image: Tensor
    """The largest `[batch, channels, height, width]` tensor among the arguments."""
    run_small: Callable[[Arguments], object] | None = None
    """Runs the network on blank arguments, to measure it. By default that is an ordinary call."""
    is_in_dense_parts: Callable[[], bool] = lambda: True
    """False once the call has gone on to work, such as choosing boxes, that the budget is not for."""
    in_parts: Callable[[int], Any] | None = None
    """Makes the call exactly, within this many bytes, or raises BandsDoNotFit. By default that is `run_in_bands`."""
    least_pixels: int = 0
    """As in `Forward`."""
    variant: object = None
    """Tells apart the ways to call one network that have different costs."""

    @property
    def size(self) -> tuple[int, int]:
        return self.image.shape[2], self.image.shape[3]

    def run(self) -> Any:
        return self.arguments.apply(self.stock)

    def run_on(self, image: Tensor) -> Any:
        """Make the call with another image."""
        values = [image if value is self.image else value for value in leaves(self.arguments)]
        return with_leaves(self.arguments, values).apply(self.stock)

    def guarded(
        self,
        mode: Oversize,
        budget: Budget,
        assumed: NetworkCosts,
        run_tiled: Callable[[int], Any] | None = None,
        run_scaled: Callable[[tuple[int, int]], Any] | None = None,
    ) -> Outcome[Any]:
        """Make the call within the budget. The last three arguments are those of `Forward`."""
        sample = current_sample()
        forward = Forward(
            sample="An input" if sample is None else str(sample),
            batch=self.image.shape[0],
            size=self.size,
            run=self.run,
            measure=lambda side: self._probe((side, side)),
            assumed=assumed,
            bands=self.in_parts or self.run_in_bands,
            least_pixels=self.least_pixels,
            run_tiled=run_tiled,
            run_scaled=run_scaled,
        )
        return self._guard().run(forward, mode, budget)

    def run_in_bands(self, room: int) -> Any:
        """Raises BandsDoNotFit. It runs without gradients, since a graph would hold every band."""
        import paddle

        allocator = Allocator(paddle)
        series, layers = allocator.series, self.network.sublayers(include_self=True)
        if series is None or is_compiled(self.network) or any(_updates_statistics(layer) for layer in layers):
            raise BandsDoNotFit
        # On a GPU a plan does not see cuDNN's workspace, or the gaps between the allocator's blocks.
        workspace, margin = (min(GPU_WORKSPACE, room // 2), GPU_MARGIN) if series is Series.GPU else (0, 1)
        limit = allocator.sizes()[series] + int((room - workspace) / margin)
        try:
            output = run_in_bands(
                self.network,
                self.run,
                self.image.shape[0],
                lambda: limit - allocator.sizes()[series],
                self.is_in_dense_parts,
            )
        except BandsDoNotFit as error:
            raise BandsDoNotFit(error.needed and int(error.needed * margin + workspace)) from None
        if paddle.is_grad_enabled():
            warn_once("an input that does not fit was evaluated without gradients; paddle.no_grad() silences this")
        return output

    def blank_run(self, size: tuple[int, int]) -> Callable[[], object]:
        """A function that runs the network on zeros of this height and width. Other images shrink in proportion."""
        import paddle

        def blank(image: Tensor) -> Any:
            sides = [math.ceil(new * side / old - 0.25) for new, side, old in zip(size, image.shape[2:], self.size)]
            return paddle.zeros([*image.shape[:2], *(max(1, side) for side in sides)], image.dtype)

        values = [blank(value) if _is_image(value) else value for value in leaves(self.arguments)]
        run = self.run_small or functools.partial(Arguments.apply, function=self.stock)
        template = with_leaves(self.arguments, values)
        return lambda: run(with_leaves(template, values))  # new containers each time, since a network may change them

    def measure(self, size: tuple[int, int]) -> int | None:
        """The peak bytes for one blank image of this height and width, or None if that is not known."""
        probe = self._probe(size)
        return probe.peak if probe else None

    def _probe(self, size: tuple[int, int]) -> Probe | None:
        run = self.blank_run(size)
        try:
            with experimenting(self.network):
                probe = probe_of(run)
        except Exception as error:
            if shortage_of(error):
                raise
            warn_once(f"the model failed on a small image ({type(error).__name__}), so its memory cannot be measured")
            return None
        return probe and Probe(*(size // self.image.shape[0] for size in probe))

    def _guard(self) -> OversizeGuard:
        import paddle

        kind = (
            paddle.get_device(),
            paddle.is_grad_enabled(),
            _precision(self.image),
            self.image.shape[1],
            self.variant,
        )
        known = current().state(_Networks).intercepted[self.network].guards
        if kind not in known:
            known[kind] = OversizeGuard(current_memory(), current_gate(), current().reporter.guard_acted)
        return known[kind]


def _precision(image: Tensor) -> str:
    """The lowest floating-point type that the network may compute in."""
    from paddle import framework

    tracer = framework._dygraph_tracer()
    if str(tracer._amp_level).endswith("O0"):
        return str(image.dtype).rpartition(".")[2].lower()
    return str(tracer._amp_dtype)


def _updates_statistics(layer: Layer) -> bool:
    """A call that stops halfway would leave some of its statistics updated, and the next try would update them again."""
    return bool(layer.training) and hasattr(layer, "_variance")
