"""Paddle 2.6 forgets what a thread allocated once that thread ends, so its count falls by every batch loaded."""

import gc
import sys
import threading

import numpy as np
import paddle
import pytest

from paddle_memsafe import watch
from paddle_memsafe.integrations.frameworks.paddle.measuring import current_memory, peak_of
from paddle_memsafe.integrations.frameworks.paddle.meter import metering
from paddle_memsafe.probes.allocator import Allocator
from paddle_memsafe.sizes import MIB
from paddle_memsafe.terms import Series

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
    assert peak_of(lambda: layer(floats(8 * MIB))) == pytest.approx(8 * MIB, rel=0.01)


def test_older_garbage_does_not_make_a_call_look_cheaper():
    def call():
        many_objects = [[] for _ in range(10 * gc.get_threshold()[0])]  # enough to start a collection
        return floats(8 * MIB), many_objects

    tensor = floats(4 * MIB)
    gc.collect()
    cycle = [tensor]
    cycle.append(cycle)
    del cycle, tensor
    assert peak_of(call) == pytest.approx(8 * MIB, rel=0.01)
    assert gc.isenabled()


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
def test_a_device_that_paddle_does_not_count_gets_one_warning(monkeypatch, capsys, tmp_path, device):
    layer = paddle.nn.Identity()
    monkeypatch.setattr(paddle, "get_device", lambda: device)
    assert current_memory().device == "gpu"
    assert peak_of(lambda: layer(floats(8 * MIB))) is None
    with watch(log_dir=tmp_path):
        pass
    assert capsys.readouterr().err.count("so it is neither recorded nor measured") == 1


@pytest.mark.parametrize(
    ("work", "mebibytes"),
    [
        (lambda x: x + paddle.nn.functional.relu(x), 2),
        (lambda x: paddle.nn.functional.conv2d(x, paddle.ones([1, 4, 3, 3]), padding=1), 9.25),
        (lambda x: paddle.nn.functional.conv2d_transpose(x, paddle.ones([4, 1, 2, 2]), stride=2), 2),
    ],
    ids=["a temporary operand", "an unfolded input", "an unfolded output"],
)
def test_the_meter_sees_short_peaks_and_leaves_nothing_behind(work, mebibytes):
    x, before = paddle.ones([1, 4, 256, 256]), (paddle.Tensor.__add__, paddle._C_ops.conv2d, sys.getprofile())
    with metering(Allocator.find(), Series.CPU) as meter:
        start = meter.now()
        work(x)
    assert meter.take_peak() - start == pytest.approx(mebibytes * MIB, rel=0.02)
    assert (paddle.Tensor.__add__, paddle._C_ops.conv2d, sys.getprofile()) == before
