"""Runs a network within a budget, by running the layers that would not fit in bands."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

from ...shortages import shortage_of
from .arguments import Arguments
from .backend import Backend
from .planning import SLOW, Experiments, InBands, InParts, Planner, Scale
from .releasing import Releaser
from .signature import Signature
from .stitching import BandsDisagree, run_in_bands
from .trace import Call, CallKeys, trace

__all__ = ["BandExecutor", "BandsDoNotFit"]

_Output = TypeVar("_Output")
_FLOOR_PRECISION = 1.05


class BandsDoNotFit(Exception):
    """The maps that the network must hold whole are already too large."""


class BandExecutor:
    """For one network, batch size and precision. It traces the network as it is made.

    `run_small` runs the network on an input whose height and width are `small_size`.
    """

    def __init__(self, backend: Backend, run_small: Callable[[], object], small_size: tuple[int, int]) -> None:
        self._backend = backend
        self._small_size = small_size
        self._root = trace(backend, run_small)
        self._experiments = Experiments(backend)

    def run(self, run: Callable[[], _Output], size: tuple[int, int], room: int) -> _Output:
        """`run` runs the network on an input of this height and width. It may allocate `room` bytes.

        Raises BandsDoNotFit. That happens before any work, unless this input takes the network down another path than
        the small one did.
        """
        planner = self._planner(size)
        planner.room_for_experiments = room
        plan = planner.plan(self._root, room)
        if plan is None or plan.extra_work > SLOW * self._root.work:
            planner.may_release = True
            plan = planner.plan(self._root, room)
        if plan is None:
            raise BandsDoNotFit
        if not isinstance(plan, InParts):
            return run()
        planner.room_for_experiments = None
        execution = _Execution(self._backend, planner, self._experiments)
        try:
            return execution.in_parts(self._root, plan, run)
        except Exception as error:
            if execution.has_released and not shortage_of(error):  # a freed map may have been needed after all
                raise BandsDoNotFit from error
            raise

    def least_room(self, size: tuple[int, int], too_little: int, available: int) -> int:
        """The bytes that `run` needs for this size, to within 5%, if that is more than `too_little`.

        Finding that out may take `available` bytes.
        """
        planner = self._planner(size)
        planner.may_release = planner.is_hypothetical = True
        low, high = max(1.0, too_little), self._root.peak * math.prod(size) / math.prod(self._small_size)
        while high > _FLOOR_PRECISION * low:
            middle = math.sqrt(low * high)
            planner.room_for_experiments = max(1, min(middle, available))
            low, high = (low, middle) if planner.plan(self._root, middle) else (middle, high)
        return math.ceil(max(low, high))

    def _planner(self, size: tuple[int, int]) -> Planner:
        return Planner(self._experiments, Scale(size[0] / self._small_size[0], size[1] / self._small_size[1]))


class _Execution:
    """One run on a real input. Each call is planned again as it is made, since its true shapes are known only then."""

    def __init__(self, backend: Backend, planner: Planner, experiments: Experiments) -> None:
        self.has_released = False
        self._backend = backend
        self._planner = planner
        self._experiments = experiments

    def in_parts(self, caller: Call, plan: InParts, run: Callable[[], _Output]) -> _Output:
        keys, expected = CallKeys(), iter(caller.children.values())
        releaser = Releaser(self._backend, plan.releases.moments) if plan.releases else None
        self.has_released |= releaser is not None

        def on_call(layer: Any, forward: Callable[..., Any], arguments: Arguments) -> Any:
            nonlocal releaser
            call = caller.children.get(keys.next_for(layer))
            if call is None or call is not next(expected, None):  # the trace went another way
                releaser = None
            with self._backend.intercepting(None):
                if call is None:
                    return arguments.apply(forward)
                run_child = functools.partial(self._run, call, plan.rooms[call], forward, arguments)
                return releaser.call(run_child, arguments) if releaser else run_child()

        with self._backend.intercepting(on_call):
            return run()

    def _run(self, call: Call, room: float, forward: Callable[..., Any], arguments: Arguments) -> Any:
        signature = Signature.of(self._backend, arguments)
        may_look_again = True
        while isinstance(plan := self._planner.plan_with(call, room, signature), InBands):
            try:
                return run_in_bands(self._backend, plan, call.layer, forward, arguments)
            except BandsDisagree:
                # Training may have widened the halo since the experiment, as when a kernel began as zeros.
                self._experiments.forget_geometry(call)
                if not may_look_again:
                    self._planner.distrusted.add(call)
                may_look_again = False
        if plan is None:
            raise BandsDoNotFit
        if isinstance(plan, InParts):
            return self.in_parts(call, plan, lambda: arguments.apply(forward))
        return arguments.apply(forward)
