import os
import time

import numpy as np
import pytest

from paddle_memsafe.diagnose.deaths import process_killed
from paddle_memsafe.diagnose.evidence import Evidence
from paddle_memsafe.monitor.system_sampler import SystemSampler
from paddle_memsafe.probes.cgroup import Cgroup
from paddle_memsafe.probes.host import HostMemory
from paddle_memsafe.probes.process import WorkerMemory
from paddle_memsafe.sizes import GIB, MIB
from tests.support.process import python

V2 = {
    "proc/self/cgroup": "0::/pod/box",
    "sys/pod/memory.max": 1000 * MIB,
    "sys/pod/memory.current": 900 * MIB,
    "sys/pod/memory.stat": f"anon 1\ninactive_file {500 * MIB}\nactive_file {100 * MIB}",
    "sys/pod/box/memory.max": "max",
    "sys/pod/box/memory.current": 800 * MIB,
    "sys/pod/box/memory.events": "oom 9\noom_kill 2",
}
V1_DOCKER = {
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n0::/",
    "sys/memory/memory.limit_in_bytes": 1000 * MIB,
    "sys/memory/memory.usage_in_bytes": 900 * MIB,
    "sys/memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {500 * MIB}\ntotal_active_file {100 * MIB}",
    "sys/memory/memory.oom_control": "under_oom 0\noom_kill 2",
}


def probe(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    return HostMemory(Cgroup(folder / "sys", folder / "proc"), shm=str(folder / "none"))


@pytest.mark.parametrize("files", [V2, V1_DOCKER])
def test_container_limit_with_page_cache_apart(tmp_path, files):
    host = probe(tmp_path, files)
    assert host.read().sizes() == {"host_used": 300 * MIB, "host_cache": 600 * MIB, "host_limit": 1000 * MIB}
    assert (host.limit().free, host.limit().kind) == (700 * MIB, "the container's limit")
    sampler = SystemSampler(host)
    assert "did not rise" in process_killed(Evidence.of_process("watch", []), None, {}, 9, sampler.oom_kills()).message
    probe(tmp_path, {name: str(text).replace("oom_kill 2", "oom_kill 3") for name, text in files.items()})
    assert "counter rose" in process_killed(Evidence.of_process("watch", []), None, {}, 9, sampler.oom_kills()).message


@pytest.mark.parametrize("files", [{}, {**V1_DOCKER, "sys/memory/memory.limit_in_bytes": 2**63 - 4096}])
def test_no_limit_means_the_machine(tmp_path, files):
    assert probe(tmp_path, files).limit().kind == "RAM"


@pytest.mark.parametrize("own_limit", [2**63 - 4096, 2000 * MIB])
def test_v1_limit_on_a_parent_that_is_not_mounted(tmp_path, own_limit):
    stat = f"{V1_DOCKER['sys/memory/memory.stat']}\nhierarchical_memory_limit {1000 * MIB}"
    host = probe(tmp_path, {**V1_DOCKER, "sys/memory/memory.limit_in_bytes": own_limit, "sys/memory/memory.stat": stat})
    assert (host.limit().total, host.limit().free) == (1000 * MIB, 700 * MIB)


def test_v1_limit_on_a_mounted_parent_counts_the_parents_usage(tmp_path):
    files = {
        **V1_DOCKER,
        "sys/memory/docker/abc/memory.limit_in_bytes": 2**63 - 4096,
        "sys/memory/docker/abc/memory.usage_in_bytes": MIB,
        "sys/memory/docker/abc/memory.stat": f"hierarchical_memory_limit {1000 * MIB}",
    }
    assert probe(tmp_path, files).limit().free == 700 * MIB


def test_rlimit():
    code = "from paddle_memsafe.probes.host import HostMemory\nprint('RESULT', HostMemory().limit().free)"
    assert 0.8 * GIB < python("-c", code, cap=GIB).result < GIB


def test_copy_on_write_shows_in_private_memory_though_not_in_rss():
    shared = np.ones(100 * MIB, np.uint8)
    (go, start), (done, finish) = os.pipe(), os.pipe()
    if not (pid := os.fork()):
        os.read(go, 1)
        shared[:] = 2
        os.write(finish, b".")
        time.sleep(30)
        os._exit(0)
    try:
        (before,) = WorkerMemory().read([pid])
        os.write(start, b".")
        os.read(done, 1)
        (after,) = WorkerMemory().read([pid])
    finally:
        os.kill(pid, 9)
        os.waitpid(pid, 0)
    assert after.private - before.private > 90 * MIB > 10 * abs(after.rss - before.rss)
