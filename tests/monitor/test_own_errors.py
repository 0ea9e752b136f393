"""An error in the toolkit's own code costs one warning, and the rest goes on."""

import time

import pytest

import paddle_memsafe
from paddle_memsafe.monitor.system_sampler import SystemSampler
from tests.support.process import python
from tests.support.reports import lines


@pytest.mark.parametrize("job", ["sample_workers", "tick_if_due"])
def test_sampling_outlives_an_error(tmp_path, monkeypatch, capsys, job):
    stock, calls = getattr(SystemSampler, job), []

    def fails_twice(*args):
        calls.append(1)
        if len(calls) <= 2:
            raise KeyError("a fault of ours")
        return stock(*args)

    monkeypatch.setattr(SystemSampler, job, fails_twice)
    with paddle_memsafe.watch(log_dir=tmp_path):
        deadline = time.monotonic() + 20
        while len(calls) < 4 and time.monotonic() < deadline:
            time.sleep(0.05)
    assert len(calls) >= 4
    assert (bool(lines(tmp_path, "tick")), capsys.readouterr().err.count("a fault of ours")) == (True, 1)


def test_an_adapter_that_fails_to_load_does_not_break_the_import(tmp_path):
    (tmp_path / "ppdet.py").write_text("VALUE = 7")
    code = (
        "import sys, paddle_memsafe; sys.modules['paddle_memsafe.integrations.ppdet'] = None; "
        "paddle_memsafe.enable(); import ppdet; print('RESULT', ppdet.VALUE)"
    )
    run = python("-c", code, cwd=tmp_path)
    assert run.result == 7
    assert ["unprotected" in line and "ppdet failed to load" in line for line in run.said] == [True]
