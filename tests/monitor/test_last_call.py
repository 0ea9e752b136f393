"""What a service can read of its calls: `last_call`, `metrics` and its own logging."""

import numpy as np
import pytest

from paddle_memsafe import BudgetError, enable, last_call, metrics
from paddle_memsafe.probes.heap import trim_heap
from paddle_memsafe.runtime.service import service
from paddle_memsafe.sizes import MIB
from paddle_memsafe.terms import Refusal
from tests.support.process import python
from tests.support.reports import as_json, lines, only
from tests.support.threads import in_threads

BUSY = "a.png has waited 2 s for 1.00 GiB, which other calls are using. Try again later, or raise memsafe.wait"


def pages(fail=False):
    service().note_adjustment("tiled", is_exact=False)
    service().open_call.waited += 1
    tensors = np.ones(100 * MIB, np.uint8)
    service().note_memory()
    del tensors
    yield 1
    for page in service().each_result([2]):  # a pipeline inside a pipeline
        service().note_adjustment("banded", is_exact=True)
        service().open_call.waited += 2
        yield page
    if fail:
        raise BudgetError(BUSY, refusal=Refusal.BUSY)


def figures():
    samples = (sample for family in metrics().collect() for sample in family.samples)
    return {(each.name.removeprefix("paddle_memsafe_"), *each.labels.values()): each.value for each in samples}


def test_all_the_pages_of_a_generator_are_one_call_of_their_thread(tmp_path):
    enable(log_dir=tmp_path)
    assert last_call() is None
    assert list(service().each_result(pages())) == [1, 2]
    whole = last_call()
    assert (whole.exact, whole.adjustments, whole.waited) == (False, ("tiled", "banded"), 3)
    seen = []
    in_threads(lambda: seen.append(last_call()))
    assert seen == [None]
    trim_heap()  # the freed tensors stay resident if they lay in a hole that an earlier test left
    with pytest.raises(KeyError), service().call():
        raise KeyError
    assert (last_call().exact, last_call().adjustments, last_call().waited) == (True, (), 0)
    assert whole.peak - last_call().peak > 80 * MIB


def test_metrics_count_each_call_once(tmp_path):
    pytest.importorskip("prometheus_client")
    enable(log_dir=tmp_path)
    before = figures()
    list(service().each_result(pages()))
    next(service().each_result(pages()))
    with pytest.raises(BudgetError):
        list(service().each_result(pages(fail=True)))
    after = figures()
    assert {
        key: after[key] - before.get(key, 0) for key in after if "total" in key[0] and after[key] != before.get(key)
    } == {
        ("calls_total", "inexact"): 2,
        ("calls_total", "refused"): 1,
        ("refusals_total", "busy"): 1,
        ("adjustments_total", "tiled"): 3,
        ("adjustments_total", "banded"): 2,
        ("findings_total", "oom"): 1,
        ("waited_seconds_total",): pytest.approx(7),
    }
    assert 0 < after["workers_memory_bytes", "cpu"] < after[("memory_limit_bytes",)]


def test_overload_is_named_and_does_not_flood(tmp_path, capsys):
    enable(log_dir=tmp_path)
    for error in [BudgetError(BUSY, refusal=Refusal.BUSY) for _ in range(100)] + [BudgetError("b.png is too large")]:
        with pytest.raises(BudgetError), service().call():
            raise error
    assert [line["cause"] for line in lines(tmp_path, "finding")] == ["overload"] * 5 + ["input-too-large"]
    assert capsys.readouterr().err.count("[memsafe]") < 12
    (tmp_path / "log.txt").write_text(f"paddle_memsafe.errors.BudgetError: {BUSY}\n")
    explained = only(as_json("explain", tmp_path / "log.txt"), "oom")
    assert explained["cause"] == "overload"
    assert "try again later" in explained["fix"]


LOGGING = """
import logging, logging.config
from paddle_memsafe.log import warn_once

def say(name):
    warn_once(f"{name} --token SECRET")

def configure(handler, **more):
    handlers = {"app": {"formatter": "app", **handler}}
    formatters = {"app": {"format": "APP %(message)s"}}
    logging.config.dictConfig({"version": 1, "formatters": formatters, "handlers": handlers, **more})

console, root = {"class": "logging.StreamHandler"}, {"handlers": ["app"]}
say("bare")
logging.basicConfig(format="APP %(message)s")
say("basic")
configure(console, root=root)
say("dict")
configure({**console, "level": "ERROR"}, root=root)
say("strict")
configure({"class": "logging.FileHandler", "filename": "app.log"}, root=root)
say("file")
configure(console, root={"handlers": []}, loggers={"uvicorn": root, "paddle_memsafe": {"level": "WARNING"}})
say("server")
import paddle.distributed.utils.launch_utils
assert logging.root.handlers
say("paddle")
configure(console, loggers={"paddle_memsafe": {**root, "propagate": False}})
say("named")
"""


def test_each_message_is_shown_once_however_logging_is_set_up(tmp_path):
    pytest.importorskip("paddle")
    result = python("-c", LOGGING, cwd=tmp_path)
    prefixes = {"bare": "", "basic": "APP ", "dict": "APP ", "strict": "", "file": "", "server": "", "paddle": ""}
    expected = [
        f"{prefix}[memsafe] warning: {name} --token MASKED" for name, prefix in {**prefixes, "named": "APP "}.items()
    ]
    assert [line for line in result.err.splitlines() if "--token" in line] == expected
    assert (tmp_path / "app.log").read_text() == "APP [memsafe] warning: file --token MASKED\n"
