"""The guard of a text recogniser, on a made-up one."""

import pytest

from paddle_memsafe import BudgetError
from paddle_memsafe.guards.sharing import BudgetGate
from paddle_memsafe.guards.text_lines import LineBatch, LineCost, LineGuard
from paddle_memsafe.probes.readings import LimitKind
from paddle_memsafe.settings import Budget, Oversize
from paddle_memsafe.terms import DeviceKind
from tests.support.devices import FakeMemory

MB = 10**6
KINDS = pytest.mark.parametrize("kind", [LimitKind.RLIMIT_DATA, LimitKind.CONTAINER])


def runs(widths, free, kind, attention=0.0, mode="auto", budget="auto"):
    """The lines and the width of each run that succeeded. Past a container's limit the process would be dead."""

    def peak(width, lines=1):
        needed = int(lines * max(10_000 * width, attention * width**2))
        if needed > free:
            assert kind is not LimitKind.CONTAINER, "killed"
            raise MemoryError
        return needed

    def run(lines, width):
        peak(width, len(lines))
        return [(list(lines), width)]

    guard = LineGuard(48, FakeMemory(free, DeviceKind.CPU, kind), BudgetGate())
    return guard.run(LineBatch("page.png", widths, run, peak), Oversize(mode), Budget.parse(budget))


@KINDS
def test_a_long_line_stays_in_its_batch_if_that_fits(kind):
    assert runs([320, 400, 19200], 700 * MB, kind) == [([0, 1, 2], 19200)]


@KINDS
def test_the_parts_of_a_batch_keep_its_width(kind):
    assert runs([320, 400, 500, 4000], 100 * MB, kind) == [([0, 1], 4000), ([2, 3], 4000)]


def test_the_users_budget_splits_a_batch_that_would_fit():
    assert runs([320, 4000], 1000 * MB, LimitKind.RLIMIT_DATA, budget=60 * MB) == [([0], 4000), ([1], 4000)]


@KINDS
def test_a_model_without_attention_is_not_charged_for_it(kind):
    assert runs([40_000], 500 * MB, kind) == [([0], 40_000)]


@KINDS
def test_only_the_line_that_cannot_fit_is_squeezed(kind):
    short, (line, width) = runs([500, 40_000], 500 * MB, kind, attention=1.0)
    assert (short, line) == (([0], 500), [1])
    assert 15_000 < width < 22_400


@KINDS
def test_or_it_is_refused(kind):
    with pytest.raises(BudgetError, match=r"page\.png has a text line that is 40,000 px wide"):
        runs([40_000], 500 * MB, kind, attention=1.0, mode="error")


def test_the_widest_line_that_fits():
    cost = LineCost(48)
    cost.measure(lambda width: 15_000 * width)
    assert cost.of(cost.max_width(10**9)) <= 10**9 < cost.of(cost.max_width(10**9) + 1)
