import threading
import weakref
from types import SimpleNamespace

import psutil
import pytest

from paddle_memsafe import BudgetError
from paddle_memsafe.diagnose.logged_errors import logged_shortage
from paddle_memsafe.guards.bands import BandsDoNotFit
from paddle_memsafe.guards.measured_cost import Cost, Probe, fit_cost
from paddle_memsafe.guards.oversize import OversizeGuard
from paddle_memsafe.guards.sharing import BudgetGate
from paddle_memsafe.probes.readings import LimitKind
from paddle_memsafe.settings import Budget, Oversize
from paddle_memsafe.shortages import shortage_of
from paddle_memsafe.sizes import GIB, MIB
from paddle_memsafe.terms import DeviceKind
from tests.support.devices import FakeMemory, FakeNetwork
from tests.support.threads import PATIENCE, in_threads


class Guarded(FakeNetwork):
    def __init__(self, free=4 * GIB, kind=LimitKind.CARD):
        super().__init__(FakeMemory(free, DeviceKind.GPU if kind is LimitKind.CARD else DeviceKind.CPU, kind))
        self.guard = OversizeGuard(self.memory)

    def run(self, side, mode="tile", budget="auto", **changes):
        return self.guard.run(self.forward(side, **changes), Oversize(mode), Budget.parse(budget))


def test_a_small_input_runs_whole_and_is_not_measured():
    network = Guarded()
    assert network.run(256).adjustment == "none"
    assert (network.calls, network.probes) == ([256 * 256], [])


def test_where_failing_is_safe_the_first_try_comes_before_any_probe():
    network = Guarded()
    assert (network.run(2000).adjustment, network.probes) == ("none", [])


def test_a_network_is_measured_once():
    network = Guarded()
    assert [network.run(side).adjustment for side in (1000, 3000, 1000)] == ["none", "tiled", "none"]
    assert network.probes == [128, 256, 384]


@pytest.mark.parametrize(
    ("mode", "changes", "adjustment"),
    [("tile", {}, "tiled"), ("cap", {}, "capped"), ("tile", {"run_tiled": None}, "capped")],
)
def test_the_most_that_fits_runs_at_once(mode, changes, adjustment):
    outcome = Guarded().run(2048, mode, "1GiB", **changes)
    assert outcome.adjustment == adjustment
    assert 0.95 * GIB < 1000 * outcome.output <= GIB
    assert outcome.scale == ((0.5, 0.5) if adjustment == "capped" else None)


@pytest.mark.parametrize(
    ("mode", "budget", "refusal"), [("error", GIB, "not-allowed"), ("tile", 2 * MIB, "nothing-fits")]
)
def test_a_refusal_carries_device_need_and_budget(mode, budget, refusal):
    network = Guarded()
    with pytest.raises(BudgetError, match=r"page\.png \(2000x2000") as caught:
        network.run(2000, mode, budget)
    error = caught.value
    assert (error.device, error.needed, error.budget, network.calls) == ("gpu", 4 * 10**9, budget, [])
    for shortage in (shortage_of(error), logged_shortage(f"BudgetError: {error}")):
        assert (shortage.device, shortage.refusal) == ("gpu", refusal)


class FakeBands:
    """Needs 300 MiB."""

    def __init__(self):
        self.rooms = []

    def __call__(self, room):
        self.rooms.append(room)
        if room < 300 * MIB:
            raise BandsDoNotFit(300 * MIB)
        return "exact"


@pytest.mark.parametrize(
    ("mode", "budget", "changes", "adjustment"),
    [
        ("auto", "400MiB", {}, "banded"),
        ("band", "400MiB", {}, "banded"),
        ("tile", "400MiB", {}, "tiled"),
        ("auto", "200MiB", {}, "tiled"),
        ("auto", "200MiB", {"run_tiled": None}, "capped"),
        ("auto", "2GiB", {}, "none"),
    ],
)
def test_bands_then_tiles_then_a_cap(mode, budget, changes, adjustment):
    assert Guarded().run(1000, mode, budget, bands=FakeBands(), **changes).adjustment == adjustment


def test_after_a_failure_bands_get_what_they_need_if_that_is_free():
    """Half of the 467 MiB that failed is less than their 300 MiB."""
    network = Guarded(460 * MIB, LimitKind.RLIMIT_DATA)
    assert network.run(700, "band", bands=FakeBands()).adjustment == "banded"
    assert network.calls == [700 * 700]


