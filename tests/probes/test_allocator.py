"""Paddle 2.6 forgets what a thread allocated once that thread ends, so its count falls by every batch loaded."""

import threading

import numpy as np
import paddle
import pytest

from paddle_memsafe import watch
from paddle_memsafe.probes.allocator import Allocator
from paddle_memsafe.probes.device import Device
from paddle_memsafe.sizes import MIB

pytestmark = pytest.mark.trainer


def floats(size):
    return paddle.zeros([size // 4])


def free_what_another_thread_allocated():
    kept = []
    thread = threading.Thread(target=lambda: kept.append(floats(300 * MIB)))
    thread.start()
    thread.join()


def test_the_count_stays_positive_and_shows_growth():
    allocator = Allocator.find()
    free_what_another_thread_allocated()
    before = allocator.sizes()["cpu"]
    kept = floats(8 * MIB)
    assert before >= 0
    assert allocator.sizes()["cpu"] - before == pytest.approx(4 * int(kept.size), rel=0.01)


def test_a_call_is_measured_after_a_thread_ended():
    layer = paddle.nn.Identity()
    free_what_another_thread_allocated()
    assert Device().peak_of(lambda: layer(floats(8 * MIB)), [layer]) == pytest.approx(8 * MIB, rel=0.01)


def test_the_end_of_an_epoch_is_no_spike(tmp_path):
    class Images(paddle.io.Dataset):
        def __len__(self):
            return 80

        def __getitem__(self, index):
            return np.ones(MIB, "float32")

    with watch(log_dir=tmp_path) as run:
        for _ in range(2):
            for batch in paddle.io.DataLoader(Images()):
                run.step("train", shape=batch)
    assert run.findings == []


@pytest.mark.parametrize("device", ["npu:0", "xpu:1"])
def test_the_host_is_not_measured_for_another_device(monkeypatch, capsys, device):
    layer = paddle.nn.Identity()
    monkeypatch.setattr(paddle, "get_device", lambda: device)
    assert Device().kind == device[:3]
    assert Device().peak_of(lambda: layer(floats(8 * MIB)), [layer]) == 0
    assert "set memsafe.budget" in capsys.readouterr().err
