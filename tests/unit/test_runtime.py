"""What belongs to a thread or a block stays there, and `disable` drops everything."""

import asyncio
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from paddle_memsafe import Finding, MemSafeError, disable, enable, watch
from paddle_memsafe.log import warn_once
from paddle_memsafe.runtime import current, report_unprotected, settings
from paddle_memsafe.runtime.layers import SET_VARIABLE, ConfigBlock
from paddle_memsafe.settings import Settings
from tests.support.reports import lines
from tests.support.threads import PATIENCE, in_threads


def test_the_order_of_layers(monkeypatch):
    layers = current().layers
    layers.set_config(ConfigBlock({"paste": "cap", "oversize": "cap", "targets": "off", "preflight": "off"}))
    enable(oversize="error", targets="bounded", preflight="error")
    monkeypatch.setenv(SET_VARIABLE, '{"preflight": "warn"}')
    with layers.scope({"targets": "off", "preflight": "off"}):
        chosen = settings()
    assert (chosen.paste, chosen.oversize, chosen.targets, chosen.preflight) == ("cap", "error", "off", "warn")


def test_a_scope_with_a_config_of_its_own_hides_the_processs():
    current().layers.set_config(ConfigBlock({"paste": "cap"}))
    with current().layers.scope({}, ConfigBlock(None)):
        assert settings().paste == "rle"
    assert settings().paste == "cap"


def test_a_bad_value_changes_nothing():
    enable(paste="cap")
    with pytest.raises(MemSafeError):
        enable(paste="chunk", oversize="tiles")
    assert settings().paste == "cap"


def test_enable_inside_a_watch_holds_at_once_and_afterwards():
    with watch(monitor=False, paste="cap", oversize="error"):
        enable(paste="chunk")
        assert (settings().paste, settings().oversize) == ("chunk", "error")
    assert (settings().paste, settings().monitor, settings().is_on("oversize")) == ("chunk", True, True)
    assert settings().oversize != "error"


def test_blocks_may_end_in_any_order():
    first, second = watch(monitor=False, paste="cap"), watch(monitor=False, oversize="error")
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert (settings().paste, settings().oversize) == ("rle", "error")
    second.__exit__(None, None, None)
    assert settings().monitor


def test_two_threads_have_their_own_settings_and_records(tmp_path):
    together, exit_function = threading.Barrier(2, timeout=PATIENCE), os._exit

    def loop(name, steps):
        with watch(log_dir=tmp_path / name, paste=name) as run:
            together.wait()
            for _ in range(steps):
                run.step(sample=name)
            current().reporter.report(Finding("spike", "warning", name, ""))
            seen = settings().paste
            together.wait()
        return seen

    assert in_threads(lambda: loop("cap", 2), lambda: loop("chunk", 3)) == ["cap", "chunk"]
    for name, steps in (("cap", 2), ("chunk", 3)):
        assert [step["samples"] for step in lines(tmp_path / name, "step")] == [[name]] * steps
        assert [finding["message"] for finding in lines(tmp_path / name, "finding")] == [name]
    assert (settings().paste, os._exit) == ("rle", exit_function)


def test_a_thread_follows_the_block_that_started_it_while_that_is_open():
    seen, looked, block_ended = [], threading.Event(), threading.Event()

    def look_twice():
        seen.append(settings().paste)
        looked.set()
        block_ended.wait(PATIENCE)
        seen.append(settings().paste)

    with watch(monitor=False, paste="cap"):
        thread = threading.Thread(target=look_twice)
        thread.start()
        looked.wait(PATIENCE)
    block_ended.set()
    thread.join()
    assert seen == ["cap", "rle"]


def test_a_pool_from_earlier_follows_the_main_thread_until_it_opens_a_block():
    def in_own_block():
        with watch(monitor=False):
            return settings().paste

    with ThreadPoolExecutor(1) as pool:
        for mode in ("cap", "chunk"):
            with watch(monitor=False, paste=mode):
                assert pool.submit(lambda: settings().paste).result() == mode
        with watch(monitor=False, paste="cap"):
            assert pool.submit(in_own_block).result() == "rle"


def test_two_tasks_in_one_thread_have_their_own_records(tmp_path):
    async def loop(name, steps):
        with watch(log_dir=tmp_path / name) as run:
            for _ in range(steps):
                run.step()
                await asyncio.sleep(0)  # only lets the other task run

    async def both():
        await asyncio.gather(loop("a", 1), loop("b", 4))

    asyncio.run(both())
    assert [(len(lines(tmp_path / name, "step")), len(lines(tmp_path / name, "end"))) for name in "ab"] == [
        (1, 1),
        (4, 1),
    ]


def test_overlapping_blocks_share_a_record_to_the_end_and_pile_nothing_up(tmp_path):
    stock, blocks = os._exit, [watch(log_dir=tmp_path) for _ in range(5)]
    blocks[0].__enter__()
    for earlier, later in zip(blocks, blocks[1:]):
        run = later.__enter__()
        earlier.__exit__(None, None, None)
        run.step()
        assert os._exit.__wrapped__ is stock
    blocks[-1].__exit__(None, None, None)
    run.step()
    assert (len(lines(tmp_path, "step")), len(lines(tmp_path, "end")), os._exit) == (4, 1, stock)


def test_a_worker_takes_the_loops_settings_and_can_still_change_them():
    current().layers.adopt(Settings.of({"paste": "cap", "budget": "1GiB"}))
    enable(paste="chunk")
    assert (settings().paste, settings().budget.size) == ("chunk", 1 << 30)


def test_a_block_inside_another_writes_to_the_outer_record(tmp_path):
    with watch(log_dir=tmp_path) as outer:
        outer.step("train")
        with watch() as inner:
            inner.step("eval")
        outer.step("train")
    assert [step["phase"] for step in lines(tmp_path, "step")] == ["train", "eval", "train"]
    assert len(lines(tmp_path, "end")) == 1


def test_disable_drops_everything(tmp_path, capsys):
    class Remembered:
        pass

    def warn():
        warn_once("said once")
        report_unprotected("An odd head.")

    before = (list(sys.meta_path), threading.Thread.start, os._exit)
    enable(paste="cap")
    remembered = current().state(Remembered)
    assert current().state(Remembered) is remembered
    with watch(log_dir=tmp_path):
        warn()
        warn()
        disable()
        assert (list(sys.meta_path), threading.Thread.start, os._exit) == before
        assert (settings().paste, settings().log_dir, current().is_protecting) == ("rle", None, False)
    assert [line["state"] for line in lines(tmp_path, "end")] == ["finished"]
    assert current().state(Remembered) is not remembered
    warn()
    said = capsys.readouterr().err
    assert (said.count("said once"), said.count("An odd head")) == (2, 2)
