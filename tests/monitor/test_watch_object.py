"""The object that `watch()` returns, before and after its block."""

import pytest

import paddle_memsafe
from tests.support.reports import lines


def test_entering_it_again_is_a_clear_error(tmp_path):
    watching = paddle_memsafe.watch(log_dir=tmp_path)
    with watching as run:
        with pytest.raises(paddle_memsafe.MemSafeError, match=r"call watch\(...\) again"), watching:
            pass
        run.step()
        assert run.is_open
    with pytest.raises(paddle_memsafe.MemSafeError, match=r"call watch\(...\) again"), watching:
        pass
    assert [line["state"] for line in lines(tmp_path, "end")] == ["finished"]


def test_as_a_decorator_it_records_each_call(tmp_path):
    @paddle_memsafe.watch(log_dir=tmp_path)
    def double(number):
        return 2 * number

    assert (double(1), double(number=2), double.__name__) == (2, 4, "double")
    assert len(list(tmp_path.glob("run-*.jsonl"))) == 2
