"""The real pynvml binding, on a stub driver."""

import shutil
import subprocess
from pathlib import Path

import pytest

from paddle_memsafe.sizes import GIB
from tests.support.process import CLI, python
from tests.support.reports import as_json

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
READ = """
import json, os
from paddle_memsafe.probes.nvml import NvmlDevice
card = NvmlDevice.find()
if os.fork():
    os.wait()
else:
    reading = card and card.read([os.getpid()])
    print("RESULT", json.dumps(card and (reading.sizes() if reading else {})))
"""


@pytest.fixture(scope="module")
def drivers(tmp_path_factory):
    folders = {}
    for age in ("NEW", "OLD"):
        folder = folders[age] = tmp_path_factory.mktemp(age)
        source = Path(__file__).with_name("stub_driver.c")
        subprocess.run(["gcc", "-shared", "-fPIC", f"-D{age}", source, "-o", folder / "libnvidia-ml.so.1"], check=True)
        shutil.copy(folder / "libnvidia-ml.so.1", folder / "libcuda.so.1")
    return {age: {"LD_LIBRARY_PATH": str(folder)} for age, folder in folders.items()}


@pytest.mark.parametrize("age", ["NEW", "OLD"])
def test_figures_after_a_fork(drivers, age):
    expected = {"card_used": GIB, "card_free": 15 * GIB, "card_limit": 16 * GIB, "card_others": GIB * 3 // 4}
    assert python("-c", READ, env=drivers[age]).result == expected


@pytest.mark.parametrize(
    ("env", "used"),
    [
        ({"CUDA_VISIBLE_DEVICES": "2"}, 3),
        ({"CUDA_VISIBLE_DEVICES": "2,1", "FLAGS_selected_gpus": "1"}, 2),
        ({"CUDA_VISIBLE_DEVICES": "GPU-02"}, 2),
        ({"CUDA_VISIBLE_DEVICES": "MIG-abc"}, 7),
        ({"STUB": "mixed"}, 3),
        ({"STUB": "mixed", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, 1),
        ({"STUB": "mixed no-cuda"}, None),
        ({"CUDA_VISIBLE_DEVICES": ""}, None),
        ({"CUDA_VISIBLE_DEVICES": "-1"}, None),
        ({"CUDA_VISIBLE_DEVICES": "5"}, None),
        ({"STUB": "no-driver"}, None),
        ({"STUB": "last-refused no-cuda"}, 1),
        ({"STUB": "last-refused no-cuda", "CUDA_VISIBLE_DEVICES": "1"}, 2),
        ({"STUB": "last-refused", "CUDA_VISIBLE_DEVICES": "2"}, None),
        ({"STUB": "first-refused"}, 2),
        ({"STUB": "first-refused", "CUDA_VISIBLE_DEVICES": "1"}, 3),
        ({"STUB": "first-refused no-cuda", "CUDA_VISIBLE_DEVICES": "GPU-03"}, 3),
        ({"STUB": "mig no-cuda"}, 4),
        ({"STUB": "mig no-cuda", "CUDA_VISIBLE_DEVICES": "0"}, 4),
        ({"STUB": "mig two-slices"}, 5),
        ({"STUB": "mig two-slices", "CUDA_VISIBLE_DEVICES": "GPU-01"}, 5),
        ({"STUB": "mig two-slices no-cuda"}, None),
        ({"STUB": "mig hidden-slices"}, None),
    ],
)
def test_the_right_card(drivers, env, used):
    values = python("-c", READ, env={**drivers["NEW"], **env}).result
    assert (values and values["card_used"] // GIB) == used


@pytest.mark.parametrize(("quirk", "count"), [("windows", 3), ("container", 3), ("unified", 0)])
def test_what_the_driver_hides_is_left_out(drivers, quirk, count):
    values = python("-c", READ, env={**drivers["NEW"], "STUB": quirk}).result
    assert len(values) == count
    assert "card_others" not in values


@pytest.mark.parametrize(("quirk", "used", "warnings"), [("", GIB, 0), ("lost", None, 1)])
def test_run_records_the_card_for_any_script(drivers, tmp_path, quirk, used, warnings):
    (tmp_path / "s.py").write_text("import time; time.sleep(1)")
    run = python(*CLI, "run", "s.py", cwd=tmp_path, env={**drivers["NEW"], "STUB": quirk})
    assert (run.status, len([line for line in run.said if "NVML" in line])) == (0, warnings)
    assert as_json("report", tmp_path)["ranks"][0]["peaks"].get("card_used") == used


ROOM = """
import json, sys
from unittest import mock
from paddle_memsafe.probes.budget import memory_source
from paddle_memsafe.sizes import GIB
allocator = mock.Mock(sizes=lambda: {"gpu": GIB, "gpu_reserved": 2 * GIB}, gpu_flag_limit=lambda: 0)
allocator.gpu_total.return_value = int(sys.argv[1]) * GIB
room = memory_source("gpu:0", allocator).limit()
print("RESULT", json.dumps([room.total / GIB, room.free / GIB]))
"""


@pytest.mark.parametrize(
    ("quirk", "paddles_total", "expected"),
    [("", 15, [15, 14]), ("", 6, [6, 4]), ("mig", 6, [6, 3]), ("mig hidden-slices", 6, [6, 4])],
    ids=["a whole card", "NVML reads a larger card", "a slice", "a slice that NVML hides"],
)
def test_room_is_never_more_than_the_frameworks_total(drivers, quirk, paddles_total, expected):
    assert python("-c", ROOM, paddles_total, env={**drivers["NEW"], "STUB": quirk}).result == expected