def test_band_is_exact_or_an_error_that_gives_the_floor():
    with pytest.raises(BudgetError, match="954 MiB on the GPU whole, or at least 300 MiB in bands") as caught:
        Guarded().run(1000, "band", "200MiB", bands=FakeBands())
    assert caught.value.needed == 300 * MIB


def test_another_error_is_not_retried():
    with pytest.raises(ZeroDivisionError):
        Guarded().run(1000, run=lambda: 1 / 0)


@pytest.mark.parametrize("mode", ["auto", "tile", "error"])
@pytest.mark.parametrize("kind", [LimitKind.CARD, LimitKind.RLIMIT_DATA, LimitKind.CONTAINER])
def test_an_input_that_needs_nearly_all_that_is_free_runs_whole(kind, mode):
    assert Guarded(10**9, kind).run(990, mode).adjustment == "none"


@pytest.mark.parametrize(("kind", "adjustment"), [(LimitKind.CARD, "none"), (LimitKind.CONTAINER, "banded")])
def test_near_a_limit_that_kills_bands_come_first(kind, adjustment):
    assert Guarded(10**9, kind).run(990, "auto", bands=FakeBands()).adjustment == adjustment


def test_past_a_limit_that_kills_nothing_is_tried():
    network = Guarded(10**9, LimitKind.CONTAINER)
    assert network.run(1010).adjustment == "tiled"
    assert len(network.calls) == 1


def test_swap_counts_before_an_inexact_way(monkeypatch):
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=GIB))
    assert [Guarded(GIB, LimitKind.RAM).run(side, run=int).adjustment for side in (1400, 1500)] == ["none", "tiled"]


def test_an_estimate_that_is_too_high_is_put_to_the_test():
    network = Guarded(10**9)
    too_high = {"measure": lambda side: 1500 * side * side}
    assert [network.run(side, **too_high).adjustment for side in (2000, 990)] == ["tiled", "none"]


@pytest.mark.parametrize("kind", [LimitKind.CARD, LimitKind.CONTAINER])
@pytest.mark.parametrize(("budget", "adjustment"), [("auto", "none"), ("1GiB", "tiled")])
def test_a_guessed_price_counts_only_against_the_users_budget(kind, budget, adjustment):
    assert Guarded(GIB, kind).run(900, budget=budget, measure=lambda side: None).adjustment == adjustment


def test_a_large_fixed_cost_is_not_taken_for_a_cost_per_pixel():
    network = Guarded(4 * GIB, LimitKind.CONTAINER)
    network.per_pixel = 100
    with_fixed_cost = {"measure": lambda side: 300 * MIB + network.measure(side)}
    assert [network.run(side, **with_fixed_cost).adjustment for side in (1000, 5000, 7000)] == ["none", "none", "tiled"]


def test_a_failure_beside_other_calls_is_tried_again_alone():
    network = Guarded()
    network.failures_to_come = 1
    assert network.run(736).adjustment == "none"


@pytest.mark.parametrize("halvings", [1, 3])
def test_passing_failures_do_not_lower_later_inputs(halvings):
    network = Guarded()
    network.failures_to_come = 1 + halvings
    assert network.run(736).adjustment == "tiled"
    assert network.calls[1:] == [736 * 736 >> count for count in range(halvings + 1)]
    assert network.run(736).adjustment == "none"


def test_a_failure_does_not_lower_a_smaller_input_that_fits():
    network = Guarded(free=10**9)
    assert [network.run(side, budget="64GiB").adjustment for side in (1100, 900)] == ["tiled", "none"]


@pytest.mark.parametrize("mode", ["tile", "error"])
def test_a_failure_that_the_size_does_not_explain_comes_out_as_it_is(mode):
    network = Guarded()
    network.failures_to_come = 100
    with pytest.raises(MemoryError) as caught:
        network.run(736, mode)
    assert (caught.type, caught.traceback[-1].name) == (MemoryError, "call")
    network.failures_to_come = 0
    assert network.run(736, mode).adjustment == "none"


def test_a_refusal_after_a_real_failure_has_it_as_its_cause():
    with pytest.raises(BudgetError, match="ran out of memory") as caught:
        Guarded(free=10**9).run(1100, "error")
    assert type(caught.value.__cause__) is MemoryError


