import hashlib
import os
import threading
import time

import numpy as np
import paddle
import pytest

from paddle_memsafe import MemSafeCallback, MemSafeError, watch
from paddle_memsafe.probes.host import HostMemory
from paddle_memsafe.sizes import GIB, MIB
from tests.support.process import python
from tests.support.reports import as_json, lines, only
from tests.support.threads import PATIENCE, in_threads

pytestmark = [pytest.mark.trainer, pytest.mark.usefixtures("memory_cap")]


class Points(paddle.io.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return np.full(4, index / 12, "float32"), np.float32([index % 2])


class HoldsATensor(paddle.callbacks.Callback):
    """Paddle 2.6's count drifts when a loader's thread ends, by more than this test's own few tensors take."""

    def on_epoch_end(self, epoch, logs=None):
        self.tensor = paddle.zeros([MIB], "uint8")


def fit(callbacks, **options):
    paddle.seed(0)
    np.random.seed(0)
    net = paddle.nn.Sequential(paddle.nn.Linear(4, 8), paddle.nn.Dropout(), paddle.nn.Linear(8, 1))
    model = paddle.Model(net)
    model.prepare(paddle.optimizer.Adam(parameters=net.parameters()), paddle.nn.MSELoss())
    model.fit(Points(), Points(), batch_size=4, epochs=2, verbose=0, callbacks=callbacks, **options)
    return model, hashlib.sha256(b"".join(p.numpy().tobytes() for p in net.parameters())).hexdigest()


@pytest.mark.parametrize("workers", [0, 1])
def test_fit_evaluate_and_predict(tmp_path, workers):
    stock = fit([], num_workers=workers)[1]
    callback = MemSafeCallback(log_dir=tmp_path)
    assert isinstance(callback, paddle.callbacks.Callback)
    model, weights = fit([callback, HoldsATensor()], num_workers=workers)
    assert weights == stock
    model.evaluate(Points(), batch_size=6, verbose=0, callbacks=[callback])
    model.predict(Points(), batch_size=12, verbose=0, callbacks=[callback])
    output = as_json("report", tmp_path)
    assert (output["state"], output["findings"]) == ("finished", [])
    assert output["ranks"][0]["steps"] == {"train": 6, "eval": 8, "predict": 1}
    steps = lines(tmp_path, "step")
    assert sorted(index for step in steps[:3] for index in step["samples"]) == list(range(12))
    assert [steps[7][key] for key in ("phase", "epoch", "shape")] == ["train", 1, [4, 4]]
    assert steps[7]["rss_peak"] >= steps[7]["rss"] > steps[7]["cpu"] > 0.9 * MIB
    assert "train_batch" not in vars(model)


def test_out_of_memory_is_explained_and_goes_on(tmp_path):
    code = """
import numpy as np, paddle, paddle_memsafe
class Data(paddle.io.Dataset):
    samples = ["small.jpg", "huge.jpg"]
    def __len__(self): return 2
    def __getitem__(self, index): return np.ones((1, 8 + 2040 * index, 2048), "float32")
model = paddle.Model(paddle.nn.Conv2D(1, 256, 1), inputs=[paddle.static.InputSpec([None, 1, None, None], name="x")])
model.prepare()
model.predict(Data(), verbose=0, callbacks=[paddle_memsafe.MemSafeCallback(log_dir=".")])
"""
    run = python("-c", code, cwd=tmp_path, cap=2 * GIB)
    assert run.status == 1
    assert "MemoryError" in run.err.partition("Traceback")[2]
    output = as_json("report", tmp_path)
    finding = only(output, "oom")
    assert (output["state"], output["status"]) == ("failed", 1)
    assert [finding[key] for key in ("sample", "bytes", "phase")] == ["huge.jpg", 4 * GIB, "predict"]
    assert (finding["shape"], finding["cause"]) == ([1, 1, 2048, 2048], "input-too-large")
    assert 0 < finding["free"] < 2 * GIB
    assert finding["message"] in run.err


def test_other_exceptions_pass_with_no_diagnosis(tmp_path):
    error = KeyError("mine")
    with pytest.raises(KeyError) as caught, watch(log_dir=tmp_path):
        raise error
    assert caught.value is error
    output = as_json("report", tmp_path)
    assert (output["state"], output["findings"]) == ("failed", [])


def test_a_second_run_gets_its_own_file(tmp_path):
    for steps in (1, 2):
        with watch(log_dir=tmp_path) as run:
            for _ in range(steps):
                run.step()
            assert as_json("report", tmp_path)["state"] == "running"
    assert len(lines(tmp_path, "step")) == 3
    assert as_json("report", tmp_path)["ranks"][0]["steps"] == {"train": 2}


def test_monitor_false_records_nothing(tmp_path):
    fit([MemSafeCallback(log_dir=tmp_path, monitor=False)])
    assert not list(tmp_path.iterdir())
    with pytest.raises(MemSafeError, match="did you mean 'monitor'"):
        MemSafeCallback(monitr=False)


def test_an_unwritable_folder_costs_one_warning(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert fit([MemSafeCallback(log_dir=tmp_path / "file/logs")])[1] == fit([])[1]
    assert capsys.readouterr().err.count("[memsafe]") == 1


def test_a_disk_that_fills_costs_one_warning(tmp_path, capsys):
    with watch(log_dir=tmp_path) as run, open("/dev/full", "wb") as full:
        run.step()
        os.dup2(full.fileno(), run.recorder.journal.writer._file.fileno())
        for _ in range(5):
            run.step()
    assert capsys.readouterr().err.count("No space left") == 1
    assert len(lines(tmp_path, "step")) == 1


def test_a_failing_probe_costs_one_warning(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(HostMemory, "read", lambda self: 1 / 0)
    with watch(log_dir=tmp_path) as run:
        for _ in range(12):
            run.step()
            time.sleep(0.1)
    assert capsys.readouterr().err.count("warning") == 1
    assert len(lines(tmp_path, "step")) == 12
    assert lines(tmp_path, "tick")


def test_an_interrupted_fit_does_not_capture_the_next(tmp_path):
    class Interrupts(paddle.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            raise KeyError

    with pytest.raises(KeyError):
        fit([MemSafeCallback(log_dir=tmp_path / "first"), Interrupts()])
    fit([MemSafeCallback()], save_dir=str(tmp_path / "second"))
    assert [as_json("report", tmp_path / name)["state"] for name in ("first", "second")] == ["failed", "finished"]


def test_each_failure_gets_its_post_mortem(tmp_path):
    callback = MemSafeCallback(log_dir=tmp_path)
    model, _ = fit([])
    model.network.forward = lambda x: np.ones(1 << 55)
    for _ in range(3):
        with pytest.raises(MemoryError):
            model.predict(Points(), verbose=0, callbacks=[callback])
    assert [finding.code for finding in callback.findings] == ["oom"] * 3


def test_step_lines_hold_any_text_and_any_shape(tmp_path):
    steps = [
        {"phase": '5%d "warm"', "epoch": None, "shape": None, "samples": ["图 100%s.jpg", 7]},
        {"phase": "train", "epoch": 0, "shape": [3], "samples": []},
        {"phase": "train", "epoch": 0, "shape": [3, 4], "samples": ["a\\b\n"]},
        {"phase": "train", "epoch": 1, "shape": [5, 6], "samples": [0]},
    ]
    with watch(log_dir=tmp_path) as run:
        for step in steps:
            run.step(step["phase"], step["samples"], shape=step["shape"], epoch=step["epoch"])
    assert [{key: line[key] for key in steps[0]} for line in lines(tmp_path, "step")] == steps


def test_two_callbacks_in_one_fit_are_independent(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    callbacks = [MemSafeCallback(log_dir="first"), MemSafeCallback(monitor=False), MemSafeCallback()]
    model, _ = fit(callbacks)
    for folder in ("first", "memsafe"):
        output = as_json("report", folder)
        assert (output["state"], output["ranks"][0]["steps"]) == ("finished", {"train": 6, "eval": 6})
        assert all(len(step["samples"]) == 4 for step in lines(tmp_path / folder, "step"))
    assert not {"train_batch", "eval_batch", "predict_batch", "_run_one_epoch"} & set(vars(model))


def test_an_error_in_the_loader_ends_the_record_at_once(tmp_path):
    def batches():
        yield [np.ones((1, 4), "float32")]
        raise KeyError

    model, _ = fit([])
    with pytest.raises(KeyError):
        model.predict(batches(), verbose=0, callbacks=[MemSafeCallback(log_dir=tmp_path)])
    assert as_json("report", tmp_path)["state"] == "failed"
    assert "predict_batch" not in vars(model)


def test_hooks_called_by_hand(tmp_path):
    model, callback = fit([])[0], MemSafeCallback(log_dir=tmp_path)
    callback.set_model(model)
    callback.on_train_begin()
    model.train_batch([np.ones((2, 4), "float32")], [np.ones((2, 1), "float32")])
    callback.on_train_end()
    assert as_json("report", tmp_path)["ranks"][0]["steps"] == {"train": 1}


def test_each_thread_records_its_own_loaders_samples(tmp_path):
    together = threading.Barrier(2, timeout=PATIENCE)

    def loop(name):
        data = Points()
        data.samples = [f"{name}{index}" for index in range(12)]
        with watch(log_dir=tmp_path / name) as run:
            for _ in paddle.io.DataLoader(data, batch_size=6):
                together.wait()
                run.step()
        return [sample for step in lines(tmp_path / name, "step") for sample in step["samples"]] == data.samples

    assert in_threads(lambda: loop("a"), lambda: loop("b")) == [True, True]


def test_an_error_that_another_callback_catches_does_not_end_the_record(tmp_path):
    class Tries(paddle.callbacks.Callback):
        def set_model(self, model):
            self.model, self._watcher = model, []

        def on_epoch_end(self, epoch, logs=None):
            with pytest.raises(ValueError):
                self.model.predict_batch([np.ones((1, 7), "float32")])

    fit([MemSafeCallback(log_dir=tmp_path), Tries()])
    output = as_json("report", tmp_path)
    assert (output["state"], output["ranks"][0]["steps"]["train"]) == ("finished", 6)


def test_a_callback_starts_a_new_record_in_a_new_folder(tmp_path):
    callback = MemSafeCallback()
    for name in ("first", "second"):
        fit([callback], save_dir=str(tmp_path / name))
        assert as_json("report", tmp_path / name)["ranks"][0]["steps"]["train"] == 6
