"""PyTorch's CUDA counters, from a stand-in for `torch.cuda`. scripts/gpu_check.py reads the real ones."""

import sys
from types import SimpleNamespace

import pytest

from paddle_memsafe.diagnose.causes import Evidence, explain_shortage
from paddle_memsafe.monitor.failsafe import Failsafe
from paddle_memsafe.monitor.step_sampler import StepSampler
from paddle_memsafe.shortages import parse_shortage
from paddle_memsafe.sizes import GIB, MIB


@pytest.fixture
def counters(monkeypatch):
    """Of the second of two cards."""
    allocated = {"current": 0, "peak": 0}
    cuda = SimpleNamespace(
        is_initialized=lambda: True,
        device_count=lambda: 2,
        memory_reserved=lambda index: index * allocated["current"],
        memory_stats_as_nested_dict=lambda index: {
            key: {"all": [None, allocated][index]} for key in ("allocated_bytes", "reserved_bytes")
        },
    )
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)
    return allocated


def test_the_card_is_found_once_it_is_used_and_a_reset_makes_no_spike(counters):
    sampler = StepSampler(Failsafe())
    assert (sampler.cuda_ordinals, "gpu" in sampler.baseline) == ([], False)
    counters.update(current=GIB, peak=5 * GIB)
    sampler.find_cards()
    transients = []
    for peak in (5, 5, 1, 4, 6):  # MMEngine resets it before the third
        counters["peak"] = peak * GIB
        transients.append(sampler.end_step()[1]["gpu"] // GIB)
    assert (sampler.cuda_ordinals, transients) == ([1], [0, 0, 0, 0, 5])


MESSAGE = (
    "CUDA out of memory. Tried to allocate 512.00 MiB. GPU 0 has a total capacity of 80.00 GiB of which 30.00 GiB is "
    "free. Including non-PyTorch memory, this process has 1.75 GiB memory in use. 2.00 GiB allowed; Of the allocated"
)


def test_a_limit_on_the_process_is_not_blamed_on_others():
    finding = explain_shortage(Evidence(parse_shortage(MESSAGE), phase="train", steps_done=0))
    assert (finding.details["cause"], finding.details["free"]) == ("batch-too-large", 256 * MIB)
    assert "limit of 2.00 GiB" in finding.message
