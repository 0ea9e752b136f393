"""Offloading on the simulated card: stock's weights, on a card where stock fails."""

import json
import re

import pytest

from paddle_memsafe.sizes import GIB, MIB
from tests.support import det_project
from tests.support.process import CLI, SUPPORT, python
from tests.support.reports import as_json

pytestmark = [pytest.mark.card, pytest.mark.slow]
JOBS = SUPPORT / "offload_jobs.py"
SMALL = 24 * MIB
MOVING = ["plain", "in place", "dropout", "views", "PyLayer", "own hooks", "crowded", "recompute"]
OTHERS = ["loaded", "retained", "fits", "outlier", "two results", "overwritten", "interrupted"]


def test_offloading(tmp_path):
    assert (
        "memory on simcard:0"
        in python(*CLI, "run", "--set", "offload=off", JOBS, "plain", cwd=tmp_path, card=SMALL).err
    )
    stock = python(JOBS, *MOVING, *OTHERS, cwd=tmp_path, card=GIB).result
    run = python(*CLI, "run", JOBS, *MOVING, *OTHERS, cwd=tmp_path, card=SMALL, timeout=200)
    ours = run.result
    assert {name: job["result"] for name, job in ours.items()} == {name: job["result"] for name, job in stock.items()}
    assert [name for name in MOVING if not all(ours[name]["moved"])] == []
    assert ours["overwritten"]["result"] == ["RuntimeError", True]
    assert ours["loaded"]["held"] == 1 < stock["loaded"]["held"]
    assert ours["fits"]["moved"] == [0, 0]
    assert list(map(bool, ours["outlier"]["moved"])) == [False, False, True, False, False]
    assert max(ours["plain"]["moved"]) < 30 * 3 * MIB  # each block saves three maps of 1 MiB
    assert sum("wait in host memory" in line for line in run.said) == 1


def test_unusual_habits(tmp_path):
    found = python(SUPPORT / "offload_habits.py", cwd=tmp_path, card=GIB, timeout=200).result
    assert [name for name, habit in found.items() if not habit["moves"]] == []
    assert [name for name, habit in found.items() if "Error" in habit["stock"]] == ["changed by an index"]
    for name, habit in found.items():
        assert habit["with room"] == habit["stock"], name
        # A tensor that has moved keeps the values that the forward pass used.
        assert habit["without room"] == found["unchanged" if name.startswith("changed") else name]["stock"], name


def test_the_cache_is_freed_while_other_threads_allocate(tmp_path):
    """Without the allocator's lock, Paddle crashes."""
    assert python(SUPPORT / "release_while_allocating.py", cwd=tmp_path, card=GIB, timeout=60).result == 0


def test_one_of_two_ranks_overflows(tmp_path):
    launch = ["-m", "paddle.distributed.launch", "--host", "127.0.0.1", "--nproc_per_node", "2"]
    env = {"PADDLE_DISTRI_BACKEND": "gloo", "GLOO_SOCKET_IFNAME": "lo"}
    run = python(*launch, SUPPORT / "offload_ranks.py", cwd=tmp_path, env=env, card=[GIB, GIB], timeout=100)
    assert run.status == 0, run.out + run.err
    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in (0, 1))
    assert (first["stock fits"], second["stock fits"]) == (True, False)
    assert [list(map(bool, rank["ours"]["moved"])) for rank in (first, second)] == [[False] * 3, [False, True, False]]
    assert len({rank[run]["result"] for rank in (first, second) for run in ("stock", "ours")}) == 1


IN_A_CONTAINER = """
import sys, paddle, paddle_memsafe, offload_jobs
from paddle_memsafe.probes import host, readings
def limit(self):
    used = paddle.framework.core.host_memory_stat_current_value("Allocated", 0)
    return readings.MemoryLimit(40 << 20, (40 << 20) - used, readings.LimitKind.CONTAINER)
host.HostMemory.limit = limit
paddle_memsafe.enable()
offload_jobs.train()
"""


def test_a_full_host_gives_a_clear_error(tmp_path):
    run = python("-c", IN_A_CONTAINER, cwd=tmp_path, card=SMALL, timeout=100)
    moved = re.search(
        r"MemoryError: This step fits neither the card nor the host: (\S+) MiB.* container's limit", run.err
    )
    assert (run.status, 30 < float(moved[1]) <= 36) == (1, True)


def test_paddledetection_with_its_averages(project, tmp_path):
    def train(card, **options):
        return det_project.run_tool(tmp_path, "train", card=card, **options)

    data = {"dataset_dir": str(project / "data/train"), "sample_num": 24}
    changes = {"TrainDataset": data, "TrainReader": {"batch_size": 12}, "epoch": 1, "use_ema": True, "use_gpu": True}
    det_project.write_config(project, tmp_path, **changes)
    assert "memory on simcard:0" in train(60 * MIB, protected=False).err
    assert train(60 * MIB).result["weights"] == train(GIB, protected=False).result["weights"]
    (rank,) = as_json("report", tmp_path / "out")["ranks"]
    assert "offloaded" in [use["guard"] for use in rank["guards"]]
    assert "offload" in rank["guards_in_place"]
