"""`memory.high` and the commit limits of Windows, and the findings for a run that is only slowed."""

import ctypes
import itertools
import struct
import time
from types import SimpleNamespace

import psutil
import pytest

import paddle_memsafe
from paddle_memsafe.diagnose.evidence import Evidence
from paddle_memsafe.monitor import slowdowns
from paddle_memsafe.monitor.system_sampler import SystemSampler
from paddle_memsafe.probes import budget
from paddle_memsafe.probes import host as host_module
from paddle_memsafe.probes.budget import allowance
from paddle_memsafe.probes.cgroup import Cgroup
from paddle_memsafe.probes.commit import read_commit_limits
from paddle_memsafe.probes.host import HostMemory
from paddle_memsafe.sizes import GIB, MIB
from paddle_memsafe.terms import Series


def container(folder, held=300, cache=0, high=600 * MIB, throttlings=0):
    files = {
        "proc/self/cgroup": "0::/",
        "sys/memory.max": 1000 * MIB,
        "sys/memory.high": high,
        "sys/memory.current": (held + cache) * MIB,
        "sys/memory.stat": f"active_file {cache * MIB}",
        "sys/memory.events": f"high {throttlings}\noom_kill 0",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    return HostMemory(Cgroup(folder / "sys", folder / "proc"), shm=str(folder / "none"))


def watch_of(system):
    return slowdowns.SlowdownWatch(system, lambda: Evidence.of_process("PaddleDetection", ["train.py", "-c", "a.yml"]))


def test_the_budget_stays_under_memory_high(tmp_path):
    assert container(tmp_path, high="max").limit().free == 700 * MIB
    host = container(tmp_path)
    allowed, sizes = allowance(host), host.read().sizes()
    assert (allowed.bytes, allowed.can_just_try) == (270 * MIB, False) and allowed.utmost <= 700 * MIB
    assert (sizes["high_used"], sizes["high_limit"], sizes["host_limit"]) == (300 * MIB, 600 * MIB, 1000 * MIB)


@pytest.mark.parametrize(
    ("later", "codes"),
    [
        ({"held": 610, "throttlings": 9}, ["throttled"]),
        ({"held": 590, "throttlings": 5}, []),
        ({"held": 100, "cache": 500, "throttlings": 9}, []),
    ],
)
def test_throttling_is_reported_once_and_not_for_the_page_cache(tmp_path, later, codes):
    system = SystemSampler(container(tmp_path, throttlings=5))
    watch = watch_of(system)
    container(tmp_path, **later)
    system.sample_devices()
    assert [found.code for second in range(3) for found in watch.review({}, second)] == codes


@pytest.mark.parametrize(
    ("on_windows", "reserved", "spilled"),
    [(True, [11] * 9, [3 * GIB]), (True, [7.5] * 9, []), (True, [11, 11, 7] * 3, []), (False, [11] * 9, [])],
)
def test_a_card_that_spills_into_ram(tmp_path, monkeypatch, on_windows, reserved, spilled):
    monkeypatch.setattr(slowdowns, "_has_windows_driver", lambda: on_windows)
    watch, card = watch_of(SystemSampler(container(tmp_path))), {Series.CARD_USED: 8 * GIB, Series.CARD_LIMIT: 8 * GIB}
    readings = ({**card, Series.GPU_RESERVED: int(size * GIB)} for size in reserved)
    assert [found.bytes for step, own in enumerate(readings) for found in watch.review(own, 2 * step)] == spilled


class Kernel32:
    """Writes at the offsets that the headers of 64-bit Windows give."""

    def __init__(self, job_flags):
        self.job_flags = job_flags

    def GlobalMemoryStatusEx(self, status):
        assert ctypes.string_at(status, 4) == struct.pack("<I", 64)
        return ctypes.memmove(status, struct.pack("<24x2Q24x", 20 * GIB, 500 * MIB), 64)

    def QueryInformationJobObject(self, job, kind, limits, size, written):
        assert (job, kind, size) == (None, 9, 144)
        return ctypes.memmove(limits, struct.pack("<16xI92x2Q16x", self.job_flags, 300 * MIB, 400 * MIB), 144)


@pytest.mark.parametrize(("job_flags", "free"), [(0, 500), (0x100, 200), (0x2200, 300)])
def test_the_budget_stays_under_the_commit_limits(tmp_path, monkeypatch, job_flags, free):
    monkeypatch.setattr(host_module, "commit_limits", lambda: read_commit_limits(Kernel32(job_flags), 100 * MIB))
    host = HostMemory(Cgroup(tmp_path, tmp_path))
    allowed, sizes = allowance(host), host.read().sizes()
    assert (allowed.utmost, allowed.can_just_try) == (free * MIB, False)
    assert sizes["commit_limit"] - sizes["commit_used"] == free * MIB


def test_on_windows_stock_code_may_use_the_paging_file(tmp_path, monkeypatch):
    ram = psutil.virtual_memory()._replace(available=100 * MIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: ram)
    monkeypatch.setattr(budget, "psutil", SimpleNamespace(WINDOWS=True))  # whose `swap_memory` may raise
    monkeypatch.setattr(host_module, "commit_limits", lambda: read_commit_limits(Kernel32(0), 0))
    allowed = allowance(HostMemory(Cgroup(tmp_path, tmp_path)))
    assert (allowed.bytes, allowed.utmost) == (90 * MIB, 500 * MIB)


def test_a_watched_loop_is_told_of_throttling(tmp_path, monkeypatch):
    cgroup = container(tmp_path, held=610).cgroup
    monkeypatch.setattr(cgroup, "throttlings", itertools.count().__next__)
    monkeypatch.setattr(host_module, "Cgroup", lambda: cgroup)
    with paddle_memsafe.watch(log_dir=str(tmp_path / "records")) as run:
        deadline = time.monotonic() + 10
        while not run.findings and time.monotonic() < deadline:
            time.sleep(0.01)
    assert [finding.code for finding in run.findings] == ["throttled"]
