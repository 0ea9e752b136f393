"""The one budget calculation, which `scan`, preflight and every guard use."""

from types import SimpleNamespace

import pytest

from paddle_memsafe.probes.budget import allowance, memory_source
from paddle_memsafe.probes.gpu import GpuMemory
from paddle_memsafe.probes.readings import CardReading
from paddle_memsafe.scan.scanner import find_limits, make_spec
from paddle_memsafe.settings import Budget
from paddle_memsafe.sizes import GIB


def card(free, total=16):
    return SimpleNamespace(read_or_none=lambda: CardReading((total - free) * GIB, free * GIB, total * GIB))


def allocator(total=16, flag=0):
    """Holds 1 GiB of tensors, and 1 GiB of cache."""
    sizes = {"gpu": GIB, "gpu_reserved": 2 * GIB}
    return SimpleNamespace(
        is_cuda=True, sizes=lambda: sizes, gpu_total=lambda: total * GIB, gpu_flag_limit=lambda: flag * GIB
    )


@pytest.mark.parametrize(
    ("source", "total", "free"),
    [
        (GpuMemory(card(10)), 16, 10),
        (GpuMemory(card(10), allocator()), 16, 11),
        (GpuMemory(card(10), allocator(flag=4)), 4, 3),
        (GpuMemory(card(70, 80), allocator(total=10)), 10, 8),
        (GpuMemory(None, allocator()), 16, 14),
        (memory_source("npu:0"), 16, 16),
    ],
    ids=["a scan", "the cache is free", "the flag", "a MIG parent", "no NVML", "an NPU is not the host"],
)
def test_what_a_device_has_left(source, total, free):
    assert (source.device, source.limit().total, source.limit().free) == ("gpu", total * GIB, free * GIB)


@pytest.mark.parametrize(("budget", "expected"), [("auto", 9), ("25%", 4), ("20GiB", 20)])
def test_the_setting_in_bytes(budget, expected):
    assert allowance(GpuMemory(card(10)), Budget.parse(budget)).bytes == expected * GIB


def test_scan_obeys_the_gpu_flag(tmp_path, monkeypatch):
    monkeypatch.setenv("FLAGS_gpu_memory_limit_mb", "2560")
    limits = find_limits(make_spec(images=tmp_path), None, None, GpuMemory(card(10)))
    assert limits.budget == 0.9 * 2.5 * GIB