@pytest.mark.parametrize(("side", "blames_memory"), [(64, False), (2000, True)])
def test_onednns_error_comes_out_as_it_is(side, blames_memory):
    def fail(*args):
        raise RuntimeError("could not create a primitive")

    with pytest.raises(RuntimeError, match="primitive") as caught:
        Guarded().run(side, run=fail, run_tiled=fail)
    assert bool(shortage_of(caught.value)) == blames_memory


def test_a_failed_try_holds_nothing_during_the_next():
    class Tensor:
        pass

    def fail():
        tensor = Tensor()
        tensors.append(weakref.ref(tensor))
        raise MemoryError

    tensors = []
    assert Guarded().run(1000, run=fail, run_tiled=lambda pixels: [held() for held in tensors]).output == [None]


def test_a_failure_is_remembered_until_memory_comes_back():
    network = Guarded(free=GIB)
    assert [network.run(1400, budget="64GiB").adjustment for _ in range(5)] == ["tiled"] * 5
    assert network.calls.count(1400 * 1400) == 1
    network.memory.free = 3 * GIB
    assert network.run(1400, budget="64GiB").adjustment == "none"


def test_failures_that_nothing_explains_never_spare_a_later_input_its_try():
    network = Guarded()
    network.max_pixels = 600_000
    assert {network.run(1000).adjustment for _ in range(20)} == {"tiled"}
    network.max_pixels = 10**6
    assert network.run(1000).adjustment == "none"


def test_a_cautious_cost_is_measured_again_when_there_is_room():
    network = Guarded(free=200 * MIB)
    with_workspace = {"measure": lambda side: 150 * MIB + network.measure(side)}
    assert network.run(1000, **with_workspace).adjustment == "tiled"
    network.memory.free = 4 * GIB
    assert network.run(1000, **with_workspace).adjustment == "none"


def test_a_guard_inside_a_guard_does_not_wait_for_itself():
    network = Guarded()
    assert network.run(1000, run=lambda: network.run(1000).output).output == 1000 * 1000


def test_small_calls_run_side_by_side():
    network, together = Guarded(), threading.Barrier(2, timeout=PATIENCE)
    outcomes = in_threads(*[lambda: network.run(128, run=together.wait)] * 2)
    assert sorted(outcome.output for outcome in outcomes) == [0, 1]


@pytest.mark.parametrize("second_needs", [60, None], ids=["too large together", "alone"])
def test_calls_that_do_not_fit_together_take_gate(second_needs):
    turns, order = BudgetGate(), []

    def second():
        with turns.alone() if second_needs is None else turns.shared(second_needs, 100):
            order.append("second")

    with turns.shared(60, 100):
        thread = threading.Thread(target=second)
        thread.start()
        while not turns._waiting and not order:
            pass
        order.append("first")
    thread.join()
    assert order == ["first", "second"]


@pytest.mark.parametrize(
    ("peak", "expected"),
    [
        (lambda pixels: 330 * pixels, Cost(330)),
        (lambda pixels: 150_000_000 + 1368 * pixels, Cost(1368, 150_000_000)),
        # The PP-OCRv5 server detector on an H200: a workspace sets the peak up to 256x256.
        (lambda pixels: max(142_500_000 + 305 * pixels, 1368 * pixels), Cost(1368)),
        (lambda pixels: max(150_000_000, 224 * pixels), Cost(224, is_cautious=True)),
    ],
)
def test_a_slope_and_an_intercept_are_fitted(peak, expected):
    assert fit_cost(lambda side: peak(side * side), 16 * GIB) == expected


def test_probes_stay_within_the_budget_and_the_estimate_errs_high():
    def peak(side):
        assert side <= 256
        return 10 * MIB + 1000 * side * side

    assert fit_cost(peak, 120 * MIB).of(10**6) > 10 * MIB + 10**9
    assert fit_cost(lambda side: None, GIB) is None


def test_attention_that_no_probe_is_large_enough_to_feel_is_priced():
    with_attention = fit_cost(lambda side: Probe(100 * side**2, side**4 // 4096), GIB)
    per_pixel_softmax = fit_cost(lambda side: Probe(100 * side**2, 40 * side**2), GIB)
    assert with_attention.of(10**4) == per_pixel_softmax.of(10**4) == 10**6
    assert per_pixel_softmax.of(10**7) == 10**9
    assert with_attention.of(10**7) == pytest.approx(3 * 10**14 / 4096)
    assert with_attention.pixels_within(with_attention.of(10**7)) == pytest.approx(10**7)
