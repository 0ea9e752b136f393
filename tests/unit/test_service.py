"""Recording a deployed model's calls."""

import numpy as np
import pytest

from paddle_memsafe import enable, paste_masks_rle, watch
from paddle_memsafe.masks.stack import LazyMasks
from paddle_memsafe.runtime import service_recording
from paddle_memsafe.runtime.service import service
from paddle_memsafe.sizes import GIB
from tests.support.process import python
from tests.support.reports import as_json, lines, only
from tests.support.threads import in_threads


def call(sample=None, error=None):
    service().note_file(sample)
    with service().call(), service().call():
        service().begin_step([1, 3, 32, 32])
        service().begin_step([6, 3, 48, 320])
        if error:
            raise error


def test_each_call_is_one_step_in_any_thread(tmp_path):
    enable(log_dir=tmp_path)
    in_threads(*(lambda name=name: [call(name) for _ in range(50)] for name in "abcd"))
    steps = lines(tmp_path, "step")
    assert sorted(step["samples"][0] for step in steps) == sorted("abcd" * 50)
    assert [step["step"] for step in steps] == list(range(200))


def test_a_post_mortem_names_its_own_call_and_the_service_goes_on(tmp_path):
    enable(log_dir=tmp_path)
    service().note_file("large.png")
    with pytest.raises(MemoryError), service().call():
        service().begin_step([1, 3, 4000, 3000])
        in_threads(lambda: call("other.png"))
        raise MemoryError
    output = as_json("report", tmp_path)
    assert (only(output, "oom")["sample"], output["state"]) == ("large.png", "running")


SPIKE = """
import sys, threading, numpy, paddle_memsafe
from paddle_memsafe.runtime.service import service

paddle_memsafe.enable(log_dir=".")
small_began, large_ended = threading.Event(), threading.Event()

def call(name, work=lambda: None):
    service().note_file(name)
    with service().call():
        service().begin_step([1, 3, 32, 32])
        work()

small = threading.Thread(target=call, args=("small.png", lambda: (small_began.set(), large_ended.wait())))

def large():
    if sys.argv[1] == "overlapping":
        small.start()
        small_began.wait()
    numpy.ones(300 << 20, numpy.uint8)

for _ in range(5):
    call("usual.png")
call("large.png", large)
large_ended.set()
"""


@pytest.mark.parametrize(("calls", "blamed"), [("alone", ["large.png"]), ("overlapping", [])])
def test_a_spike_is_not_laid_to_another_threads_file(tmp_path, calls, blamed):
    run = python("-c", SPIKE, calls, cwd=tmp_path, cap=2 * GIB)
    assert run.status == 0, run.err
    assert [found["sample"] for found in lines(tmp_path, "finding") if found["code"] == "spike"] == blamed


def test_a_leak_is_found(tmp_path, capsys):
    enable(log_dir=tmp_path)
    results = []
    for _ in range(220):
        call()
        results.append(np.ones(1 << 20, np.uint8))
    assert only(as_json("report", tmp_path), "leak")["holder"] == "results[...]"


def test_a_leak_among_overlapping_calls_has_its_time_left(tmp_path):
    enable(log_dir=tmp_path)
    results = []
    with service().call():
        service().begin_step([1, 3, 32, 32])
        in_threads(lambda: [(call(), results.append(np.ones(1 << 20, np.uint8))) for _ in range(220)])
    assert "seconds_left" in only(as_json("report", tmp_path), "leak")


def test_a_loop_around_the_calls_keeps_its_own_steps(tmp_path):
    enable(log_dir=tmp_path)
    with watch() as run:
        run.step("predict", "mine.png")
        with service().call():
            assert service().sample == "mine.png"
        call()
    assert len(lines(tmp_path, "step")) == 1


def test_records_stay_bounded_and_keep_their_findings(tmp_path, monkeypatch):
    monkeypatch.setattr(service_recording, "MAX_RECORD_BYTES", 5000)
    enable(log_dir=tmp_path)
    with pytest.raises(MemoryError):
        call("large.png", MemoryError())
    for _ in range(10):
        for _ in range(20):
            call()
        service().recording.recorder._begin_new_file_if_full()  # as its thread does every two seconds
    assert len(list(tmp_path.iterdir())) == 2
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 20_000
    assert only(as_json("report", tmp_path), "oom")["sample"] == "large.png"


def test_lazy_masks_are_filtered_without_being_decoded():
    masks = LazyMasks(paste_masks_rle(np.ones((3, 2, 2)), [[0, 0, 4 * side, 4] for side in (1, 2, 3)], (6, 16)))
    chosen = masks[np.array([True, False, True]), :, :][:, :6, :16][:2].astype(np.uint8)
    assert isinstance(chosen, LazyMasks)
    np.testing.assert_array_equal(list(chosen), np.asarray(masks)[[0, 2]])
    np.testing.assert_array_equal(masks[:, :3], np.asarray(masks)[:, :3])
