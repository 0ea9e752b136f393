"""Chooses how each call runs within the memory that is left for it, at the least extra work."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple, Union

from ..retry import attempt
from .backend import Backend
from .geometry import Geometry, count_units
from .locality import find_geometry, least_unit
from .releasing import Releases, find_releases
from .signature import Signature
from .trace import Call

__all__ = ["SLOW", "Experiments", "InBands", "InParts", "Plan", "Planner", "Scale", "Whole"]

_MAX_REPEAT = 4  # bands so low that the halo multiplies the work by more than this are not used
_MUCH = 0.3  # a call whose own maps take less of its room than this is not searched for maps to free
SLOW = 0.25  # a plan with more extra work than this share may be improved by freeing maps early
_NEGLIGIBLE = 0.05  # extra work below this share is not worth an experiment to find something better


@dataclass(frozen=True)
class Whole:
    """Run the call as it is."""

    extra_work: float = 0


@dataclass(frozen=True)
class InParts:
    """Run the call's own code on the whole map, and choose again for each call that it makes."""

    extra_work: float
    rooms: dict[Call, float]
    """For each child."""
    releases: Releases | None


@dataclass(frozen=True)
class InBands:
    extra_work: float
    geometry: Geometry
    max_kept: int
    """The units of output that a band may give."""


Plan = Union[Whole, InParts, InBands]


class Scale(NamedTuple):
    """How many times larger the real input is than the traced one."""

    height: float
    width: float

    @property
    def area(self) -> float:
        return self.height * self.width


