"""When a loader limits a resize. It has no network to measure, and the table may price another one."""

import pytest

from paddle_memsafe.guards.resize_limit import ResizeLimits
from paddle_memsafe.probes.budget import allowance
from paddle_memsafe.probes.readings import LimitKind
from paddle_memsafe.settings import Oversize
from paddle_memsafe.sizes import GIB
from paddle_memsafe.terms import DeviceKind
from paddle_memsafe.trainers.ppocr.costs import DEPLOYED_MODELS, SERVER_DETECTOR
from tests.support.devices import FakeMemory


@pytest.mark.parametrize(
    ("source", "size", "host", "card", "is_limited"),
    [
        ((112, 1680), (736, 11040), 16, 4, False),
        ((20, 4000), (736, 147200), 16, 4, True),
        ((6000, 8000), (6016, 8000), 16, 80, False),
        ((6000, 8000), (6016, 8000), 1, 80, True),
    ],
    ids=["a strip that a light network reads", "a strip that none does", "a photo, with many workers", "a small host"],
)
def test_only_what_stock_cannot_finish_is_limited(source, size, host, card, is_limited):
    on_host = allowance(FakeMemory(host * GIB, DeviceKind.CPU, LimitKind.CONTAINER))
    limits = ResizeLimits(on_host, allowance(FakeMemory(card * GIB)), SERVER_DETECTOR, workers=8)
    assert (limits.limited_size(source, size, Oversize.AUTO) is not None) == is_limited


@pytest.mark.parametrize(("mode", "is_limited"), [(Oversize.AUTO, False), (Oversize.CAP, True)])
def test_a_strip_that_fits_only_in_bands_keeps_its_size(mode, is_limited):
    host = allowance(FakeMemory(10 * GIB, DeviceKind.CPU, LimitKind.CONTAINER))
    limits = ResizeLimits(host, host, DEPLOYED_MODELS["mobile-det"])
    assert (limits.limited_size((20, 4000), (736, 147200), mode) is not None) == is_limited
