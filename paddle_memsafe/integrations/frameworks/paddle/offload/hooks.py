"""Owns Paddle's one pair of saved-tensor hooks, for as long as nobody else wants it."""

from __future__ import annotations

import atexit
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from .....guards.offloading import StepCost
from .....log import log
from .....probes.allocator import Allocator
from .....runtime import current, is_on
from .....shortages import shortage_of
from .....sizes import format_bytes
from .....terms import DeviceKind, Guard
from .cards import PaddleCard
from .operators import wrap_operators
from .saved import SavedTensor

__all__ = ["Hooks"]

_INTERRUPTION = re.compile(r"\(External\) (KeyboardInterrupt|SystemExit): ?(\d*)")


class _Pass(threading.local):
    """The backward pass that this thread is in."""

    depth = 0
    frees_the_graph = False
    error: BaseException | None = None
    """Raised in a hook. Paddle turns it into an OSError."""


class Hooks:
    """Get it with `Runtime.state`."""

    def __init__(self) -> None:
        self.last_step = StepCost()
        self.is_armed = False
        self._cards: list[PaddleCard] = []
        self._others: list[Any] = []
        """Places that are no card, or whose memory Paddle does not count."""
        self._pass = _Pass()
        self._is_lent = self._is_registered = False
        self._standing_aside = 0
        self._lock = threading.RLock()
        """All threads have the same pair of hooks."""
        self._undo = ExitStack()
        self._register: Callable[..., None]
        self._reset: Callable[[], None]

    def bind(self, eager: Any) -> None:
        """Before Paddle's two functions are patched."""
        self._register, self._reset = eager.register_saved_tensors_hooks, eager.reset_saved_tensors_hooks

    def arm(self) -> None:
        if not self.is_armed:
            self.is_armed = True
            wrap_operators(self._on_operator_error, self._undo)
            atexit.register(self.disarm)  # with hooks in place, Paddle hangs as the process exits
            self._take_hooks()

    def disarm(self) -> None:
        if self.is_armed:
            self.is_armed = False
            self._drop_hooks()
            self._undo.close()
            atexit.unregister(self.disarm)

    def lend(self) -> None:
        """Paddle's hooks do not nest. Ours stand aside for the user's, until `take_back`."""
        self._is_lent = True
        self._drop_hooks()

    def take_back(self) -> None:
        self._is_lent = self._is_registered = False
        self._take_hooks()

    @contextmanager
    def standing_aside(self) -> Iterator[None]:
        with self._lock:
            self._standing_aside += 1
        try:
            self._drop_hooks()
            yield
        finally:
            with self._lock:
                self._standing_aside -= 1
            self._take_hooks()

    def save(self, tensor: Any) -> SavedTensor:
        return SavedTensor(tensor, None if tensor.persistable else self._card_of(tensor.place))

    def tick(self) -> None:
        for card in self._cards:
            card.offloader.tick()

    def backward(self, run: Callable[[], Any], frees_the_graph: bool) -> Any:
        import paddle

        state, had_grad = self._pass, paddle.is_grad_enabled()
        outer, state.frees_the_graph, state.error = state.frees_the_graph, frees_the_graph, None
        state.depth += 1
        try:
            return run()
        except (MemoryError, OSError) as error:
            cause, state.error = state.error or error, None
            paddle.set_grad_enabled(had_grad)  # Paddle turns it off for a hook, and leaves it so if that raises
            self._on_error(cause, may_run_again=False, is_last_try=True)
            if cause is error:
                raise
            raise cause from None
        finally:
            state.frees_the_graph = outer
            state.depth -= 1
            if not state.depth:
                self._end_step()

    def _load(self, saved: SavedTensor) -> Any:
        try:
            return saved.take(self._pass.frees_the_graph)
        except BaseException as error:
            self._pass.error = error
            raise

    def _take_hooks(self) -> None:
        import paddle

        with self._lock:
            if not self.is_armed or self._is_lent or self._standing_aside or self._is_registered:
                return
            try:
                with paddle.set_grad_enabled(True):  # or Paddle ignores the call
                    self._register(self.save, self._load)
                self._is_registered = True
            except ValueError:  # the user's hooks were in place before we could see them
                self._is_lent = True

    def _drop_hooks(self) -> None:
        with self._lock:
            if self._is_registered:
                self._is_registered = False
                self._reset()

    def _card_of(self, place: Any) -> PaddleCard | None:
        for card in self._cards:
            if place._equals(card.place):
                return card
        if any(place._equals(other) for other in self._others):
            return None
        allocator = Allocator.find(_device_name(place))
        if allocator is None or allocator.gpu is None:
            self._others.append(place)
            return None
        self._cards.append(PaddleCard(allocator, place))
        return self._cards[-1]

    def _on_operator_error(self, error: BaseException, may_run_again: bool, is_last_try: bool) -> bool:
        import paddle

        if isinstance(error, OSError) and __file__ in str(error):  # the text has the traceback of `save`
            paddle.set_grad_enabled(True)  # Paddle turns it off for a hook, and leaves it so if that raises
        return self._on_error(error, may_run_again, is_last_try)

    def _on_error(self, error: BaseException, may_run_again: bool, is_last_try: bool) -> bool:
        """Whether an operator that has failed should run again. It raises a better error if there is one."""
        if isinstance(error, OSError) and (signal := _INTERRUPTION.search(str(error))):  # it arrived inside a hook
            raise (
                KeyboardInterrupt() if signal[1] == "KeyboardInterrupt" else SystemExit(int(signal[2] or 1))
            ) from None
        shortage = shortage_of(error)
        if not shortage or shortage.device is not DeviceKind.GPU or not is_on("offload"):
            return False
        offloaders = [card.offloader for card in self._cards]
        if may_run_again and sum(each.recover(shortage.requested or 0, is_last_try) for each in offloaders):
            return True
        for offloader in offloaders:
            if host := offloader.full_host:
                raise MemoryError(
                    f"This step fits neither the card nor the host: {format_bytes(offloader.cost.moved)} of its "
                    f"activations were moved to host memory, and {host.kind} leaves room for no more.\n{error}"
                ) from None
        return False

    def _end_step(self) -> None:
        costs = [card.offloader.end_step() for card in self._cards]
        cost = self.last_step = max(costs, key=lambda each: each.moved, default=StepCost())
        if not cost.moved:
            return
        current().reporter.guard_acted(Guard.OFFLOADED, cost.moved)
        if current().notices.is_new("offloading has begun"):
            log.info(
                f"the card is short of memory, so activations now wait in host memory when they must: "
                f"{format_bytes(cost.moved)} in this step. Copying took {cost.copy_seconds:.2f} s of its "
                f"{cost.seconds:.2f} s. The weights are the same"
            )


def _device_name(place: Any) -> str:
    import paddle

    if place.is_gpu_place():
        return f"gpu:{place.gpu_device_id()}"
    if not place.is_custom_place():
        return "cpu"
    kind = paddle.get_device().partition(":")[0]  # a process has one kind of plug-in
    return f"{place.custom_device_type() if kind == 'cpu' else kind}:{place.custom_device_id()}"