class Experiments:
    """Remembers the results of the experiments on one network."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._found: dict[Call, dict[object, Geometry]] = {}
        self._refused: dict[tuple[Call, object], float] = {}
        """The largest halo that was sought in vain."""
        self._releases: dict[Call, Releases | None] = {}

    def geometry(self, call: Call, signature: Signature, max_bytes: float, max_halo: float) -> Geometry | None:
        """A geometry holds for any height that leaves the same rows over. Another height needs its own experiment."""
        found = self._found.setdefault(call, {})
        for key, geometry in found.items():
            if key == _leftovers(signature, geometry.input_rows):
                return geometry
        refusal = call, (tuple(shape.height for shape in signature.maps), signature.options)
        if self._refused.get(refusal, -1) >= max_halo:
            return None
        with self._backend.experimenting(), self._backend.intercepting(None):
            result = attempt(lambda: find_geometry(self._backend, call, signature, max_bytes, 2 * max_halo))
        if result and result.result:
            found[_leftovers(signature, result.result.input_rows)] = result.result
        elif result:
            self._refused[refusal] = 2 * max_halo
        return result.result if result else None

    def forget_geometry(self, call: Call) -> None:
        self._found.pop(call, None)

    def releases(self, call: Call) -> Releases | None:
        if call not in self._releases:
            with self._backend.intercepting(None):
                result = attempt(lambda: find_releases(self._backend, call))
            self._releases[call] = result.result if result else None
        return self._releases[call]


def _leftovers(signature: Signature, input_rows: tuple[int, ...]) -> object:
    heights = [shape.height for shape in signature.maps]
    units = count_units(heights, input_rows)
    return tuple(height - units * rows for height, rows in zip(heights, input_rows)), signature.options


class Planner:
    """For one input. `room` is always the bytes that a call may allocate."""

    def __init__(self, experiments: Experiments, scale: Scale) -> None:
        self._experiments = experiments
        self._scale = scale
        self.distrusted: set[Call] = set()
        """Calls whose bands have disagreed on this input."""
        self.room_for_experiments: float | None = None
        """Before the run, the whole network's room is free. None during the run, when a call has only its own."""
        self.is_hypothetical = False
        """Set to ask only whether any plan would fit, in a process that has made no experiment yet."""
        self.may_release = False
        """Whether maps may be freed early. That is a last resort, since it takes many experiments."""

    def plan(self, call: Call, room: float) -> Plan | None:
        """None if the call cannot be made to fit. The shapes of its maps are predicted from the trace."""
        return self.plan_with(call, room, self._predicted(call))

    def plan_with(self, call: Call, room: float, signature: Signature | None) -> Plan | None:
        """`plan`, for a call that is being made with this signature."""
        if call.peak * self._scale.area <= room:
            return Whole()
        in_parts = self._in_parts(call, room, None)
        is_good = in_parts and (in_parts.extra_work <= SLOW * call.work or self.is_hypothetical)
        if not is_good and self.may_release and self._holds_much(call, room):
            releases = self._experiments.releases(call)
            in_parts = self._in_parts(call, room, releases) if releases else in_parts
        work_to_beat = in_parts.extra_work if in_parts else math.inf
        if in_parts and (work_to_beat <= _NEGLIGIBLE * call.work or self.is_hypothetical):
            return in_parts
        in_bands = self._in_bands(call, room, signature, work_to_beat) if signature and call.signature else None
        plans: list[Plan] = [plan for plan in (in_parts, in_bands) if plan]
        return min(plans, key=lambda plan: plan.extra_work, default=None)

    def _holds_much(self, call: Call, room: float) -> bool:
        return call.own_peak * self._scale.area > _MUCH * room

    def _in_parts(self, call: Call, room: float, releases: Releases | None) -> InParts | None:
        if (releases or call).own_peak * self._scale.area > room:
            return None
        children = call.children.values()
        held = releases.held if releases else [child.held_by_caller for child in children]
        rooms = {child: room - size * self._scale.area for child, size in zip(children, held)}
        extra_work = 0.0
        # The child with the least room is the likeliest to fail, and the others then need no experiment.
        for child in sorted(children, key=lambda child: rooms[child] - child.output_bytes * self._scale.area):
            plan = self.plan(child, rooms[child])
            if plan is None:
                return None
            extra_work += plan.extra_work
        return InParts(extra_work, rooms, releases)

    def _in_bands(self, call: Call, room: float, signature: Signature, work_to_beat: float) -> InBands | None:
        assert call.signature
        scale = signature.size / call.signature.size
        room_for_a_band = room - call.output_bytes * scale
        if room_for_a_band <= 0 or call in self.distrusted or len(signature.maps) != len(call.signature.maps):
            return None
        rows_that_fit = signature.height * room_for_a_band / ((call.input_bytes + call.peak) * scale)
        least_extra_work = call.work * least_unit(call) / rows_that_fit if call.children else 0
        if rows_that_fit < 2 * least_unit(call) or least_extra_work > work_to_beat:  # not worth an experiment
            return None
        max_bytes = self.room_for_experiments or room
        geometry = self._experiments.geometry(call, signature, max_bytes, rows_that_fit / 2)
        if geometry is None or (self.is_hypothetical and geometry.experiment_bytes > max_bytes):
            return None
        units = count_units([shape.height for shape in signature.maps], geometry.input_rows)
        reading, computing = call.input_bytes * scale / units, call.peak * scale / units  # bytes a unit
        # Every band also has the rows that are left over, which are less than a unit.
        halo_bytes = (geometry.halo + 1) * reading + (1 if geometry.is_convolution else geometry.halo + 1) * computing
        max_kept = min(units, math.floor((room_for_a_band - halo_bytes) / (reading + computing)))
        repeated = 0 if geometry.is_convolution else geometry.halo
        if max_kept < 1 or max_kept + repeated > _MAX_REPEAT * max_kept:
            return None
        copying = call.input_bytes * (1 + geometry.halo / max_kept) + call.output_bytes
        return InBands(copying + call.work * repeated / max_kept, geometry, max_kept)

    def _predicted(self, call: Call) -> Signature | None:
        """Heights are rounded to a multiple of the traced ones' common unit, as in the trace itself."""
        traced = call.signature
        if traced is None:
            return None
        common = math.gcd(*(shape.height for shape in traced.maps), call.min_height)
        multiple = max(1, round(common * self._scale.height))
        heights = [shape.height // common * multiple for shape in traced.maps]
        common = math.gcd(*(shape.width for shape in traced.maps))
        multiple = max(1, math.ceil(common * self._scale.width))
        return traced.resized(heights, [shape.width // common * multiple for shape in traced.maps])
